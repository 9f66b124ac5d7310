"""Sums, means and softmax over axes."""

import math

from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape
from singa.ops import checks
from singa.ops.elementwise import floating


def total(x: Raw, axes: Shape) -> Raw:
    """The axes, which have been checked, are dropped, down to one element."""
    return x.backend.evaluate(lambda xp, x: x.sum(axis=axes), x)


def mean(x: Raw, axes: Shape) -> Raw:
    count = math.prod(x.dims[axis] for axis in axes)
    return x.backend.evaluate(lambda xp, x: x.sum(axis=axes) / count, x, dtype=floating(x.dtype))


def all_axes(x: Raw) -> Shape:
    """The shape () is an empty vector, so it has one too."""
    return tuple(range(len(x.dims) or 1))


def as_rows(x: Raw, axis: int) -> Raw:
    """The matrix over whose rows `softmax` normalises: all the axes from `axis` on, together."""
    checks.tensors("softmax", x)
    checks.same_floats("softmax", x)
    checks.rank("softmax", "input", x)
    axis = 0 if len(x.dims) == 1 and axis == 1 else checks.axis_of("softmax", axis, x)
    return x.reshaped((math.prod(x.dims[:axis]), math.prod(x.dims[axis:])))


def softmax(x: Raw, axis: int = -1) -> Raw:
    rows = as_rows(x, axis)
    return x.backend.softmax(rows).reshaped(x.dims)


def softmax_grad(dy: Raw, axis: int, y: Raw) -> Raw:
    rows = as_rows(y, axis)
    checks.gradient_of("softmax", dy, y.dims, y)
    return y.backend.softmax_grad(dy.reshaped(rows.dims), rows).reshaped(y.dims)
