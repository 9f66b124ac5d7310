"""The flags that the examples share, and their one-line errors."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from singa.errors import ArgumentError, DataError, DeviceError, DivergenceError

EXCHANGES = "dense", "half", "partial", "topk", "threshold", "sharded", "powersgd", "diloco"
PRECISIONS = "tf32", "fp32", "bf16"


def fail(message: object, status: int = 1) -> NoReturn:
    sys.stderr.write(f"error: {message}\n")  # In one piece, as other ranks are writing too.
    sys.exit(status)


@contextmanager
def brief_errors() -> Iterator[None]:
    """A bad file, flag or device needs one line, not a traceback."""
    try:
        yield
    except (ArgumentError, DataError, DeviceError, DivergenceError) as error:
        fail(error)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def seed(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        with_defaults = argparse.ArgumentDefaultsHelpFormatter
        # A program's own flag replaces a shared one of the same name.
        super().__init__(
            description=description, formatter_class=with_defaults, conflict_handler="resolve"
        )

    def error(self, message: str) -> NoReturn:
        fail(f"{message}; see --help", status=2)

    def parse_args(self) -> argparse.Namespace:  # type: ignore[override]
        args = super().parse_args()
        if getattr(args, "exchange", None) == "topk" and args.spars > 1:
            self.error(f"--spars {args.spars} is the share that topk sends, so at most 1")
        return args

    def add_count(self, flag: str, default: int | None, meaning: str) -> None:
        self.add_argument(flag, type=positive(int), default=default, help=meaning)

    def add_device_and_seed(self) -> None:
        add, devices = self.add_argument, ("auto", "cpu", "cuda")
        add("--device", choices=devices, default="auto", help="auto: GPUs, if there are enough")
        add("--seed", type=seed, default=0, help="of the parameters, shuffling and augmentation")
        meaning = "of a GPU's convolutions and products; None: SINGA_PRECISION, or else tf32"
        add("--precision", dest="arithmetic", choices=PRECISIONS, help=meaning)

    def add_no_graph(self) -> None:
        meaning = "on a GPU, run every step eagerly rather than replay a CUDA graph"
        self.add_argument("--no-graph", action="store_true", help=meaning)

    def add_epochs(self, epochs: int, default_data: str) -> None:
        self.add_count("--epochs", epochs, "passes over the data")
        self.add_count("--steps", None, "end each epoch and evaluation after this many batches")
        self.add_argument("--data", metavar="PATH", help=f"None: {default_data}")

    def add_checkpoint(self) -> None:
        meaning = "resume from this file, and save to it after each epoch and on SIGTERM"
        self.add_argument("--checkpoint", metavar="PATH", help=meaning)

    def add_exchange(self, default: str = "dense") -> None:
        add = self.add_argument
        add("--exchange", choices=EXCHANGES, default=default, help="what the ranks send")
        meaning = "topk: the share of entries sent; threshold: the least magnitude sent"
        add("--spars", type=positive(float), default=0.05, help=meaning)
        self.add_strategy_settings()

    def add_strategy_settings(self) -> None:
        add = self.add_argument
        self.add_count("--powersgd-rank", 4, "the columns of a gradient's two factors")
        self.add_count("--diloco-every", 50, "steps between a parameter's exchanges")
        add("--diloco-delay", type=int, help="steps for which one travels; None: 1 if possible")
        add("--diloco-lr", type=float, default=0.7, help="of the outer step")
        add("--diloco-momentum", type=float, default=0.9, help="of the outer step")


def flags(description: str | None, lr: float, batch_size: int) -> Parser:
    """Those of every example that trains."""
    parser = Parser(description)
    parser.add_device_and_seed()
    parser.add_count("--batch-size", batch_size, "samples per rank and step")
    parser.add_argument("--lr", type=positive(float), default=lr, help="learning rate")
    return parser
