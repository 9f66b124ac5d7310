"""A network's first convolution, as one over blocks of 2 x 2 pixels: the launches of stem.cu.

Tensor cores are slow on 3 channels. With each block's pixels as 16 channels, a 7 x 7 kernel of
stride 2 becomes a 4 x 4 one of stride 1.
"""

import struct

from singa._core import cudnn
from singa._core.convolution import Passes
from singa._core.operands import activation, packed, published
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape, Window

CHANNELS = 16


def suits(x_dims: Shape, w_dims: Shape, window: Window) -> bool:
    """With fewer channels or a smaller kernel, most of the new weights would be zeros."""
    colours = x_dims[1] == w_dims[1] and 3 <= x_dims[1] <= CHANNELS // 4
    plain = window.stride == (2, 2) and window.dilation == (1, 1)
    return colours and plain and min(window.kernel) >= 5


class StemPasses(Passes):
    """The input's gradient, which a stem seldom needs, is an ordinary convolution's."""

    def __init__(self, backend: CupyBackend, x_dims: Shape, w_dims: Shape, window: Window) -> None:
        super().__init__(backend, x_dims, w_dims, window)
        height, width = ((length + 1) // 2 for length in window.kernel)
        # The blocks that the window visits, its padding among them.
        images = x_dims[0], CHANNELS, self.y_dims[2] + height - 1, self.y_dims[3] + width - 1
        weights = w_dims[0], CHANNELS, height, width
        self._over_blocks = Passes(backend, images, weights, Window((height, width)))
        self._variant = backend.variant_for(images)
        self._kernels = backend.kernels_for[self._variant]

    def forward(self, x: Raw, w: Raw) -> Raw:
        y = activation(self.backend, self.y_dims, self.bf16)
        images, weights = self._images(x), self._blocks(w, (0, 0), self._over_blocks.w_dims)
        self._over_blocks.run(cudnn.FORWARD, images, weights, y)
        return published(y)

    def weight_grad(self, dy: Raw, x: Raw, out: Raw | None) -> Raw:
        dy, dw = packed(dy, self.bf16), self.backend.result(self.w_dims, out=out)
        blocks = activation(self.backend, self._over_blocks.w_dims, self.bf16)
        self._over_blocks.run(cudnn.WEIGHT_GRAD, self._images(x), blocks, dy)
        self._kernels.depth_to_space(dw.size, blocks, dw, dw.size, _shapes(dw, (0, 0), blocks))
        return dw

    def _images(self, x: Raw) -> Raw:
        return self._blocks(x, self.window.padding[0::2], self._over_blocks.x_dims)

    def _blocks(self, pixels: Raw, corner: Shape, dims: Shape) -> Raw:
        blocks = activation(self.backend, dims, self.bf16)
        count = blocks.size // self._variant.width
        self._kernels.space_to_depth(count, pixels, blocks, count, _shapes(pixels, corner, blocks))
        return blocks


def _shapes(pixels: Raw, corner: Shape, blocks: Raw) -> bytes:
    """The Blocks of stem.cu."""
    return struct.pack("4q7i", *pixels.strides, *pixels.dims[1:], *corner, *blocks.dims[2:])
