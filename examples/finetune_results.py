"""What finetune.py leaves: the metrics, the plot of their curves, and the network."""

import argparse
import csv
import json
from importlib.util import find_spec
from pathlib import Path

import shared_code  # noqa: F401
from cli import fail

from singa import autograd, zoo
from singa.device import Device
from singa.tensor import Tensor

History = list[dict[str, float]]
"""A row for each evaluation. Its first column is the epoch or the step."""


def check_destinations(args: argparse.Namespace) -> None:
    """Fail now, rather than after the training."""
    extras = {"matplotlib": "finetune", "safetensors": "finetune"}
    for package, extra in (extras | ({"onnx": "onnx"} if args.onnx else {})).items():
        if find_spec(package) is None:
            fail(f"{package} is not installed; in singa's folder, run: pip install '.[{extra}]'")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.onnx:
        args.onnx.parent.mkdir(parents=True, exist_ok=True)
        if args.onnx.is_dir():
            fail(f"--onnx {args.onnx} is a folder; name a file")


def write_network(
    network: zoo.ResNet, classes: list[str], device: Device, args: argparse.Namespace
) -> None:
    """Each file also says how to prepare an image, and what the outputs stand for."""
    side, path = args.image_size, args.out / "model.safetensors"
    facts = {"classes": classes, "image_size": side}
    facts |= {"mean": zoo.IMAGENET_MEAN, "std": zoo.IMAGENET_STD}
    metadata = {"architecture": args.model} | {name: json.dumps(facts[name]) for name in facts}
    zoo.save_weights(network, path, metadata)
    print(f"Wrote {path}", flush=True)
    if args.onnx:
        from singa import sonnx

        autograd.training, images = False, Tensor((2, 3, side, side), device, name="images")
        logits = network(images)
        logits.name = "logits"
        exported = sonnx.to_onnx([images], [logits], args.model)
        for name, text in metadata.items():
            exported.metadata_props.add(key=name, value=text)
        sonnx.save(exported, args.onnx)
        print(f"Wrote {args.onnx}", flush=True)


def write_metrics(history: History, folder: Path) -> None:
    """Both files are written anew, so that a resumed run repeats no epoch and omits none."""
    if not history:
        return
    with open(folder / "metrics.csv", "w", newline="", encoding="ascii") as file:
        writer = csv.DictWriter(file, list(history[0]))
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
    _plot(history, folder / "curves.png")


def _plot(history: History, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only rank 0 needs it.
    from matplotlib.ticker import MaxNLocator

    unit = next(iter(history[0]))
    measures = [each for each in ("loss", "accuracy") if f"val_{each}" in history[0]]
    figure, times = Figure((9, 3.5), layout="constrained"), [row[unit] for row in history]
    for place, measure in enumerate(measures, 1):
        axes = figure.add_subplot(1, len(measures), place, xlabel=unit, ylabel=measure)
        for part, label in ("train", "training"), ("val", "validation"):
            axes.plot(times, [row[f"{part}_{measure}"] for row in history], "o-", label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
