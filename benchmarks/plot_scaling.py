"""Draw what each optimisation and exchange mode buys: a panel for each result of scaling.py."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

BASE, WITHOUT, MODE, OTHER = "#1f5fa8", "#d9822b", "#3a9a6a", "#8a8a8a"
ROWS = {
    "alone": ("no exchange", OTHER),
    "dense": ("dense", BASE),
    "no-fused-sgd": ("without fused SGD", WITHOUT),
    "no-overlap": ("without overlap", WITHOUT),
    "no-gradient-fusion": ("without gradient fusion", WITHOUT),
    "half": ("half", MODE),
    "partial": ("partial", MODE),
    "topk": ("top {share:.0%}", MODE),
    "threshold": ("threshold {least:g}", MODE),
    "ddp": ("PyTorch DDP", OTHER),
}
NETWORKS = {"mnist": "MNIST CNN", "resnet50": "ResNet-50"}


def draw(axes: Any, settings: dict[str, Any], run: dict[str, Any]) -> None:
    for place, (row, (_, colour)) in enumerate(ROWS.items()):
        if rounds := [each * 1e3 for each in run["seconds"].get(row, [])]:
            low, median, high = min(rounds), statistics.median(rounds), max(rounds)
            axes.barh(place, median, color=colour)
            axes.plot([low, high], [place] * 2, color="black", linewidth=1)
            label = f" {median:,.{int(median < 1000)}f}"
            axes.text(high, place, label, verticalalignment="center", fontsize=9)
    link = f"two hosts, {settings['rate']}/s" if settings["rate"] else "one host"
    work = f"{NETWORKS[settings['workload']]}, {run['ranks']} ranks of batch {settings['batch']}"
    axes.set_title(f"{work}\n{link}", fontsize=10)
    axes.set_yticks(range(len(ROWS)), [label.format(**settings) for label, _ in ROWS.values()])
    axes.set_ylim(len(ROWS) - 0.4, -0.6)
    axes.set_xlabel("ms a step: median and range")
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="from scaling.py --json")
    parser.add_argument("--out", type=Path, required=True, help="the picture")
    args = parser.parse_args()
    figure = Figure((1.8 + 3 * len(args.results), 3.8), layout="constrained")
    panels = figure.subplots(1, len(args.results), sharey=True, squeeze=False)[0]
    for axes, path in zip(panels, args.results, strict=True):
        result = json.loads(path.read_text())
        draw(axes, result["settings"], max(result["runs"], key=lambda run: run["ranks"]))
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
