"""ONNX's values on our tensors, which have three types and no rank 0."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from singa import autograd
from singa._core.tensor import NUMPY_TYPES
from singa.backend.settings import Shape
from singa.device import Device
from singa.errors import ArgumentError, DataError
from singa.sonnx.errors import UnsupportedError
from singa.tensor import Tensor, float32, int32, to_numpy

Array = NDArray[Any]
DType = np.dtype[Any]

OPSET = 11
"""The opset of exports, and of a node that comes without a model."""

_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)

NP_TYPE_TO_SINGA_SUPPORT_TYPE: dict[DType, DType] = {
    **dict.fromkeys(map(np.dtype, ("float32", "float16", "float64", "bool")), np.dtype("float32")),
    **dict.fromkeys(_INTEGERS, np.dtype("int32")),
}
NUMPY_TYPE_OF: dict[int, DType] = {
    helper.np_dtype_to_tensor_dtype(each): each for each in NP_TYPE_TO_SINGA_SUPPORT_TYPE
}

_ENDLESS = 2**62  # Exporters write the ends of int64's range for "to the end of the axis".


def type_name(onnx_type: int) -> str:
    known = onnx_type in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(onnx_type) if known else onnx_type)


def numpy_type(onnx_type: int) -> DType:
    if onnx_type not in NUMPY_TYPE_OF:
        raise UnsupportedError(f"the type {type_name(onnx_type)}")
    return NUMPY_TYPE_OF[onnx_type]


def storage_type(dtype: DType) -> int:
    return int32 if dtype.kind in "iu" else float32


def onnx_type_to_singa_type(onnx_type: int) -> int:
    """`tensor.int32` for integers, and `tensor.float32` for floats and truth values."""
    return storage_type(numpy_type(onnx_type))


def array_of(stored: TensorProto) -> Array:
    numpy_type(stored.data_type)
    if external_data_helper.uses_external_data(stored):
        raise DataError(
            f"the data of {stored.name!r} is in another file, which has not been read;"
            " give sonnx.load the model's path"
        )
    try:
        if min(stored.dims, default=0) < 0:
            raise ValueError("a length is negative")
        return numpy_helper.to_array(stored)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"the data of {stored.name!r} does not fill its shape {tuple(stored.dims)} ({error})"
        ) from None


def constant_tensor(array: ArrayLike, device: Device, dtype: int) -> Tensor:
    return Tensor(device=device, dtype=dtype, data=array, requires_grad=False)


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """To exactly these lengths, a 0 included. No lengths give one element."""
    dims = tuple(shape) or (1,)
    if x.shape == dims:
        return x
    if math.prod(dims) != x.size() or min(dims) < 0:
        raise ArgumentError(f"{x.shape} cannot become {tuple(shape)}")
    return autograd.reshape(x, dims) if x.size() else Tensor(dims, x.device, x.dtype)


class Value(NamedTuple):
    """A tensor, with what ONNX knows of it besides."""

    tensor: Tensor
    dtype: DType
    is_scalar: bool = False
    array: Array | None = None
    """Its elements, if it is a constant."""

    @classmethod
    def of(cls, tensor: Tensor, dtype: DType, is_scalar: bool = False) -> "Value":
        """Converts the tensor, unless it is of the type that stores `dtype`."""
        due = storage_type(dtype)
        return cls(tensor if tensor.dtype == due else autograd.cast(tensor, due), dtype, is_scalar)

    @property
    def shape(self) -> Shape:
        return () if self.is_scalar else self.tensor.shape

    def with_tensor(self, tensor: Tensor) -> "Value":
        """Another value of this type, which is a scalar if this is."""
        return Value.of(tensor, self.dtype, self.is_scalar)

    def shaped(self, shape: Sequence[int], tensor: Tensor | None = None) -> "Value":
        """A value of this type and that shape, from this one's elements or the tensor's."""
        return Value.of(reshaped(tensor or self.tensor, shape), self.dtype, not shape)

    def on(self, device: Device) -> "Value":
        return self

    def to_array(self) -> Array:
        with np.errstate(over="ignore"):
            return to_numpy(self.tensor).astype(self.dtype, copy=False).reshape(self.shape)


class HostValue:
    """An array, which stays exact and on the host until an operator needs it as a tensor.

    It is a constant if it follows from the model and the inputs' shapes alone.
    """

    def __init__(self, array: Array, is_constant: bool = True) -> None:
        self.array = np.asarray(array)
        self.is_constant = is_constant
        self._uploads: dict[Device, Value] = {}

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def on(self, device: Device) -> Value:
        if device not in self._uploads:
            array = stored = self.array
            if self.is_constant and array.dtype == INT64:
                limits = np.iinfo(np.int32)
                endless = (array >= _ENDLESS) | (array <= -_ENDLESS)
                stored = np.where(endless, array.clip(limits.min, limits.max), array)
            tensor = constant_tensor(stored, device, storage_type(array.dtype))
            known = array if self.is_constant else None
            self._uploads[device] = Value(tensor, array.dtype, not array.ndim, known)
        return self._uploads[device]

    def to_array(self) -> Array:
        return self.array


AnyValue = Value | HostValue


def value_of(tensor: Tensor) -> Value:
    """For a tensor whose type no model declares."""
    return Value.of(tensor, NUMPY_TYPES[tensor.dtype])
