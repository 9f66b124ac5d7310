"""The settings that operations hand to a backend."""

from typing import NamedTuple

from singa._core.tensor import Tensor as Raw

Shape = tuple[int, ...]
OutPair = tuple[Raw | None, Raw | None]
"""Where the gradients of a norm's scale and bias will end up."""


class Key(NamedTuple):
    """64 random bits, from which a kernel makes as many numbers as it needs."""

    bits: int
    live: Raw | None = None
    """Where a CUDA graph finds the bits of each replay."""

    @staticmethod
    def pack(bits: int) -> bytes:
        return bits.to_bytes(8, "little", signed=True)


class Attending(NamedTuple):
    """The settings of attention. There is a key only if something is dropped."""

    causal: bool
    scale: float
    dropout: float = 0.0
    key: Key | None = None
    only_masked: bool = False
    """Whether all that is added to the scores is 0 or minus infinity."""

    @property
    def least_kept(self) -> int:
        """A weight is dropped if its 32 random bits are below this."""
        return min(round(self.dropout * 2**32), 2**32 - 1)

    @property
    def gain(self) -> float:
        """The factor of the weights that are kept."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Weighing(NamedTuple):
    """How much each row and class counts in softmax cross entropy."""

    weights: Raw | None = None
    """A float32 vector, with one for each class."""
    ignore_index: int | None = None
    smoothing: float = 0.0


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
