"""Operators that pick or place elements by position."""

import math
from collections.abc import Callable

import numpy as np

from singa import autograd
from singa.errors import ArgumentError
from singa.ops import checks
from singa.sonnx.importers.registry import Numbers, axes_in, axis_in, imports, integers
from singa.sonnx.operators import Select, Take, Trilu
from singa.sonnx.values import INT64, Array, Value, constant_tensor, reshaped
from singa.tensor import Tensor, int32

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": autograd.add, "mul": autograd.mul, "max": autograd.max, "min": autograd.min,
    "mean": autograd.add,
}  # fmt: skip


@imports("Slice")
def slice_(
    x: Value, *, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None
) -> Value:
    starts = integers("starts", starts)
    axes = axes_in(len(x.shape), range(len(starts)) if axes is None else axes)
    if len(axes) == len(starts):  # Going backwards from before the front, Python takes nothing.
        starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return x.with_tensor(autograd.slice(x.tensor, starts, ends, axes, steps))


@imports("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_in(len(x.shape), axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = before + indices.shape + after
    if indices.array is not None or not math.prod(shape):
        positions = indices.to_array() if indices.array is None else indices.array
        return x.shaped(shape, autograd.gather(x.tensor, axis, positions))
    # The indices of an embedding are an input, so they are still one if this is exported again.
    if x.dtype.kind != "f":
        return x.shaped(shape, Take(axis)(x.tensor, indices.tensor)[0])
    rows, outer, inner = indices.tensor, math.prod(before), math.prod(after)
    zero, period = (constant_tensor(each, rows.device, rows.dtype) for each in (0, length))
    rows = autograd.add(rows, autograd.mul(autograd.less(rows, zero), period))
    if outer == 1:
        return x.shaped(shape, autograd.embedding(rows, reshaped(x.tensor, (length, inner))))
    table = autograd.transpose(reshaped(x.tensor, (outer, length, inner)), (1, 0, 2))
    taken = autograd.embedding(rows, reshaped(table, (length, outer * inner)))
    taken = autograd.transpose(reshaped(taken, (rows.size(), outer, inner)), (1, 0, 2))
    return x.shaped(shape, taken)


def _element_positions(x: Value, indices: Value, axis: int) -> Array:
    """In the flattened x. Each index stands for its own coordinates, except along the axis."""
    coordinates = np.indices(indices.shape)
    coordinates[axis] = checks.indices("an element", indices.to_array(), x.shape[axis])
    return np.asarray(np.ravel_multi_index(tuple(coordinates), x.shape))


@imports("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    if len(indices.shape) != len(x.shape):
        raise ArgumentError(f"the indices {indices.shape} must have the rank of {x.shape}")
    positions = _element_positions(x, indices, axis_in(len(x.shape), axis))
    return x.with_tensor(autograd.gather(reshaped(x.tensor, (x.tensor.size(),)), 0, positions))


@imports("ScatterElements", reduction=("none", *_REDUCTIONS))
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    """Each element gathers its update, so the updates have gradients too."""
    axis = axis_in(len(x.shape), axis)
    if indices.shape != updates.shape or len(indices.shape) != len(x.shape):
        raise ArgumentError(
            f"the indices {indices.shape} and the updates {updates.shape} must have one shape,"
            f" of the rank of {x.shape}"
        )
    targets = _element_positions(x, indices, axis).ravel()
    y, values = x.tensor, reshaped(updates.tensor, (targets.size,))
    waiting = np.arange(targets.size)
    while waiting.size:  # A round takes one update for each element.
        sources = np.full(y.size(), -1)
        sources[targets[waiting]] = waiting
        arriving = autograd.gather(values, 0, sources.reshape(y.shape))
        updated = arriving if reduction == "none" else _REDUCTIONS[reduction](y, arriving)
        (y,) = Select()(
            updated, y, constant_tensor(sources.reshape(y.shape) >= 0, y.device, y.dtype)
        )
        waiting = waiting[(sources[targets[waiting]] != waiting) & (reduction != "none")]
    if reduction == "mean":
        counts = np.bincount(targets, minlength=y.size()).reshape(y.shape) + 1
        y = _quotient(y, constant_tensor(counts, y.device, y.dtype))
    return x.with_tensor(y)


def _quotient(total: Tensor, counts: Tensor) -> Tensor:
    """Of integers it is rounded down, where `autograd.div` rounds towards zero."""
    quotient = autograd.div(total, counts)
    if total.dtype != int32:
        return quotient
    return autograd.sub(quotient, autograd.greater(autograd.mul(quotient, counts), total))


@imports("Pad", mode=("constant", "reflect", "edge", "wrap"))
def pad(
    x: Value,
    *,
    mode: str,
    pads: Numbers = None,
    paddings: Numbers = None,
    axes: Numbers = None,
    value: Numbers = 0,
    constant_value: Numbers = None,
) -> Value:
    """`paddings` and `value` are older names. A negative amount crops."""
    rank, amounts = len(x.shape), integers("pads", paddings if pads is None else pads)
    axes = axes_in(rank, range(rank) if axes is None else axes)
    if len(amounts) != 2 * len(axes):
        raise ArgumentError(f"the axes {axes} need {2 * len(axes)} pads, not {amounts}")
    sides, y = np.zeros((2, rank), INT64), x.tensor
    sides[:, list(axes)] = np.reshape(amounts, (2, -1))
    added, cropped = np.maximum(sides, 0), np.maximum(-sides, 0)
    if (x.shape + sides.sum(axis=0) < 0).any():
        raise ArgumentError(f"the pads {amounts} crop more than there is")
    if mode == "constant":
        filling = value if constant_value is None or not constant_value.size else constant_value
        if not y.size():
            y = constant_tensor(np.full(x.shape + added.sum(axis=0), filling), y.device, y.dtype)
        elif added.any():
            y = autograd.pad(y, mode, added.ravel().tolist(), filling)
        return x.with_tensor(_cropped(y, cropped))
    y = _cropped(y, cropped)
    for axis, widths in enumerate(added.T):
        if widths.any():
            y = autograd.gather(y, axis, np.pad(np.arange(y.shape[axis]), widths, mode))  # type: ignore[call-overload]
    return x.with_tensor(y)


def _cropped(x: Tensor, amounts: Array) -> Tensor:
    return autograd.slice(x, amounts[0], x.shape - amounts[1]) if amounts.any() else x


@imports("NonZero")
def nonzero(x: Value) -> Value | Array:
    found = autograd.nonzero(x.tensor)
    return np.empty((0, found.shape[1]), INT64) if x.is_scalar else Value(found, INT64)


@imports("OneHot")
def one_hot(indices: Value, *, depth: Array, values: Array, axis: int) -> Value:
    axis, classes = axis_in(len(indices.shape) + 1, axis), int(depth.item())
    encoded = Value.of(autograd.onehot(axis, indices.tensor, classes, values), values.dtype)
    return encoded.shaped((*indices.shape[:axis], classes, *indices.shape[axis:]))


@imports("Trilu")
def trilu(x: Value, *, upper: int, k: Numbers = 0) -> Value:
    axis_in(len(x.shape), -2)
    (diagonal,) = integers("k", k)
    return x.with_tensor(Trilu(diagonal, bool(upper))(x.tensor)[0])
