"""Argument checks that several operations share."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import NUMPY_TYPES, kInt
from singa._core.tensor import Tensor as Raw
from singa.backend.settings import Shape
from singa.errors import ArgumentError

# Tensors.


def tensors(what: str, *operands: Raw) -> None:
    """They are raw tensors, on one device."""
    for each in operands:
        if not isinstance(each, Raw):
            if isinstance(getattr(each, "data", None), Raw):
                raise ArgumentError(f"{what}: expected a raw tensor; pass the Tensor's data")
            raise ArgumentError(f"{what}: expected a tensor, not {type(each).__name__}")
        if each.backend is not operands[0].backend:
            raise ArgumentError(
                f"{what}: one tensor is on {operands[0].device()} and one on {each.device()};"
                " move one with to_device"
            )


def same_floats(what: str, first: Raw, *others: Raw | None) -> None:
    """Kernels take one floating type, on one device."""
    dtype, backend, mixed = first.dtype, first.backend, False
    for each in others:
        if each is not None:
            mixed = mixed or each.dtype != dtype
            if each.backend is not backend and each.device().id() != first.device().id():
                tensors(what, first, each)
    if mixed or dtype == kInt:
        types = ", ".join(NUMPY_TYPES[x.dtype].name for x in (first, *others) if x is not None)
        raise ArgumentError(
            f"{what}: the inputs must be all float32 or all float16, not {types};"
            " convert with as_type"
        )


def rank(what: str, role: str, x: Raw, *ranks: int) -> None:
    """x has elements, and one of these ranks if any is given."""
    if ranks and len(x.dims) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ArgumentError(f"{what}: the {role} must have {expected} axes, not shape {x.dims}")
    if not x.size:
        raise ArgumentError(f"{what}: the {role} is empty, with shape {x.dims}")


def one_per_channel(what: str, role: str, values: Raw, channels: int) -> None:
    if values.size != channels or channels not in values.dims:
        raise ArgumentError(f"{what}: the {role} must have shape ({channels},), not {values.dims}")


def same_shape(what: str, first: Raw, second: Raw) -> None:
    if first.dims != second.dims:
        raise ArgumentError(f"{what}: the shapes {first.dims} and {second.dims} must be equal")


def gradient_of(what: str, dy: Raw, dims: Shape, kept: Raw) -> None:
    """Programs call `backward` by hand too, and kernels trust shapes and devices."""
    if not isinstance(dy, Raw):
        tensors(what, dy)
    if dy.dims != dims or dy.backend is not kept.backend:
        raise ArgumentError(
            f"{what}: the gradient is {dy.dims} on {dy.device()},"
            f" but the output was {dims} on {kept.device()}"
        )


# Shapes and axes.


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
