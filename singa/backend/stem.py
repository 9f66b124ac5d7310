"""A network's first convolution, as one over blocks of 2 x 2 pixels: the launches of stem.cu.

Tensor cores are slow on 3 channels. With each block's pixels as 16 channels, a 7 x 7 kernel of
stride 2 becomes a 4 x 4 one of stride 1.
"""

import struct
from functools import lru_cache

from singa._core.operands import activation
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda_elements import CudaElements
from singa.backend.settings import Shape, Window

CHANNELS = 16


def suits(x_dims: Shape, w_dims: Shape, window: Window) -> bool:
    """With fewer channels or a smaller kernel, most of the new weights would be zeros."""
    colours = x_dims[1] == w_dims[1] and 3 <= x_dims[1] <= CHANNELS // 4
    plain = window.stride == (2, 2) and window.dilation == (1, 1)
    return colours and plain and min(window.kernel) >= 5


def window_over_blocks(window: Window) -> Window:
    return Window(_halved(*window.kernel))


def images(backend: CudaElements, x: Raw, window: Window) -> Raw:
    """The blocks that the window visits, its padding among them."""
    rows, columns = window.output_shape(x.dims, 1)[2:]
    height, width = _halved(*window.kernel)
    return _blocks(backend, x, window.padding[0::2], (rows + height - 1, columns + width - 1))


def weights(backend: CudaElements, w: Raw) -> Raw:
    return _blocks(backend, w, (0, 0), _halved(*w.dims[2:]))


def restore_weights(backend: CudaElements, w: Raw, blocks: Raw) -> None:
    """The inverse of `weights`, into a channels-last w."""
    shapes = _shapes(w.dims, w.strides, (0, 0), blocks.dims[2:])
    kernels = backend.kernels_for[backend.variant_for(blocks.dims)]
    kernels.depth_to_space(w.size, blocks, w, w.size, shapes)


def _halved(height: int, width: int) -> tuple[int, int]:
    return (height + 1) // 2, (width + 1) // 2


def _blocks(backend: CudaElements, pixels: Raw, corner: Shape, size: Shape) -> Raw:
    dims = pixels.dims[0], CHANNELS, *size
    variant = backend.variant_for(dims)
    blocks = activation(backend, dims, variant.narrow)
    count, shapes = blocks.size // variant.width, _shapes(pixels.dims, pixels.strides, corner, size)
    backend.kernels_for[variant].space_to_depth(count, pixels, blocks, count, shapes)
    return blocks


@lru_cache(maxsize=64)
def _shapes(dims: Shape, strides: Shape, corner: Shape, size: Shape) -> bytes:
    """The Blocks of stem.cu."""
    return struct.pack("4q7i", *strides, *dims[1:], *corner, *size)
