"""The Tensor class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from singa._core import lineage, mode
from singa._core import tensor as _raw
from singa._core.tensor import Tensor as CTensor
from singa._runtime import serials
from singa.backend.settings import Shape
from singa.device import Device, get_default_device
from singa.errors import ArgumentError
from singa.ops import checks, elementwise, indexing, linalg, sampling
from singa.tensor import history
from singa.tensor.history import differentiable
from singa.tensor.lending import Lender

__all__ = ["Tensor", "float16", "float32", "from_raw_tensor", "int32", "unwrap"]

float32, float16, int32 = _raw.kFloat32, _raw.kFloat16, _raw.kInt


def _operator(ufunc: str, reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        return _combined(ufunc, other, self) if reflected else _combined(ufunc, self, other)

    return apply


def _comparison(ufunc: str) -> Callable[[Tensor, Tensor | float], Tensor]:
    return lambda self, other: compared(ufunc, self, other)


def compared(ufunc: str, left: Any, right: Any) -> Tensor:
    result = _combined(ufunc, left, right)
    result._is_comparison = True
    return result


def _in_place(ufunc: str) -> Callable[[Tensor, Tensor | float], Tensor]:
    def apply(self: Tensor, other: Tensor | float) -> Tensor:
        history.write(
            self,
            lambda: _raw.combine(ufunc, self.data, unwrap(other), self.data),
            lambda old: _combined(ufunc, old, old if other is self else other),
            self,
            other,
            shifts=ufunc in ("add", "subtract"),
        )
        return self

    return apply


def _by_line(what: str, ufunc: str, lines: int) -> Callable[[Tensor, Tensor], None]:
    def apply(self: Tensor, v: Tensor) -> None:
        history.write(
            self,
            lambda: linalg.update_lines(what, ufunc, unwrap(v), self.data, lines),
            lambda old: _combined(ufunc, old, as_line(what, v, old, lines)),
            self,
            v,
            shifts=ufunc == "add",
        )

    return apply


class Tensor(Lender):
    """An array on a device, over the raw tensor `data`.

    It starts as zeros of `shape`, as a copy of the array `data`, or sharing the raw tensor `data`.
    `autograd.backward` yields a gradient for each tensor that has `stores_grad`.
    """

    dtype_name: ClassVar = {float16: "float16", float32: "float32", int32: "int32"}
    tensor_count: ClassVar = 0  # How many default names have been given out.
    __array_priority__ = 100  # So that a NumPy scalar on the left defers to our operators.

    requires_grad: bool = True
    serial: tuple[int, str] | None = None
    """Of a parameter: its number or its layer's, in the order of creation, and its role there."""

    # singa.autograd sets these two: what computed this tensor, and how a leaf gets its creator.
    origin: Any = None
    leaf_creator: ClassVar[Callable[[Tensor], Any]]

    _stores_grad = False
    _is_state = False  # A parameter, frozen or not, or a statistic: a write to it is an update.
    _is_comparison = False
    _lineage: lineage.Lineage | None = None
    _cut: history.Cut | None = None
    _own_write = 0  # The stamp of the last write that its history knows of.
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
            lineage.derive(self, (data,))
        elif device is None or device is data.device():
            self.data = data
        else:
            raise ArgumentError(f"Tensor: the data is on {data.device()}, not on {device}")
        self.requires_grad = requires_grad
        self.stores_grad = stores_grad
        self._creator = creator
        self._name = name

    def __repr__(self) -> str:
        return f"{np.array2string(self.data.to_array())}, {self.dtype_name[self.dtype]}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or copied tensor is a leaf."""
        dropped = "origin", "_cut", "_lineage", "_creator", "serial", "_lent"
        return vars(self) | dict.fromkeys(dropped)

    def __copy__(self) -> Tensor:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        history.cut_between(self, twin)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.stores_grad = self._stores_grad

    @property
    def stores_grad(self) -> bool:
        return self._stores_grad

    @stores_grad.setter
    def stores_grad(self, stores_grad: bool) -> None:
        self._stores_grad = stores_grad
        if stores_grad:
            self._is_state = True
        if stores_grad and self.serial is None:
            self.serial = serials.take_number(), ""

    def __float__(self) -> float:
        return checks.number("float", "tensor", self.data)

    def item(self) -> float:
        """Its one element, as a Python number."""
        value = checks.number("item", "tensor", self.data)
        return int(value) if self.dtype == int32 else value

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __bool__(self) -> bool:
        """Programs write `if b:` for `if b is not None:`, but also `if loss < best:`."""
        return bool(self.item()) if self._is_comparison and self.size() == 1 else True

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __getitem__(self, keys: Any) -> Tensor:
        """A copy. An integer keeps its axis, and going forwards a stop of 0 is the end."""
        region, dims = indexing.subscript(self.shape, keys)
        part = _sliced(self, region)
        return part if part.shape == dims else history.reshape_result(part, dims)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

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
                self._name = f"Dummy#{Tensor.tensor_count}"
                Tensor.tensor_count += 1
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

    def l1(self) -> Any:
        """The sum of the magnitudes, divided by the size."""
        return history.twins["_norm"](self, 1) if self._may_be_penalty() else self.data.L1()

    def l2(self) -> Any:
        """The Euclidean norm, divided by the size."""
        return history.twins["_norm"](self, 2) if self._may_be_penalty() else self.data.L2()

    def _may_be_penalty(self) -> bool:
        """Then its norm is a tensor, not a float. `loss.l1()` is how SINGA reads a loss."""
        is_loss = self.size() == 1 and not self._stores_grad
        return mode.records() and not is_loss and history.has_history(self)

    # New tensors.

    def detach(self) -> Tensor:
        """Another tensor on the same storage, through which no gradient flows back."""
        result = from_raw_tensor(CTensor(self.data))
        result._cut = history.Cut.here(is_meant=True)
        lineage.derive(result, (self,))
        return result

    def copy(self) -> Tensor:
        """Another tensor on the same storage; `clone` copies the values."""
        return _aliased(self)

    def clone(self) -> Tensor:
        return _converted(self, self.dtype)

    deepcopy = clone

    def reshape(self, shape: Iterable[int]) -> Tensor:
        return _reshaped(self, _raw.checked_shape(shape))

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        order = None if axes is None else checks.integers("transpose", "axes", axes)
        return _transposed(self, order)

    def T(self) -> Tensor:
        return self.transpose()

    def contiguous(self) -> Tensor:
        return self.reshape(self.shape)

    def as_type(self, dtype: int | str) -> Tensor:
        return _converted(self, _dtype_code(dtype))

    def repeat(self, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
        if axis is None and np.ndim(repeats):
            raise ArgumentError(f"repeat: the counts {repeats} need an axis")
        if axis is None:
            return _repeated(self.reshape((self.size(),)), repeats, 0)
        return _repeated(self, repeats, checks.axis_of("repeat", axis, self.data))

    # In place.

    def to_type(self, dtype: int | str) -> Tensor:
        self.data.ToType(_dtype_code(dtype))
        return self

    def to_device(self, device: Device) -> None:
        self.data.ToDevice(device)

    def to_host(self) -> None:
        self.data.ToHost()

    def reset_like(self, t: Tensor) -> None:
        self.data.ResetLike(raw_of("reset_like", t))
        history.forget(self)

    def copy_from_numpy(self, np_array: ArrayLike, offset: int = 0) -> None:
        """Convert by value and copy in row-major order. Only the sizes must agree."""
        self.data.copy_from_array(np_array)
        history.forget(self)

    def copy_data(self, t: Tensor) -> None:
        source = raw_of("copy_data", t)
        history.write(self, lambda: self.data.CopyData(source), lambda _: t.clone(), t)

    def copy_from(self, t: Tensor | NDArray[Any], offset: int = 0) -> None:
        if isinstance(t, np.ndarray):
            self.copy_from_numpy(t)
        else:
            self.copy_data(t)

    def set_value(self, x: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        self.data.SetFloatValue(checks.number("set_value", "value", x))
        history.forget(self)
        if isinstance(x, Tensor):
            history.cut_between(x, self)
        return self

    def gaussian(self, mean: float, std: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        sampling.gaussian(mean, std, self.data, is_parameter=self._stores_grad)
        history.forget(self)
        return self

    def uniform(self, low: float, high: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        sampling.uniform(low, high, self.data, is_parameter=self._stores_grad)
        history.forget(self)
        return self

    def bernoulli(self, p: float, inplace: bool = True) -> Tensor:
        _only_in_place(inplace)
        sampling.bernoulli(p, self.data, is_parameter=self._stores_grad)
        history.forget(self)
        return self

    add_row = _by_line("add_row", "add", linalg.ROWS)
    mult_row = _by_line("mult_row", "multiply", linalg.ROWS)
    div_row = _by_line("div_row", "divide", linalg.ROWS)
    add_column = _by_line("add_column", "add", linalg.COLUMNS)
    mult_column = _by_line("mult_column", "multiply", linalg.COLUMNS)
    div_column = _by_line("div_column", "divide", linalg.COLUMNS)

    # Arithmetic broadcasts as in NumPy. Comparisons give 1 or 0.

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __div__, __rdiv__ = __truediv__, __rtruediv__
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __hash__ = object.__hash__

    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)

    def __neg__(self) -> Tensor:
        return _applied("negative", self)

    def __abs__(self) -> Tensor:
        return _applied("abs", self)

    def __matmul__(self, rhs: Tensor) -> Tensor:
        return _product("matmul", self, rhs)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Tensor | int | float | np.number):
            return NotImplemented
        return compared("equal", self, other)

    def __ne__(self, other: object) -> Any:
        is_alike = isinstance(other, Tensor) and other is not self and other.shape == self.shape
        if self.shape and (is_alike or isinstance(other, int | float | np.number)):
            return compared("equal", self == other, 0)
        return self is not other  # Programs also tell one parameter from another in this way.


# The primitives of those methods. `singa.autograd.twins` has each once more, for `record()`.


@differentiable
def _combined(ufunc: str, left: Any, right: Any) -> Tensor:
    if ufunc == "//":
        return from_raw_tensor(elementwise.floor_divide(unwrap(left), unwrap(right)))
    return from_raw_tensor(_raw.combine(ufunc, unwrap(left), unwrap(right)))


@differentiable
def _applied(name: str, x: Tensor) -> Tensor:
    return from_raw_tensor(elementwise.apply(name, raw_of(name, x)))


@differentiable
def _product(what: str, a: Tensor, b: Tensor) -> Tensor:
    return from_raw_tensor(linalg.matmul(what, unwrap(a), unwrap(b)))


@differentiable
def _aliased(x: Tensor) -> Tensor:
    return from_raw_tensor(CTensor(x.data))


@differentiable
def _converted(x: Tensor, dtype: int) -> Tensor:
    return from_raw_tensor(x.data.AsType(dtype))


@differentiable
def _reshaped(x: Tensor, dims: Shape) -> Tensor:
    return from_raw_tensor(x.data.reshaped(dims))


@differentiable
def _transposed(x: Tensor, order: Shape | None) -> Tensor:
    return from_raw_tensor(x.data.permuted(order))


@differentiable
def _sliced(x: Tensor, region: indexing.Region) -> Tensor:
    return from_raw_tensor(x.data.backend.cut(x.data, region))


@differentiable
def _repeated(x: Tensor, repeats: int | Sequence[int], axis: int) -> Tensor:
    return from_raw_tensor(x.data.Repeat(repeats, axis))


def as_line(what: str, vector: Tensor, matrix: Tensor, lines: int) -> Tensor:
    return vector.reshape(linalg.as_line(what, unwrap(vector), matrix.data, lines).dims)


def dtype_for(dtype: np.dtype[Any]) -> int:
    return int32 if dtype.kind in "iu" else float16 if dtype == np.float16 else float32


def _dtype_code(dtype: int | str) -> int:
    named: dict[Any, int] = {"int": int32, "float": float32}
    return _raw.checked_dtype(named.get(dtype, dtype))  # type: ignore[arg-type]


def _only_in_place(inplace: bool) -> None:
    if not inplace:
        raise NotImplementedError("inplace=False is not supported; fill a clone() instead")


def unwrap(value: Any) -> Any:
    """A Tensor's raw tensor; anything else as it is."""
    return value.data if isinstance(value, Tensor) else value


def raw_of(what: str, t: Tensor) -> CTensor:
    if not isinstance(t, Tensor):
        raise ArgumentError(f"{what}: expected a Tensor, not {type(t).__name__}")
    return t.data


def checked(what: str, t: Tensor) -> Tensor:
    raw_of(what, t)
    return t


def from_raw_tensor(t: CTensor) -> Tensor:
    if not isinstance(t, CTensor):
        checks.tensors("from_raw_tensor", t)
    result = Tensor.__new__(Tensor)
    result.data = t
    return result


def follow_first(tensors: Sequence[Tensor]) -> None:
    """Move the others, in place, to the first one's device."""
    for other in tensors[1:]:
        other.to_device(tensors[0].device)
