"""Convolution, pooling and batch norm with their settings in a handle, as `singa_wrap` has them.

A handle notes the shape of the input that it was made with, but serves inputs of any shape.
"""

from collections.abc import Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa.autograd.normalization import BatchNorm
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Window
from singa.errors import ArgumentError
from singa.ops import checks, sampling
from singa.tensor import Tensor, unwrap

__all__ = ["_BatchNorm2d", "_Conv2d", "_Pooling2d", "batchnorm_2d", "conv2d", "pooling_2d"]

NO_PADDING = 0, 0, 0, 0


def _exactly(count: int, what: str, role: str, values: Any, minimum: int) -> tuple[int, ...]:
    found = checks.counts(what, role, values, minimum)
    if len(found) != count:
        raise ArgumentError(f"{what}: the {role} must be {count} integers, not {values}")
    return found


def _require(kind: type, what: str, handle: object) -> None:
    if not isinstance(handle, kind):
        raise ArgumentError(f"{what}: expected a {kind.__name__}, not {type(handle).__name__}")


class _Handle:
    def __init__(self, x: Raw) -> None:
        checks.tensors(type(self).__name__, x)
        self.batchsize, self.channels, self.height, self.width = (*x.dims, 1, 1, 1, 1)[:4]


class _WindowHandle(_Handle):
    def __init__(
        self, x: Raw, kernel_size: Sequence[int], stride: Sequence[int], padding: Sequence[int]
    ) -> None:
        super().__init__(x)
        what = type(self).__name__
        self.kernel_h, self.kernel_w = _exactly(2, what, "kernel", kernel_size, 1)
        self.stride_h, self.stride_w = _exactly(2, what, "stride", stride, 1)
        self.pad_h, self.pad_w = _exactly(2, what, "padding", padding, 0)

    def window(self, odd_padding: Sequence[int] = NO_PADDING) -> Window:
        """`odd_padding` is extra, at the top, bottom, left and right."""
        top, bottom, left, right = _exactly(4, type(self).__name__, "odd_padding", odd_padding, 0)
        sides = self.pad_h + top, self.pad_h + bottom, self.pad_w + left, self.pad_w + right
        return Window((self.kernel_h, self.kernel_w), (self.stride_h, self.stride_w), sides)


class ConvHandle(_WindowHandle):
    """The last two arguments tuned cuDNN in SINGA, and have no effect."""

    def __init__(
        self,
        x: Raw,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        in_channels: int,
        out_channels: int,
        bias: bool,
        group: int = 1,
        workspace_byte_limit: int | None = None,
        prefer: str | None = None,
    ) -> None:
        super().__init__(x, kernel_size, stride, padding)
        self.channels, self.num_filters, self.group = checks.counts(
            "ConvHandle", "channels and group", (in_channels, out_channels, group), 1
        )
        self.bias_term = bool(bias)


class PoolingHandle(_WindowHandle):
    def __init__(
        self,
        x: Raw,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        is_max: bool = True,
    ) -> None:
        super().__init__(x, kernel_size, stride, padding)
        self.is_max_pooling = bool(is_max)
        image = self.batchsize, self.channels, self.height, self.width
        self.pooled_height, self.pooled_width = self.window().output_shape(image, 1)[2:]


class BatchNormHandle(_Handle):
    def __init__(self, momentum: float, x: Raw) -> None:
        super().__init__(x)
        self.factor = sampling.probability("BatchNormHandle", "momentum", momentum)


class _Conv2d(Convolution):
    def __init__(self, handle: ConvHandle, odd_padding: Sequence[int] = NO_PADDING) -> None:
        _require(ConvHandle, "conv2d", handle)
        super().__init__(handle.window(odd_padding), handle.group)
        self.handle = handle
        self.odd_padding = odd_padding


class _Pooling2d(Pooling):
    def __init__(self, handle: PoolingHandle, odd_padding: Sequence[int] = NO_PADDING) -> None:
        _require(PoolingHandle, "pooling_2d", handle)
        super().__init__(handle.window(odd_padding), handle.is_max_pooling)
        self.handle = handle
        self.odd_padding = odd_padding


class _BatchNorm2d(BatchNorm):
    def __init__(
        self,
        handle: BatchNormHandle,
        running_mean: Tensor | Raw,
        running_var: Tensor | Raw,
        name: str | None = None,
    ) -> None:
        _require(BatchNormHandle, "batchnorm_2d", handle)
        for running in running_mean, running_var:
            checks.tensors("batchnorm_2d", unwrap(running))
        super().__init__(unwrap(running_mean), unwrap(running_var), handle.factor)
        self.handle = handle
        self._name = name


def conv2d(
    handle: ConvHandle,
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    odd_padding: Sequence[int] = NO_PADDING,
) -> Tensor:
    convolve = _Conv2d(handle, odd_padding)
    return (convolve(x, W, b) if b is not None and handle.bias_term else convolve(x, W))[0]


def pooling_2d(handle: PoolingHandle, x: Tensor, odd_padding: Sequence[int] = NO_PADDING) -> Tensor:
    return _Pooling2d(handle, odd_padding)(x)[0]


def batchnorm_2d(
    handle: BatchNormHandle,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
) -> Tensor:
    return _BatchNorm2d(handle, running_mean, running_var)(x, scale, bias)[0]
