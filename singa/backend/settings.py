"""The settings that operations hand to a backend."""

from typing import NamedTuple

from singa._core.tensor import Tensor as Raw

Shape = tuple[int, ...]
OutPair = tuple[Raw | None, Raw | None]
"""Where the gradients of batch norm's scale and bias will end up."""


class Window(NamedTuple):
    """How a convolution or a pooling moves over an image."""

    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, bottom, left, right
    dilation: tuple[int, int] = (1, 1)

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output_shape(self, image: Shape, channels: int) -> Shape:
        kernel, stride, (top, bottom, left, right), dilation = self
        height = (image[2] + top + bottom - (kernel[0] - 1) * dilation[0] - 1) // stride[0] + 1
        width = (image[3] + left + right - (kernel[1] - 1) * dilation[1] - 1) // stride[1] + 1
        return image[0], channels, height, width
