"""Tensors. Nothing in this module is recorded for differentiation; `singa.autograd` is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from singa._core import tensor as _raw
from singa._core.tensor import Tensor as CTensor
from singa.device import Device, create_cpu_device, get_default_device
from singa.errors import ArgumentError

float32, float16, int32 = _raw.kFloat32, _raw.kFloat16, _raw.kInt

_serial_numbers = itertools.count()


def _operator(ufunc: str, reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        left, right = (other, self) if reflected else (self, other)
        return from_raw_tensor(_raw.combine(ufunc, unwrap(left), unwrap(right)))

    return apply


def _in_place(ufunc: str) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        _raw.combine(ufunc, self.data, unwrap(other), self.data)
        return self

    return apply


class Tensor:
    """An array on a device, over the raw tensor `data`.

    It starts as zeros of `shape`, as a copy of the array `data`, or sharing the raw tensor `data`.
    `autograd.backward` yields a gradient for each tensor that has `stores_grad`.
    """

    dtype_name: ClassVar = {float16: "float16", float32: "float32", int32: "int32"}
    __array_priority__ = 100  # So that a NumPy scalar on the left defers to our operators.

    data: CTensor
    requires_grad: bool = True
    stores_grad: bool = False

    # singa.autograd sets these two: what computed this tensor, and how a leaf gets its creator.
    origin: Any = None
    leaf_creator: ClassVar[Callable[[Tensor], Any]]

    _creator: Any = None
    _name: str | None = None

    def __init__(
        self,
        shape: Iterable[int] = (),
        device: Device | None = None,
        dtype: int = float32,
        data: ArrayLike | CTensor | None = None,
        requires_grad: bool = True,
        stores_grad: bool = False,
        creator: Any = None,
        name: str | None = None,
    ) -> None:
        if device is not None and not isinstance(device, Device):
            raise ArgumentError(f"Tensor: {device!r} is not a device; get one from singa.device")
        if data is None:
            self.data = CTensor(shape, device, dtype)
        elif not isinstance(data, CTensor):
            self.data = _raw.from_array(data, device or get_default_device(), dtype)
        elif device is None or device is data.device():
            self.data = data
        else:
            raise ArgumentError(f"Tensor: the data is on {data.device()}, not on {device}")
        self.requires_grad = requires_grad
        self.stores_grad = stores_grad
        self._creator = creator
        self._name = name

    def __repr__(self) -> str:
        return f"{np.array2string(to_numpy(self))}, {self.dtype_name[self.dtype]}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or copied tensor is a leaf."""
        return vars(self) | {"origin": None, "_creator": None}

    # SINGA lets programs assign these attributes.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.dims

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        dims = _raw.checked_shape(shape)
        if not self.data.dims:
            self.data = CTensor(dims, self.device, self.dtype)
        elif dims != self.data.dims:
            self.data = self.data.reshaped(dims)

    @property
    def device(self) -> Device:
        return self.data.device()

    @device.setter
    def device(self, device: Device) -> None:
        self.to_device(device)

    @property
    def dtype(self) -> int:
        return self.data.dtype

    @dtype.setter
    def dtype(self, dtype: int) -> None:
        self.to_type(dtype)

    @property
    def name(self) -> str:
        if self._name is None:
            if self.origin is None:
                self._name = f"Dummy#{next(_serial_numbers)}"
            else:
                self._name = self.creator.output_name(self.origin.index)
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def creator(self) -> Any:
        if self.origin is not None:
            return self.origin.node.operator
        return self._creator or Tensor.leaf_creator(self)

    @creator.setter
    def creator(self, creator: Any) -> None:
        if creator is not self.creator:
            self.origin, self._creator = None, creator

    def is_dummy(self) -> bool:
        return self.name.startswith("Dummy#")

    def ndim(self) -> int:
        return len(self.data.dims)

    def size(self) -> int:
        return self.data.size

    def memsize(self) -> int:
        return self.data.MemSize()

    def is_empty(self) -> bool:
        return not self.data.dims

    def is_transpose(self) -> bool:
        return self.data.transpose()

    def l1(self) -> float:
        """The sum of the magnitudes, divided by the size."""
        return float(np.abs(to_numpy(self), dtype=np.float64).sum()) / max(self.size(), 1)

    def l2(self) -> float:
        """The Euclidean norm, divided by the size."""
        return math.sqrt(np.square(to_numpy(self), dtype=np.float64).sum()) / max(self.size(), 1)

    # New tensors.

    def copy(self) -> Tensor:
        """Another tensor on the same storage; `clone` copies the values."""
        return from_raw_tensor(CTensor(self.data))

    def clone(self) -> Tensor:
        return from_raw_tensor(self.data.Clone())

    deepcopy = clone

    def reshape(self, shape: Iterable[int]) -> Tensor:
        return from_raw_tensor(self.data.reshaped(_raw.checked_shape(shape)))

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        return from_raw_tensor(self.data.permuted(axes))

    def T(self) -> Tensor:
        return self.transpose()

    def contiguous(self) -> Tensor:
        return self.reshape(self.shape)

    def as_type(self, dtype: int | str) -> Tensor:
        return from_raw_tensor(self.data.AsType(_dtype_code(dtype)))

    # In place.

    def to_type(self, dtype: int | str) -> Tensor:
        self.data.ToType(_dtype_code(dtype))
        return self

    def to_device(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise ArgumentError(f"to_device: {device!r} is not a device; get one from singa.device")
        self.data.ToDevice(device)

    def to_host(self) -> None:
        self.data.ToHost()

    def reset_like(self, t: Tensor) -> None:
        self.data.ResetLike(t.data)

    def copy_from_numpy(self, np_array: ArrayLike, offset: int = 0) -> None:
        """Convert by value and copy in row-major order. Only the sizes must agree."""
        self.data.copy_from_array(np_array)

    def copy_data(self, t: Tensor) -> None:
        if not isinstance(t, Tensor):
            raise ArgumentError(f"copy_data: expected a Tensor, not {type(t).__name__}")
        self.data.CopyData(t.data)

    def copy_from(self, t: Tensor | NDArray[Any], offset: int = 0) -> None:
        if isinstance(t, np.ndarray):
            self.copy_from_numpy(t)
        else:
            self.copy_data(t)

    def set_value(self, x: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        self.data.SetFloatValue(x)
        return self

    def gaussian(self, mean: float, std: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        self.copy_from_numpy(self.device.random.standard_normal(self.size(), "f") * std + mean)
        return self

    def uniform(self, low: float, high: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        self.copy_from_numpy(self.device.random.random(self.size(), "f") * (high - low) + low)
        return self

    def bernoulli(self, p: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        self.copy_from_numpy(self.device.random.random(self.size(), "f") < p)
        return self

    # Arithmetic broadcasts as in NumPy. Comparisons give 1 or 0.

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Tensor | int | float | np.number):
            return NotImplemented
        return from_raw_tensor(_raw.combine("equal", self.data, unwrap(other)))

    def __ne__(self, other: object) -> bool:
        # Python would negate the truth of `==`, and a tensor is always true.
        return self is not other


PlaceHolder = Tensor


def _dtype_code(dtype: int | str) -> int:
    named: dict[Any, int] = {"int": int32, "float": float32}
    return _raw.checked_dtype(named.get(dtype, dtype))  # type: ignore[arg-type]


def _only_in_place(inplace: bool) -> None:
    if not inplace:
        raise NotImplementedError("inplace=False is not supported; fill a clone() instead")


def unwrap(value: Any) -> Any:
    """A Tensor's raw tensor; anything else as it is."""
    return value.data if isinstance(value, Tensor) else value


def from_raw_tensor(t: CTensor) -> Tensor:
    result = Tensor.__new__(Tensor)
    result.data = t
    return result


def from_raw_tensors(tt: Iterable[CTensor]) -> list[Tensor]:
    return [from_raw_tensor(t) for t in tt]


def from_numpy(np_array: NDArray[Any], dev: Device | None = None) -> Tensor:
    """A copy: int32 of integers, float16 of float16, float32 of anything else."""
    array = np.asarray(np_array)
    dtype = int32 if array.dtype.kind in "iu" else float16 if array.dtype == np.float16 else float32
    return Tensor(device=dev, dtype=dtype, data=array)


def to_numpy(t: Tensor) -> NDArray[Any]:
    if not isinstance(t, Tensor):
        raise ArgumentError(f"to_numpy: expected a Tensor, not {type(t).__name__}")
    return t.data.to_array()


def to_host(t: Tensor) -> Tensor:
    return from_numpy(to_numpy(t), create_cpu_device())


def copy_from_numpy(data: CTensor, np_array: ArrayLike) -> None:
    data.copy_from_array(np_array)


def zeros(shape: Iterable[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device)


def ones(shape: Iterable[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device).set_value(1)


def zeros_like(t: Tensor) -> Tensor:
    return Tensor(t.shape, t.device, t.dtype)


def ones_like(t: Tensor) -> Tensor:
    return zeros_like(t).set_value(1)


def reshape(tensor: Tensor, shape: Iterable[int]) -> Tensor:
    return tensor.reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return t.transpose(axes)


def product(shape: Iterable[int]) -> int:
    return math.prod(shape)


def sizeof(dtype: int) -> int:
    return _raw.NUMPY_TYPES[_raw.checked_dtype(dtype)].itemsize
