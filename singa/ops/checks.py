"""Argument checks that several operations share."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.checks import gradient_of as gradient_of
from singa._core.checks import one_per_channel as one_per_channel
from singa._core.checks import rank as rank
from singa._core.checks import same_floats as same_floats
from singa._core.checks import tensors as tensors
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape
from singa.errors import ArgumentError

# Shapes and axes.


def same_shape(what: str, first: Raw, second: Raw) -> None:
    if first.dims != second.dims:
        raise ArgumentError(f"{what}: the shapes {first.dims} and {second.dims} must be equal")


def broadcast(what: str, *shapes: Shape) -> Shape:
    if shapes and shapes[0] and shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*(dims or (0,) for dims in shapes))
    except ValueError:
        raise ArgumentError(f"{what}: {' and '.join(map(str, shapes))} do not broadcast") from None


def fits(what: str, role: str, dims: Shape, into: Shape) -> None:
    """`dims` broadcasts to `into`, which does not grow."""
    if dims != into and broadcast(what, dims, into) != into:
        raise ArgumentError(f"{what}: the {role} of shape {dims} does not fit in {into}")


def alike(first: Shape, second: Shape) -> bool:
    """Whether two shapes differ only by axes of length 1."""
    if first == second:
        return True
    return [n for n in first or (0,) if n != 1] == [n for n in second or (0,) if n != 1]


def axis_of(what: str, axis: int, x: Raw, limit: int | None = None) -> int:
    """`axis` counted from the front, which must then be below `limit`, by default x's rank."""
    position = axis if type(axis) is int else integer(what, "axis", axis)
    position += len(x.dims) * (position < 0)
    if not 0 <= position < (len(x.dims) if limit is None else limit):
        raise ArgumentError(f"{what}: shape {x.dims} has no axis {axis}")
    return position


def axes_of(what: str, axes: Any, x: Raw) -> Shape:
    positions = tuple(axis_of(what, axis, x) for axis in integers(what, "axes", axes))
    if len(set(positions)) != len(positions):
        raise ArgumentError(f"{what}: the axes {axes} name one axis of {x.dims} twice")
    return positions


# Settings. Programs give them as numbers, lists, arrays or Tensors, and integers often as floats.


def numbers(what: str, role: str, values: Any) -> NDArray[Any]:
    try:
        array = values.to_array() if isinstance(values, Raw) else np.asarray(values)
    except ValueError:  # Ragged.
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ArgumentError(f"{what}: the {role} must be numeric, not {values!r}")
    return array


def number(what: str, role: str, value: Any) -> float:
    if type(value) is float:
        return value
    array = numbers(what, role, value)
    if array.size != 1:
        raise ArgumentError(f"{what}: the {role} must be one number, not of shape {array.shape}")
    return float(array.item())


def whole_numbers(what: str, role: str, values: Any) -> NDArray[Any]:
    array = numbers(what, role, values)
    if array.dtype.kind == "f":
        broken = array[~np.isfinite(array) | (array != np.floor(array))]
        if broken.size:
            raise ArgumentError(f"{what}: the {role} must be whole, not {broken[0]:g}")
    return array


def integers(what: str, role: str, values: Any) -> Shape:
    """A sequence of them, or one."""
    return tuple(map(int, whole_numbers(what, role, values).flat))


def integer(what: str, role: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        return integers(what, role, number(what, role, value))[0]


def counts(what: str, role: str, values: Any, minimum: int = 0) -> Shape:
    found = integers(what, role, values)
    if min(found, default=minimum) < minimum:
        raise ArgumentError(f"{what}: the {role} must be at least {minimum}, not {values}")
    return found


def indices(what: str, values: Any, length: int, from_end: bool = True) -> NDArray[np.intp]:
    """Positions along an axis of this length, counted from its front."""
    array, lowest = whole_numbers(what, "indices", values), -length * from_end
    outside = array[(array < lowest) | (array >= length)]
    if outside.size:
        raise ArgumentError(f"{what}: index {int(outside[0])} is not from {lowest} to {length - 1}")
    return np.asarray(array.astype(np.intp) % max(length, 1))


def choice(what: str, role: str, value: Any, *options: str) -> str:
    """ONNX gives its strings as bytes."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or text not in options:
        expected = " or ".join(map(repr, options))
        raise ArgumentError(f"{what}: the {role} must be {expected}, not {value!r}")
    return text
