"""The work that every contender does: `ours` builds it with singa, and `peer` with PyTorch.

This module imports neither, so that no contender's process holds the other's library.
"""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LR, MOMENTUM, WEIGHT_DECAY = 0.005, 0.9, 1e-5


class Workload(NamedTuple):
    name: str
    image: tuple[int, int, int]
    classes: int
    batch: int
    fed: bool
    """Whether every step uploads its batch and reads the logits and the loss back."""

    def data(self, seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """A batch of images and labels. Give each rank a seed of its own."""
        random = np.random.default_rng(seed)
        images = random.standard_normal((self.batch, *self.image), dtype=np.float32)
        return images, random.integers(self.classes, size=self.batch, dtype=np.int32)


WORKLOADS = {
    "mnist": Workload("mnist", (1, 28, 28), 10, 64, fed=True),
    "resnet50": Workload("resnet50", (3, 224, 224), 1000, 8, fed=False),
}


def first_value(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Of the weight or statistic that has this name and shape in PyTorch."""
    if len(shape) > 1:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        return random.standard_normal(shape, dtype=np.float32) / math.sqrt(math.prod(shape[1:]))
    if name.endswith("bn3.weight"):  # Damped branches keep rounding from growing step by step.
        return np.full(shape, 0.1, np.float32)
    return np.full(shape, name.endswith(("weight", "running_var")), np.float32)
