"""Draw the validation loss against time, from a result of time_to_loss.py."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

ROWS = {
    "ddp": ("PyTorch DDP", "#8a8a8a", "--"),
    "ddp-powersgd": ("PyTorch DDP with its PowerSGD hook", "#d9822b", "--"),
    "dense": ("Dense", "#1f5fa8", "-"),
    "powersgd": ("PowerSGD", "#d9822b", "-"),
    "diloco": ("DiLoCo", "#3a9a6a", "-"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="from time_to_loss.py --json")
    parser.add_argument("--out", type=Path, required=True, help="the picture")
    args = parser.parse_args()
    result = json.loads(args.result.read_text())
    settings, curves = result["settings"], result["curves"]
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        label, colour, line = ROWS.get(settings["runs"][name]["rows"][0], (name, None, "-"))
        _, seconds, _, losses = zip(*curve, strict=True)
        axes.plot(seconds, losses, line, color=colour, label=label)
    axes.axhline(next(iter(curves.values()))[-1][-1], color="black", linewidth=0.6)
    link = f"two hosts, {settings['rate']}/s" if settings["rate"] else "one host"
    axes.set_title(f"A GPT of {settings['layers']} layers on {link}", fontsize=10)
    axes.set(xlabel="seconds of training", ylabel="validation loss", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
