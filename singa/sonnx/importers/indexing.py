"""Operators that pick or place elements by position."""

import math
from collections.abc import Callable

import numpy as np

from singa import autograd
from singa.errors import ArgumentError
from singa.ops import checks
from singa.sonnx.importers.registry import Numbers, axes_in, axis_in, imports, integers
from singa.sonnx.operators import Select
from singa.sonnx.values import INT64, Array, Value, constant_tensor, reshaped
from singa.tensor import Tensor

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": autograd.add, "mul": autograd.mul, "max": autograd.max, "min": autograd.min,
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
    if indices.array is not None or x.dtype.kind != "f" or not math.prod(shape):
        positions = indices.to_array() if indices.array is None else indices.array
        return x.shaped(shape, autograd.gather(x.tensor, axis, positions))
    # The indices of an embedding are an input, so they are still one if this is exported again.
    rows, outer, inner = indices.tensor, math.prod(before), math.prod(after)
    zero, period = (constant_tensor(each, rows.device, rows.dtype) for each in (0, length))
    rows = autograd.add(rows, autograd.mul(autograd.less(rows, zero), period))
    if outer == 1:
        return x.shaped(shape, autograd.embedding(rows, reshaped(x.tensor, (length, inner))))
    table = autograd.transpose(reshaped(x.tensor, (outer, length, inner)), (1, 0, 2))
    taken = autograd.embedding(rows, reshaped(table, (length, outer * inner)))
    taken = autograd.transpose(reshaped(taken, (rows.size(), outer, inner)), (1, 0, 2))
    return x.shaped(shape, taken)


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
    coordinates = np.indices(indices.shape)
    coordinates[axis] = checks.indices("scatter", indices.to_array(), x.shape[axis])
    targets = np.ravel_multi_index(tuple(coordinates), x.shape).ravel()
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
    return x.with_tensor(y)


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
    if (sides < 0).any():
        cut = np.maximum(-sides, 0)
        y = autograd.slice(y, cut[0], np.maximum(x.shape - cut[1], 0))
        sides = np.maximum(sides, 0)
    if mode == "wrap":
        for axis, (before, after) in enumerate(sides.T):
            if before or after:
                sources = np.pad(np.arange(y.shape[axis]), (before, after), "wrap")
                y = autograd.gather(y, axis, sources)
    elif sides.any():
        filling = constant_value if np.size(constant_value) else None
        y = autograd.pad(y, mode, sides.ravel().tolist(), value if filling is None else filling)
    return x.with_tensor(y)


@imports("NonZero")
def nonzero(x: Value) -> Value | Array:
    found = autograd.nonzero(x.tensor)
    return np.empty((0, found.shape[1]), INT64) if x.is_scalar else Value(found, INT64)


@imports("OneHot")
def one_hot(indices: Value, *, depth: Array, values: Array, axis: int) -> Value:
    axis, classes = axis_in(len(indices.shape) + 1, axis), int(depth.item())
    encoded = Value.of(autograd.onehot(axis, indices.tensor, classes, values), values.dtype)
    return encoded.shaped((*indices.shape[:axis], classes, *indices.shape[axis:]))
