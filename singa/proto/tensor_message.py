"""SINGA's TensorProto message, to and from an array."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa.errors import DataError
from singa.proto import wire
from singa.proto.core_pb2 import kDouble, kFloat16, kFloat32, kInt

_SHAPE, _DTYPE, _STRIDES, _FLOATS, _DOUBLES, _INTS = range(1, 7)
_ELEMENT_KINDS = {
    _SHAPE: wire.VARINT,
    _DTYPE: wire.VARINT,
    _STRIDES: wire.VARINT,
    _FLOATS: wire.FIXED32,
    _DOUBLES: wire.FIXED64,
    _INTS: wire.VARINT,
}
_DTYPES = {"float32": kFloat32, "float16": kFloat16, "int32": kInt}
_MOST_AXES = 32


def encode(values: NDArray[Any], shape: tuple[int, ...]) -> bytes:
    """The message has no field for halves, so they go, exactly, into the one for floats."""
    dtype = _DTYPES[values.dtype.name]
    parts = [wire.varint_field(_SHAPE, length) for length in shape]
    parts.append(wire.varint_field(_DTYPE, dtype))
    parts += [wire.varint_field(_STRIDES, stride) for stride in _row_major(shape)]
    if values.size and dtype == kInt:
        parts.append(wire.delimited_field(_INTS, wire.encode_varints(values)))
    elif values.size:
        parts.append(wire.delimited_field(_FLOATS, values.astype("<f4", copy=False).tobytes()))
    return b"".join(parts)


def decode(message: bytes) -> NDArray[Any] | None:
    """A float32, float16 or int32 array, or None for SINGA's empty tensor, which has no axes.

    Memory is taken in proportion to the message's length, never to a size that it declares.
    """
    contents = _contents(message)
    shape = tuple(wire.decode_varints(contents[_SHAPE]).tolist())
    if len(shape) > _MOST_AXES:
        raise DataError(f"it declares {len(shape)} axes")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 48:
        raise DataError(f"it declares the absurd shape {shape}")
    values = _values(contents)
    if not shape and values.size <= 1:
        return values if values.size else None
    if values.size != math.prod(shape):
        raise DataError(f"it declares shape {shape} but holds {values.size} values")
    return _arranged(values, shape, wire.decode_varints(contents[_STRIDES]).tolist())


def _contents(message: bytes) -> dict[int, bytearray]:
    """Each known field's elements end to end, which is the same whether or not they were packed."""
    contents = {number: bytearray() for number in _ELEMENT_KINDS}
    for number, kind, content in wire.fields(memoryview(message)):
        if number in contents:
            due = _ELEMENT_KINDS[number]
            if kind not in (due, wire.DELIMITED) or len(content) % wire.FIXED_BYTES.get(due, 1):
                raise DataError(f"field {number} is not of the type that a tensor's has")
            contents[number] += content
    if not any(contents.values()):
        raise DataError("its value has none of a tensor's fields")
    return contents


def _values(contents: dict[int, bytearray]) -> NDArray[Any]:
    declared = wire.decode_varints(contents[_DTYPE])
    dtype = int(declared[-1]) if declared.size else kFloat32
    if dtype == kInt:
        numbers = wire.decode_varints(contents[_INTS])
        # Some writers extend a negative number's sign only to 32 bits.
        if numbers.min(initial=0) < -(2**31) or numbers.max(initial=0) >= 2**32:
            raise DataError("it holds a number that is not an int32")
        return numbers.astype(np.int32)
    if dtype not in (kFloat32, kFloat16, kDouble):
        raise DataError(f"its data type {dtype} is not float32, float16, int32 or float64")
    field, stored = (_DOUBLES, "<f8") if dtype == kDouble else (_FLOATS, "<f4")
    wanted = np.float16 if dtype == kFloat16 else np.float32
    try:
        with np.errstate(all="ignore", over="raise"):
            return np.frombuffer(contents[field], stored).astype(wanted, copy=False)
    except FloatingPointError:
        raise DataError(f"it holds a number too large for {np.dtype(wanted)}") from None


def _arranged(values: NDArray[Any], shape: tuple[int, ...], strides: list[int]) -> NDArray[Any]:
    """The values are in storage order. Where SINGA 1.x wrote them, the strides are one zero."""
    if strides in ([], [0]) or not values.size:
        return values.reshape(shape)
    if len(strides) == len(shape):
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        stored = tuple(shape[axis] for axis in order)
        dense = zip(order, _row_major(stored), strict=True)
        if all(shape[axis] == 1 or strides[axis] == stride for axis, stride in dense):
            return values.reshape(stored).transpose(np.argsort(order).tolist())
    raise DataError(f"strides {tuple(strides[:_MOST_AXES])} do not fit its shape {shape}")


def _row_major(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
