"""The flags of finetune.py."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import shared_code  # noqa: F401
from cli import Parser, flags

from singa import zoo

STAGES = "none", "stem", "layer1", "layer2", "layer3", "layer4"


def from_zero(below: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 <= float(text) < below:
            raise argparse.ArgumentTypeError(f"{text} is not at least 0 and below {below}")
        return float(text)

    return number


def finetune_flags(description: str | None) -> Parser:
    parser = flags(description, lr=3e-3, batch_size=32)
    add = parser.add_argument
    meaning = "has a folder for each class; or has train/ and perhaps val/ and test/, which do"
    add("folder", type=Path, metavar="FOLDER", help=meaning)
    meaning = "gets the checkpoint, metrics, plot and weights; a run resumes from what is there"
    add("--out", type=Path, default=Path("finetuned"), metavar="DIR", help=meaning)
    add("--onnx", type=Path, metavar="FILE", help="also export the network to this file")

    add("--model", choices=zoo.RESNETS, default="resnet18", help="the network")
    meaning = "a safetensors file, a Hugging Face name, or 'none'; None: timm/MODEL.a1_in1k"
    add("--weights", metavar="SOURCE", help=meaning)
    add("--freeze", choices=STAGES, default="stem", help="the last stage that is not trained")

    parser.add_count("--image-size", 224, "the side of the network's input, in pixels")
    add("--no-flip", action="store_true", help="do not mirror images, as for text")
    add("--val-share", type=from_zero(1), default=0.1, help="set aside if there is no val/")
    parser.add_count("--workers", None, "decoding threads; None: this rank's cores, up to 8")

    parser.add_count("--epochs", 5, "passes over the data")
    add("--optimizer", choices=("adamw", "sgd"), default="adamw", help="sgd has momentum 0.9")
    add("--weight-decay", type=from_zero(), help="None: 0.05 for adamw, 0.0001 for sgd")
    meaning = "after the warm-up; step divides the rate by 10 at 1/2 and 3/4 of the way"
    add("--schedule", choices=("cosine", "step", "constant"), default="cosine", help=meaning)
    add("--warm-up", type=from_zero(1), default=0.1, help="the share of steps with a rising rate")
    add("--label-smoothing", type=from_zero(1), default=0.1, help="of the training loss")
    add("--clip-norm", type=from_zero(), default=1.0, help="of the mean gradient; 0: no clipping")
    parser.add_no_graph()
    parser.set_defaults(exchange="dense")
    return parser
