"""How the GPU's kernels divide their work, and the structs that tell them the shapes."""

import struct
from functools import lru_cache

from singa._core.operands import WIDE_BYTES
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape

WARP = 32


def packs(x: Raw) -> int:
    """The threads for a kernel of arithmetic.cu."""
    return -(-x.size * 4 // WIDE_BYTES)


@lru_cache(maxsize=1024)
def walk(dims: Shape, target_strides: Shape, source_strides: Shape) -> bytes:
    """The Walk of elementwise.cu."""
    axes = sorted(zip(target_strides, dims, source_strides, strict=True), reverse=True)
    _, lengths, strides = zip(*[(0, 1, 0)] * (4 - len(axes)), *axes, strict=True)
    return struct.pack("8q", *lengths, *strides)


def broadcast_strides(x: Raw) -> Shape:
    """With 0 for each axis of length 1."""
    return tuple(step if length > 1 else 0 for length, step in zip(x.dims, x.strides, strict=True))
