"""Convolution and pooling of NCHW images."""

import math
from collections.abc import Sequence
from functools import lru_cache

from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin
from singa.backend.settings import Shape, Window
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor
from singa.tensor.base import raw_of

__all__ = ["ConvTranspose", "GlobalAveragePool", "conv_transpose2d", "globalaveragepool"]


def _output_shape(what: str, x: Shape, channels: int, window: Window) -> Shape:
    dims = window.output_shape(x, channels)
    if min(dims) < 1:
        raise ArgumentError(
            f"{what}: a kernel of {window.extent(0)}x{window.extent(1)} does not fit in"
            f" the input {x} with padding {window.padding}"
        )
    return dims


@lru_cache(maxsize=1024)
def _convolved_shape(x: Shape, w: Shape, window: Window, groups: int) -> Shape:
    have, need = x[1], w[1] * groups
    if have != need:
        raise ArgumentError(
            f"conv2d: input {x} has {have} channel{'s' * (have != 1)} but weight {w} needs {need}"
        )
    if w[2:] != window.kernel or w[0] % groups:
        raise ArgumentError(
            f"conv2d: weight {w} does not suit kernel {window.kernel} and group={groups}"
        )
    return _output_shape("conv2d", x, w[0], window)


@lru_cache(maxsize=1024)
def _pooled_shape(x: Shape, window: Window) -> Shape:
    top, bottom, left, right = window.padding
    if max(top, bottom) >= window.kernel[0] or max(left, right) >= window.kernel[1]:
        raise ArgumentError(
            f"pooling: padding {window.padding} must be less than the kernel {window.kernel}"
        )
    return _output_shape("pooling", x, x[1], window)


class Convolution(Builtin):
    """Cross-correlation of x with W, plus b if that is given."""

    what = "conv2d"

    def __init__(self, window: Window, groups: int = 1) -> None:
        super().__init__()
        self.window = window
        self.groups = groups

    def check(self, x: Raw, w: Raw, b: Raw | None = None) -> Shape:
        """The shape of the result."""
        checks.rank("conv2d", "input", x, 4)
        checks.rank("conv2d", "weight", w, 4)
        checks.same_floats("conv2d", x, w, b)
        dims = _convolved_shape(x.dims, w.dims, self.window, self.groups)
        if b is not None:
            checks.one_per_channel("conv2d", "bias", b, w.dims[0])
        return dims

    def forward(self, x: Raw, w: Raw, b: Raw | None = None) -> Raw:
        self.output_shape = self.check(x, w, b)
        x = x.as_channels_last()  # Once, for both passes.
        self.save(x, w, b is not None)
        return x.backend.conv2d(x, w, b, self.window)

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        (x, w, biased), backend, window = self.saved, dy.backend, self.window
        checks.gradient_of("conv2d", dy, self.output_shape, x)
        dy = dy.as_channels_last()
        gradients: list[Raw | None] = [None] * (3 if biased else 2)
        if biased and self.wants(2):  # First, so that a deferred dy is summed as it is computed.
            gradients[2] = backend.channel_sum(dy, self.destination(2))
        if self.wants(0):
            gradients[0] = backend.conv2d_input_grad(dy, w, x.dims, window)
        if self.wants(1):
            gradients[1] = backend.conv2d_weight_grad(dy, x, w.dims, window, self.destination(1))
        return tuple(gradients)


class ConvTranspose(Builtin):
    """The gradient of a convolution with respect to its input, as a function of that of its result.

    W is (input channels, output channels / groups, height, width). The window's padding is cut off
    the result, and `output_padding` is added at its bottom and right.
    """

    what = "conv_transpose2d"

    def __init__(self, window: Window, output_padding: Shape = (0, 0), groups: int = 1) -> None:
        super().__init__()
        self.window, self.output_padding, self.groups = window, output_padding, groups
        if any(extra >= step for extra, step in zip(output_padding, window.stride, strict=True)):
            raise ArgumentError(
                f"{self.what}: output_padding {output_padding} must be less than"
                f" the stride {window.stride}"
            )

    def forward(self, x: Raw, w: Raw, b: Raw | None = None) -> Raw:
        checks.rank(self.what, "input", x, 4)
        checks.rank(self.what, "weight", w, 4)
        checks.same_floats(self.what, x, w, b)
        window, channels = self.window, w.dims[1] * self.groups
        if x.dims[1] != w.dims[0] or w.dims[0] % self.groups or w.dims[2:] != window.kernel:
            raise ArgumentError(
                f"{self.what}: weight {w.dims} does not suit the input {x.dims},"
                f" kernel {window.kernel} and group={self.groups}"
            )
        size = [
            (x.dims[2 + axis] - 1) * window.stride[axis] + window.extent(axis)
            + self.output_padding[axis] - sum(window.padding[2 * axis : 2 * axis + 2])
            for axis in (0, 1)
        ]  # fmt: skip
        if min(size) < 1:
            raise ArgumentError(f"{self.what}: padding {window.padding} leaves nothing of {x.dims}")
        if b is not None:
            checks.one_per_channel(self.what, "bias", b, channels)
        x = x.as_channels_last()
        self.save(x, w, b is not None)
        y = x.backend.conv2d_input_grad(x, w, (x.dims[0], channels, *size), window)
        return y if b is None else x.backend.add_bias(y, b)

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        dy, (x, w, biased) = self.checked(dy).as_channels_last(), self.saved
        backend, window = dy.backend, self.window
        gradients: list[Raw | None] = [None] * (3 if biased else 2)
        if biased and self.wants(2):
            gradients[2] = backend.channel_sum(dy, self.destination(2))
        if self.wants(0):
            gradients[0] = backend.conv2d(dy, w, None, window)
        if self.wants(1):
            gradients[1] = backend.conv2d_weight_grad(x, dy, w.dims, window, self.destination(1))
        return tuple(gradients)


class Pooling(Builtin):
    """Padding never wins a maximum and does not count in an average."""

    what = "pooling"

    def __init__(self, window: Window, is_max: bool) -> None:
        super().__init__()
        self.window = window
        self.is_max = is_max

    def check(self, x: Raw) -> Shape:
        """The shape of the result."""
        checks.rank("pooling", "input", x, 4)
        checks.same_floats("pooling", x)
        return _pooled_shape(x.dims, self.window)

    def forward(self, x: Raw) -> Raw:
        self.output_shape = self.check(x)
        self.input_shape = x.dims
        if not self.is_max:
            return x.backend.avg_pool(x, self.window)
        y, winners = x.backend.max_pool(x, self.window)
        self.save(winners)
        return y

    def backward(self, dy: Raw) -> Raw:
        dims, window = self.input_shape, self.window
        kept = self.saved[0] if self.is_max else dy
        checks.gradient_of("pooling", dy, self.output_shape, kept)
        if self.is_max:
            return dy.backend.max_pool_grad(dy, kept, dims, window)
        return dy.backend.avg_pool_grad(dy, dims, window)


class GlobalAveragePool(Builtin):
    """The mean over the spatial axes, which are kept with length 1."""

    what = "globalaveragepool"

    def __init__(self, data_format: str = "channels_first") -> None:
        super().__init__()
        self.data_format = data_format

    def forward(self, x: Raw) -> Raw:
        checks.rank("globalaveragepool", "input", x, 3, 4, 5)
        checks.same_floats("globalaveragepool", x)
        self.input_shape = x.dims
        images = self._as_images(x)
        self.image_shape = images.dims
        self.window = Window((images.dims[2], images.dims[3]), (1, 1), (0, 0, 0, 0), (1, 1))
        (batch, channels), ones = images.dims[:2], (1,) * (len(x.dims) - 2)
        self.output_shape = (
            (batch, channels, *ones) if self._channels_first else (batch, *ones, channels)
        )
        return x.backend.avg_pool(images, self.window).reshaped(self.output_shape)

    def backward(self, dy: Raw) -> Raw:
        checks.gradient_of("globalaveragepool", dy, self.output_shape, dy)
        dx = dy.backend.avg_pool_grad(self._as_images(dy), self.image_shape, self.window)
        dx = dx if self._channels_first else dx.permuted((0, 2, 3, 1))
        return dx if dx.dims == self.input_shape else dx.reshaped(self.input_shape)

    @property
    def _channels_first(self) -> bool:
        return self.data_format == "channels_first"

    def _as_images(self, x: Raw) -> Raw:
        dims = x.dims
        if self._channels_first:
            return x if len(dims) == 4 else x.reshaped((*dims[:2], math.prod(dims[2:]), 1))
        return x.reshaped((dims[0], math.prod(dims[1:-1]), 1, dims[-1])).permuted((0, 3, 1, 2))


def _lengths(role: str, values: int | Sequence[int], minimum: int) -> tuple[int, int]:
    found = checks.counts("conv_transpose2d", role, values, minimum)
    if len(found) not in (1, 2):
        raise ArgumentError(f"conv_transpose2d: the {role} is an integer or a pair, not {values}")
    return found[0], found[-1]


def conv_transpose2d(
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    group: int = 1,
) -> Tensor:
    """W is (in, out / group, height, width). `padding` may also be (top, bottom, left, right)."""
    what, w = "conv_transpose2d", raw_of("conv_transpose2d", W)
    checks.rank(what, "weight", w, 4)
    sides = checks.counts(what, "padding", padding)
    if len(sides) != 4:
        height, width = _lengths("padding", sides, 0)
        sides = height, height, width, width
    top, bottom, left, right = sides
    window = Window(
        (w.dims[2], w.dims[3]),
        _lengths("stride", stride, 1),
        (top, bottom, left, right),
        _lengths("dilation", dilation, 1),
    )
    (groups,) = checks.counts(what, "group", checks.integer(what, "group", group), 1)
    operator = ConvTranspose(window, _lengths("output_padding", output_padding, 0), groups)
    return (operator(x, W) if b is None else operator(x, W, b))[0]


def globalaveragepool(x: Tensor, data_format: str = "channels_first") -> Tensor:
    return GlobalAveragePool(data_format)(x)[0]
