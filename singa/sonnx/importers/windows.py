"""Convolution and pooling over any number of axes, on kernels that take two."""

import math
from typing import NamedTuple

import numpy as np

from singa import autograd
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Shape, Window
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import Numbers, Wanted, imports
from singa.sonnx.values import INT64, Array, Value, constant_tensor, reshaped
from singa.tensor import Tensor, float32, int32

_PAD_MODES = "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"


class _Axis(NamedTuple):
    """How the window moves along one axis of the input."""

    length: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    steps: int = 1

    @property
    def reach(self) -> int:
        """The padding after the input that the last window covers, or that was asked for."""
        end = (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(end - self.before - self.length, self.after)

    def cells(self) -> Array:
        """For each step, the positions under the window. The input starts at 0."""
        starts = np.arange(self.steps)[:, None] * self.stride - self.before
        return starts + np.arange(self.kernel) * self.dilation

    def counted(self, with_padding: bool) -> Array:
        """For each step, how many of those positions an average counts."""
        cells = self.cells()
        low, high = (-self.before, self.after) if with_padding else (0, 0)
        return np.asarray(((cells >= low) & (cells < self.length + high)).sum(axis=1))


def _geometry(
    shape: Shape,
    kernel: Numbers,
    strides: Numbers,
    dilations: Numbers,
    pads: Numbers,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[_Axis]:
    rank = len(shape) - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    complete = rank > 0 and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
    if not complete or min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ArgumentError(
            f"the kernel {kernel}, strides {strides}, dilations {dilations} and pads {pads}"
            f" do not suit an input of shape {shape}"
        )
    axes = []
    for length, size, stride, dilation, before, after in zip(
        shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        extent = (size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max((-(-length // stride) - 1) * stride + extent - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        whole, rest = divmod(before + length + after - extent, stride)
        # A last, partial window counts only if it starts before the end of the input.
        partial = ceil_mode and rest and auto_pad != "VALID"
        steps = whole + 1 + bool(partial)
        if ceil_mode and (steps - 1) * stride >= before + length:
            steps -= 1
        if steps < 1:
            raise ArgumentError(f"the kernel {kernel} does not fit in {shape} with pads {pads}")
        axes.append(_Axis(length, size, stride, dilation, before, after, steps))
    return axes


def _window(rows: _Axis, columns: _Axis) -> Window:
    return Window(
        (rows.kernel, columns.kernel),
        (rows.stride, columns.stride),
        (rows.before, rows.reach, columns.before, columns.reach),
        (rows.dilation, columns.dilation),
    )


def _padded(x: Tensor, position: int, axis: _Axis, filling: float) -> Tensor:
    pads = [0] * 2 * x.ndim()
    pads[position], pads[position + x.ndim()] = axis.before, axis.reach
    return autograd.pad(x, "constant", pads, filling) if any(pads) else x


@imports("Conv", auto_pad=_PAD_MODES)
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
) -> Value:
    if group < 1 or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise ArgumentError(f"the weight {w.shape} does not suit {kernel_shape} and group={group}")
    axes = _geometry(x.shape, w.shape[2:], strides, dilations, pads, auto_pad)
    return x.with_tensor(_convolve(x.tensor, w.tensor, [b.tensor] if b else [], axes, group))


def _convolve(x: Tensor, w: Tensor, bias: list[Tensor], axes: list[_Axis], group: int) -> Tensor:
    if len(axes) == 2:
        return Convolution(_window(*axes), group)(x, w, *bias)[0]
    if len(axes) == 1:
        x, w = autograd.unsqueeze(x, 2), autograd.unsqueeze(w, 2)
        return autograd.squeeze(_convolve(x, w, bias, [_Axis(1, 1), *axes], group), 2)
    # The first axis joins the batch, and each slab of the kernel along it adds its share.
    (first, *others), (batch, channels) = axes, x.shape[:2]
    swap = 0, 2, 1, *range(3, x.ndim())
    slabs, shares = autograd.transpose(_padded(x, 2, first, 0), swap), list[Tensor]()
    for offset, visited in enumerate(first.cells().T + first.before):
        stacked = (batch * first.steps, channels, *x.shape[3:])
        images = reshaped(autograd.gather(slabs, 1, visited), stacked)
        slab = autograd.gather(w, 2, offset)
        shares.append(_convolve(images, slab, [] if offset else bias, others, group))
    y = autograd.sum(*shares)
    return autograd.transpose(reshaped(y, (batch, first.steps, *y.shape[1:])), swap)


@imports("ConvTranspose", auto_pad=_PAD_MODES)
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Value:
    rank, kernel = len(x.shape) - 2, w.shape[2:]
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    extras, lengths = output_padding or [0] * rank, (output_shape or [None] * rank)[-rank:]
    counts = {*map(len, (kernel, strides, dilations, extras, lengths)), len(pads) / 2}
    is_sound = rank > 0 and counts == {rank} and tuple(kernel_shape or kernel) == kernel
    if not is_sound or min(group, *strides, *dilations) < 1 or min(*pads, *extras) < 0:
        raise ArgumentError(
            f"the kernel {kernel_shape or kernel}, strides {strides}, dilations {dilations}, pads"
            f" {pads}, output_padding {extras} and group={group} do not suit those shapes"
        )
    axes = []
    for i, steps in enumerate(x.shape[2:]):
        full = (steps - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1
        length, before = lengths[i], pads[i]
        if length is None and not auto_pad.startswith("SAME"):
            length = full + extras[i] - before - pads[rank + i]
        else:
            length = steps * strides[i] if length is None else length
            total = max(full + extras[i] - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        if length < 1:
            raise ArgumentError(f"the pads {pads} leave nothing of the result")
        after = full - before - length
        axes.append(_Axis(length, kernel[i], strides[i], dilations[i], before, after, steps))
    return x.with_tensor(_spread(x.tensor, w.tensor, b and b.tensor, axes, group))


def _spread(x: Tensor, w: Tensor, bias: Tensor | None, axes: list[_Axis], group: int) -> Tensor:
    """The transpose of a convolution with those axes. A negative `after` lengthens the result."""
    if len(axes) == 1:
        x, w = autograd.unsqueeze(x, 2), autograd.unsqueeze(w, 2)
        return autograd.squeeze(_spread(x, w, bias, [_Axis(1, 1), *axes], group), 2)
    if len(axes) == 2 and all(-each.after < each.stride for each in axes):
        return autograd.conv_transpose2d(
            x, w, bias,
            stride=[each.stride for each in axes],
            padding=[side for each in axes for side in (each.before, max(each.after, 0))],
            output_padding=[max(-each.after, 0) for each in axes],
            dilation=[each.dilation for each in axes],
            group=group,
        )  # fmt: skip
    # It is also a convolution, with the kernel reversed, of the input with zeros between its cells.
    plain = []
    for position, axis in enumerate(axes, 2):
        extent = (axis.kernel - 1) * axis.dilation + 1
        cells = np.arange(axis.length + extent - 1) + axis.before - extent + 1
        steps, rest = np.divmod(cells, axis.stride)
        sources = np.where((rest == 0) & (steps >= 0) & (steps < axis.steps), steps, axis.steps)
        with_zero = _padded(x, position, _Axis(axis.steps, 1, after=1), 0)
        x = autograd.gather(with_zero, position, sources)
        w = autograd.gather(w, position, np.arange(axis.kernel)[::-1])
        plain.append(_Axis(len(cells), axis.kernel, 1, axis.dilation, steps=axis.length))
    inputs, outputs, *kernel = w.shape
    w = reshaped(w, (group, inputs // group, outputs, math.prod(kernel)))
    w = reshaped(autograd.transpose(w, (0, 2, 1, 3)), (group * outputs, inputs // group, *kernel))
    return _convolve(x, w, [bias] if bias else [], plain, group)


def _suits_the_kernels(axes: list[_Axis]) -> bool:
    return len(axes) == 2 and all(
        each.dilation == 1 and max(each.before, each.reach) < each.kernel for each in axes
    )


def _pool_each_axis(x: Tensor, axes: list[_Axis], is_max: bool) -> Tensor:
    """An average is over the whole window, with zeros for the padding."""
    for position, axis in enumerate(axes, 2):
        before, after = x.shape[:position], x.shape[position + 1 :]
        x = _padded(x, position, axis, -math.inf if is_max else 0)
        cells = autograd.gather(x, position, axis.cells() + axis.before)
        lines = reshaped(
            cells, (before[0], math.prod(before[1:]) * axis.steps, axis.kernel, math.prod(after))
        )
        (pooled,) = Pooling(Window((axis.kernel, 1)), is_max)(lines)
        x = reshaped(pooled, (*before, axis.steps, *after))
    return x


@imports("AveragePool", auto_pad=_PAD_MODES)
def average_pool(
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Numbers,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    axes = _geometry(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if is_direct := _suits_the_kernels(axes):
        (y,) = Pooling(_window(*axes), False)(x.tensor)
    else:
        y = _pool_each_axis(x.tensor, axes, False)
    correction = np.ones(())
    for axis in axes:
        divided_by = axis.counted(with_padding=False) if is_direct else axis.kernel
        due = np.maximum(axis.counted(bool(count_include_pad)), 1)
        correction = np.multiply.outer(correction, divided_by / due)
    if (correction != 1).any():
        y = autograd.mul(y, constant_tensor(correction, y.device, float32))
    return x.with_tensor(y)


@imports("MaxPool", auto_pad=_PAD_MODES)
def max_pool(
    x: Value,
    *,
    wanted: Wanted,
    auto_pad: str,
    kernel_shape: Numbers,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Value]:
    axes = _geometry(x.shape, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    floats = Value.of(x.tensor, np.dtype(np.float32)).tensor
    if _suits_the_kernels(axes):
        (y,) = Pooling(_window(*axes), True)(floats)
    else:
        y = _pool_each_axis(floats, axes, True)
    if not any(wanted[1:]):
        return [x.with_tensor(y)]
    winners = _winners(x.to_array(), axes, column_major=bool(storage_order))
    return [x.with_tensor(y), Value.of(Tensor(device=y.device, dtype=int32, data=winners), INT64)]


def _winners(x: Array, axes: list[_Axis], column_major: bool) -> Array:
    """Where in the flattened input each maximum is."""
    rank = len(axes)
    numbers = np.arange(x.size).reshape(*x.shape[:2], *x.shape[2:][:: -1 if column_major else 1])
    numbers = numbers.transpose(0, 1, *range(2, rank + 2)[:: -1 if column_major else 1])

    def windows(array: Array, filling: float) -> Array:
        sides = [(0, 0), (0, 0), *((axis.before, axis.reach) for axis in axes)]
        array = np.pad(array, sides, constant_values=filling)
        for position, axis in enumerate(axes, 2):
            array = np.moveaxis(array.take(axis.cells() + axis.before, position), position + 1, -1)
        return array.reshape(*array.shape[: rank + 2], -1)

    best = windows(x.astype(np.float32), -math.inf).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(windows(numbers, -1), best, axis=-1)[..., 0]


@imports("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    if len(x.shape) > 5:
        return x.with_tensor(autograd.reduce_mean(x.tensor, range(2, len(x.shape))))
    return x.with_tensor(autograd.globalaveragepool(x.tensor))
