"""The work that every contender does: `ours` builds it with singa, and `peer` with PyTorch.

This module imports neither, so that no contender's process holds the other's library.
"""

import argparse
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LR, MOMENTUM, WEIGHT_DECAY = 0.005, 0.9, 1e-5
ADAMW_LR, ADAMW_DECAY, CLIP_NORM = 3e-4, 0.1, 1.0


class GptSizes(NamedTuple):
    layers: int = 4
    width: int = 384
    heads: int = 6
    length: int = 256
    vocabulary: int = 8192


class Workload(NamedTuple):
    name: str
    image: tuple[int, int, int]
    classes: int
    batch: int
    fed: bool
    """Whether every step uploads its batch and reads the logits and the loss back."""
    gpt: GptSizes | None = None
    """If it has these, it trains on tokens, and `image` and `classes` mean nothing."""

    def data(self, seed: int = 0) -> tuple[NDArray[Any], NDArray[np.int32]]:
        """A batch of images or tokens, and its labels. Give each rank a seed of its own."""
        random = np.random.default_rng(seed)
        if self.gpt:
            shape = self.batch, self.gpt.length + 1
            text = random.integers(self.gpt.vocabulary, size=shape, dtype=np.int32)
            return text[:, :-1].copy(), text[:, 1:].copy()
        images = random.standard_normal((self.batch, *self.image), dtype=np.float32)
        return images, random.integers(self.classes, size=self.batch, dtype=np.int32)


WORKLOADS = {
    "mnist": Workload("mnist", (1, 28, 28), 10, 64, fed=True),
    "resnet50": Workload("resnet50", (3, 224, 224), 1000, 8, fed=False),
    "gpt": Workload("gpt", (0, 0, 0), 0, 8, fed=False, gpt=GptSizes()),
}


def add_gpt_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_argument_group("the sizes of gpt")
    for name, default in GptSizes._field_defaults.items():
        sizes.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")


def chosen(args: argparse.Namespace) -> Workload:
    """The workload that a command line names, in its sizes."""
    work = WORKLOADS[args.workload]
    sizes = work.gpt and GptSizes(*(getattr(args, name) for name in GptSizes._fields))
    if sizes and (min(sizes) < 1 or sizes.width % sizes.heads):
        raise SystemExit("the sizes must be at least 1, and --heads must divide --width")
    return work._replace(batch=args.batch or work.batch, gpt=sizes)


def first_value(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Of the weight or statistic that has this name and shape in PyTorch."""
    if len(shape) > 1:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        return random.standard_normal(shape, dtype=np.float32) / math.sqrt(math.prod(shape[1:]))
    if name.endswith("bn3.weight"):  # Damped branches keep rounding from growing step by step.
        return np.full(shape, 0.1, np.float32)
    return np.full(shape, name.endswith(("weight", "running_var")), np.float32)


def first_gpt_value(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    if len(shape) == 1:
        return first_value(name, shape)
    return 0.02 * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, "f")
