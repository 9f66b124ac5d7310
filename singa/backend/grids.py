"""How the GPU's kernels divide their work, and the structs that tell them the shapes."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from singa._core.driver import BLOCK_THREADS
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape, Window

PACK = 4  # The floats of a wide load.

# From batchnorm.cu.
_LANES = 8
_CHUNK_ROWS = BLOCK_THREADS // _LANES * 4
_RESIDENT_BLOCKS = 2


def packs(x: Raw) -> int:
    """The threads for a kernel of arithmetic.cu."""
    return -(-x.size // PACK)


class ByChannel(NamedTuple):
    launch: tuple[int, int, int, int]  # The threads, then the first arguments of each kernel.
    tiles: int
    partial_sums: int


@lru_cache(maxsize=1024)
def by_channel(dims: Shape, multiprocessors: int) -> ByChannel:
    """The grid of batchnorm.cu: one wave of resident blocks, or fewer where the rows run out."""
    channels = dims[1]
    rows, width = math.prod(dims) // channels, 1 if channels % PACK else PACK
    tiles, chunks = math.ceil(channels / (_LANES * width)), math.ceil(rows / _CHUNK_ROWS)
    chunks_of_block = math.ceil(chunks / max(1, _RESIDENT_BLOCKS * multiprocessors // tiles))
    blocks = tiles * math.ceil(chunks / chunks_of_block)
    launch = blocks * BLOCK_THREADS, rows, channels, width
    return ByChannel(launch, tiles, 2 * blocks * _LANES * width)


@lru_cache(maxsize=1024)
def walk(dims: Shape, target_strides: Shape, source_strides: Shape) -> bytes:
    """The Walk of elementwise.cu."""
    axes = sorted(zip(target_strides, dims, source_strides, strict=True), reverse=True)
    _, lengths, strides = zip(*[(0, 1, 0)] * (4 - len(axes)), *axes, strict=True)
    return struct.pack("8q", *lengths, *strides)


@lru_cache(maxsize=1024)
def pooling(dims: Shape, window: Window) -> bytes:
    """The Pooling of pooling.cu."""
    sizes = *dims[1:], *window.output_shape(dims, dims[1])[2:]
    return struct.pack("11i", *sizes, *window.kernel, *window.stride, *window.padding[0::2])
