"""How the GPU's kernels divide their work, and the structs that tell them the shapes."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from singa._core.driver import BLOCK_THREADS
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape, Window

WIDE_BYTES = 16  # Of a wide load.
WARP = 32

# From channels.cu.
_LANES = 8
_CHUNK_ROWS = BLOCK_THREADS // _LANES * 4
_RESIDENT_BLOCKS = 2
_SHARED_TILES = 1024


def packs(x: Raw) -> int:
    """The threads for a kernel of arithmetic.cu."""
    return -(-x.size * 4 // WIDE_BYTES)


class ByChannel(NamedTuple):
    launch: tuple[int, int, int]  # The threads, then the first arguments of each kernel.
    partial_bytes: int
    mask_bytes: int


@lru_cache(maxsize=1024)
def by_channel(dims: Shape, width: int, multiprocessors: int) -> ByChannel:
    """The grid of channels.cu: one wave of resident blocks, or fewer where the rows run out."""
    channels, tile = dims[1], _LANES * width
    rows, tiles = math.prod(dims) // channels, math.ceil(channels / tile)
    chunks, resident = math.ceil(rows / _CHUNK_ROWS), _RESIDENT_BLOCKS * multiprocessors
    most_groups = max(1, resident // tiles) if tiles <= _SHARED_TILES else 1
    groups = math.ceil(chunks / math.ceil(chunks / most_groups))
    launch = tiles * groups * BLOCK_THREADS, rows, channels
    return ByChannel(launch, 8 * tiles * groups * tile if groups > 1 else 0, tiles * rows * _LANES)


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


def winner_bytes(window: Window) -> int:
    """The size of the number by which max pooling remembers a cell of its window."""
    return 1 if math.prod(window.kernel) <= 256 else 4
