"""Convolution and pooling layers."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from singa.autograd.activation import relu
from singa.autograd.spatial import Convolution, Pooling, conv_transpose2d
from singa.backend.settings import Window
from singa.device import Device, get_default_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least, bind
from singa.layer.base import new_parameter
from singa.layer.settings import BuiltIn, Weighted
from singa.tensor import Tensor

Size = int | Sequence[int]

_CLASSIC_CONV = (
    "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "group", "bias",
    "pad_mode",
)  # fmt: skip
_WINDOW = "kernel_size", "stride", "padding", "dilation", "pad_mode"
_SAME = "SAME_UPPER", "SAME_LOWER"
_CLASSIC_SEPARABLE = "in_channels", "out_channels", "kernel_size", "stride", "padding", "bias"


def _pair(what: str, size: Any, minimum: int = 1) -> tuple[int, int]:
    values = (size, size) if np.ndim(size) == 0 else tuple(size)
    if len(values) != 2:
        raise ArgumentError(f"{what} must be an integer or a pair, not {size!r}")
    return at_least(minimum, what, values[0]), at_least(minimum, what, values[1])


def _sides(what: str, padding: Any) -> tuple[int, int, int, int]:
    if np.shape(padding) == (4,):
        return (*_pair(what, padding[:2], 0), *_pair(what, padding[2:], 0))
    height, width = _pair(what, padding, 0)
    return height, height, width, width


def _bind_either_era(
    what: str, classic_names: tuple[str, ...], args: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A convolution's arguments, which start `(out, kernel)` now and `(in, out, kernel)` before."""
    classic = len(args) + ("kernel_size" in kwargs) > 2 or "out_channels" in kwargs
    if "nb_kernels" in kwargs:
        kwargs["out_channels"] = kwargs.pop("nb_kernels")
    return bind(what, classic_names if classic else classic_names[1:3], args, kwargs)


class _Sliding(BuiltIn):
    """A layer that moves a window over images."""

    pad_mode: str
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: Size
    dilation: tuple[int, int]

    def _set_window(
        self, kernel_size: Size, stride: Size, padding: Size, dilation: Size, pad_mode: str
    ) -> None:
        what = type(self).__name__
        sides = _sides(f"{what}: padding", padding)
        self._window = window = Window(
            _pair(f"{what}: kernel_size", kernel_size),
            _pair(f"{what}: stride", stride),
            sides,
            _pair(f"{what}: dilation", dilation),
        )
        if pad_mode not in ("NOTSET", *_SAME) and (
            pad_mode not in ("VALID", "", None) or any(sides)
        ):
            warnings.warn(
                f"{what} ignores pad_mode={pad_mode!r}, as SINGA's does, and pads by {padding};"
                " the modes are 'SAME_UPPER' and 'SAME_LOWER'",
                stacklevel=4,
            )
        settings = window.kernel, window.stride, padding, window.dilation, pad_mode
        for name, value in zip(_WINDOW, settings, strict=True):
            object.__setattr__(self, name, value)

    def _applies(self, name: str, value: Any) -> bool:
        if name not in _WINDOW:
            return super()._applies(name, value)
        self._set_window(**{each: vars(self)[each] for each in _WINDOW} | {name: value})
        return True

    def _window_over(self, x: Tensor) -> Window:
        window = self._window
        if self.pad_mode not in _SAME:
            return window
        self._channels(x, 4)
        sides: list[int] = []
        for axis, (length, stride) in enumerate(zip(x.shape[2:], window.stride, strict=True)):
            total = max((math.ceil(length / stride) - 1) * stride + window.extent(axis) - length, 0)
            before = total // 2 if self.pad_mode == "SAME_UPPER" else total - total // 2
            sides += before, total - before
        return window._replace(padding=_sides("padding", sides))


class Conv2d(_Sliding, Weighted):
    """`Conv2d(out, kernel)`, or `Conv2d(in, out, kernel, ...)`, whose parameters exist at once."""

    parameter_names = "W", "b"
    _sizes = "out_channels", "nb_kernels", "bias"
    W: Tensor
    b: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for ignored in "cudnn_prefer", "workspace_MB_limit":
            kwargs.pop(ignored, None)
        self._configure(**_bind_either_era("Conv2d", _CLASSIC_CONV, args, kwargs))

    def _configure(
        self,
        out_channels: int,
        kernel_size: Size,
        in_channels: int | None = None,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        group: int = 1,
        bias: bool = True,
        pad_mode: str = "NOTSET",
        activation: str = "NOTSET",
    ) -> None:
        if activation not in ("NOTSET", "RELU"):
            raise ArgumentError(f"Conv2d: activation is 'RELU' or 'NOTSET', not {activation!r}")
        self._set_window(kernel_size, stride, padding, dilation, pad_mode)
        self.out_channels = self.nb_kernels = at_least(1, "Conv2d: out_channels", out_channels)
        self.in_channels = in_channels
        self.group = at_least(1, "Conv2d: group", group)
        self.bias = bias
        self.activation = activation
        if in_channels is not None:
            self._create(at_least(1, "Conv2d: in_channels", in_channels), get_default_device())

    def _create(self, in_channels: int, device: Device) -> None:
        if in_channels % self.group or self.out_channels % self.group:
            raise ArgumentError(
                f"Conv2d: group={self.group} must divide both the {in_channels} input"
                f" and the {self.out_channels} output channels"
            )
        self.in_channels = in_channels
        one_filter = (in_channels // self.group, *self.kernel_size)
        self.W = new_parameter("W", (self.out_channels, *one_filter), device)
        self.W.gaussian(0, math.sqrt(2 / (math.prod(one_filter) + self.out_channels)))
        self.b = new_parameter("b", (self.out_channels,), device) if self.bias else None

    def initialize(self, x: Tensor) -> None:
        channels = self._channels(x, 4)
        if not hasattr(self, "W") or self.W.shape[1] * self.group != channels:
            self._create(channels, x.device)
        elif not hasattr(self, "b"):  # The program has assigned a W of its own.
            self.b = new_parameter("b", (self.out_channels,), x.device) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.W, self.b)
        convolve = Convolution(self._window_over(x), self.group)
        (y,) = convolve(x, self.W) if self.b is None else convolve(x, self.W, self.b)
        return relu(y) if self.activation == "RELU" else y


class ConvTranspose2d(Weighted):
    """A transposed convolution, which enlarges by its stride. W is (in, out / group, *kernel)."""

    parameter_names = "W", "b"
    _sizes = "in_channels", "out_channels", "kernel_size", "bias"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        *,
        dilation: Size = 1,
        group: int = 1,
        bias: bool = True,
    ) -> None:
        what = "ConvTranspose2d"
        self.in_channels = at_least(1, f"{what}: in_channels", in_channels)
        self.out_channels = at_least(1, f"{what}: out_channels", out_channels)
        self.kernel_size = _pair(f"{what}: kernel_size", kernel_size)
        self.stride = _pair(f"{what}: stride", stride)
        self.padding = _sides(f"{what}: padding", padding)
        self.output_padding = _pair(f"{what}: output_padding", output_padding, 0)
        self.dilation = _pair(f"{what}: dilation", dilation)
        self.group, self.bias = at_least(1, f"{what}: group", group), bias
        if in_channels % group or out_channels % group:
            raise ArgumentError(
                f"{what}: group={group} must divide both the {in_channels} input"
                f" and the {out_channels} output channels"
            )
        one_filter, device = (out_channels // group, *self.kernel_size), get_default_device()
        self.W = new_parameter("W", (in_channels, *one_filter), device)
        self.W.gaussian(0, math.sqrt(2 / (math.prod(one_filter) + in_channels)))
        self.b = new_parameter("b", (out_channels,), device) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.W, self.b)
        geometry = self.stride, self.padding, self.output_padding, self.dilation
        return conv_transpose2d(x, self.W, self.b, *geometry, self.group)


class SeparableConv2d(BuiltIn):
    """A convolution of each channel by itself, then a 1x1 one that mixes them.

    `SeparableConv2d(out, kernel)`, or `SeparableConv2d(in, out, kernel, stride, padding, bias)`.
    """

    _sizes = "nb_kernels", "kernel_size", "stride", "padding", "bias"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._configure(**_bind_either_era("SeparableConv2d", _CLASSIC_SEPARABLE, args, kwargs))

    def _configure(
        self,
        out_channels: int,
        kernel_size: Size,
        in_channels: int | None = None,
        stride: Size = 1,
        padding: Size = 0,
        bias: bool = False,
    ) -> None:
        self.nb_kernels = at_least(1, "SeparableConv2d: out_channels", out_channels)
        self.kernel_size = _pair("SeparableConv2d: kernel_size", kernel_size)
        self.stride = _pair("SeparableConv2d: stride", stride)
        self.padding = _sides("SeparableConv2d: padding", padding)
        self.bias = bias
        self.in_channels = in_channels
        if in_channels is not None:
            self._create(at_least(1, "SeparableConv2d: in_channels", in_channels), declared=True)

    def _is_too_late(self, name: str, value: Any) -> bool:
        return "point_conv" in vars(self) and bool(value != vars(self)[name])

    def _create(self, channels: int, declared: bool) -> None:
        """Undeclared, the weights wait for the input, so that its device's generator draws them."""
        self.in_channels = channels
        make = partial(Conv2d, in_channels=channels if declared else None, bias=self.bias)
        self.depthwise_conv = make(
            channels, self.kernel_size, stride=self.stride, padding=self.padding, group=channels
        )
        self.point_conv = make(self.nb_kernels, 1)

    def initialize(self, x: Tensor) -> None:
        if (channels := self._channels(x, 4)) != self.in_channels:
            self._create(channels, declared=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.point_conv(self.depthwise_conv(x))
        return y


class Pooling2d(_Sliding):
    """The stride is the kernel's size unless it is given."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        is_max: bool = True,
        pad_mode: str = "NOTSET",
    ) -> None:
        stride = kernel_size if stride is None else stride
        self._set_window(kernel_size, stride, padding, 1, pad_mode)
        self.is_max = is_max

    def forward(self, x: Tensor) -> Tensor:
        return Pooling(self._window_over(x), self.is_max)(x)[0]


class _NamedPooling(Pooling2d):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        pad_mode: str = "NOTSET",
        odd_padding: Any = None,  # Classic programs may pass it; it never had an effect.
    ) -> None:
        if any(np.any(each) for each in (pad_mode, odd_padding) if not isinstance(each, str)):
            warnings.warn(
                f"{type(self).__name__} ignores odd_padding, as SINGA's does; give padding as"
                " (top, bottom, left, right)",
                stacklevel=2,
            )
        mode = pad_mode if isinstance(pad_mode, str) else "NOTSET"
        super().__init__(kernel_size, stride, padding, self.is_max, mode)


class MaxPool2d(_NamedPooling):
    is_max = True


class AvgPool2d(_NamedPooling):
    is_max = False


class _RowPooling(_NamedPooling):
    """Along the last axis of an image."""

    def _set_window(
        self, kernel_size: Size, stride: Size, padding: Size, dilation: Size, pad_mode: str
    ) -> None:
        def along_rows(size: Any, across: int) -> Size:
            return (across, size) if np.ndim(size) == 0 else size

        sizes = along_rows(kernel_size, 1), along_rows(stride, 1), along_rows(padding, 0)
        super()._set_window(*sizes, dilation, pad_mode)


class MaxPool1d(_RowPooling):
    is_max = True


class AvgPool1d(_RowPooling):
    is_max = False
