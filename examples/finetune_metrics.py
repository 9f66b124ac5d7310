"""The metrics file of finetune.py, and the plot of its curves."""

import csv
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = list[dict[str, float]]
"""A row for each finished epoch."""


def write_metrics(history: History, folder: Path) -> None:
    """Both files are written anew, so that a resumed run repeats no epoch and omits none."""
    if not history:
        return
    with open(folder / "metrics.csv", "w", newline="", encoding="ascii") as file:
        writer = csv.DictWriter(file, list(history[0]))
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
    _curves(history).savefig(folder / "curves.png", dpi=120)


def _curves(history: History) -> Figure:
    figure, epochs = Figure((9, 3.5), layout="constrained"), [row["epoch"] for row in history]
    for place, measure in enumerate(("loss", "accuracy"), 1):
        axes = figure.add_subplot(1, 2, place, xlabel="epoch", ylabel=measure)
        for part, label in ("train", "training"), ("val", "validation"):
            axes.plot(epochs, [row[f"{part}_{measure}"] for row in history], "o-", label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
