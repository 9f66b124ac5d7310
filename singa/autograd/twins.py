"""Tensor's own operations in terms of the operators, for `record()`.

Each twin has the name and arguments of a primitive in `singa.tensor`, and gives its bits.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, repeated_positions
from singa.autograd import activation, arithmetic, logic, pointwise, shaping
from singa.autograd.conversion import cast, identity
from singa.autograd.linalg import Einsum, Product
from singa.autograd.reduction import Norm, reduce_mean, reduce_sum
from singa.autograd.selection import gather
from singa.autograd.slicing import Slice, cat
from singa.backend.base import result_type
from singa.backend.settings import Shape
from singa.ops import checks, indexing, linalg
from singa.tensor import Tensor, float32, from_raw_tensor, history, unwrap

_Twin = TypeVar("_Twin", bound=Callable[..., Tensor])

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": arithmetic.add,
    "subtract": arithmetic.sub,
    "multiply": arithmetic.mul,
    "divide": arithmetic.div,
    "power": arithmetic.pow,
    "less": logic.less,
    "greater": logic.greater,
    "equal": logic.equal,
    "less_equal": lambda a, b: logic._or(logic.less(a, b), logic.equal(a, b)),
    "greater_equal": lambda a, b: logic._or(logic.greater(a, b), logic.equal(a, b)),
}
_UNARY = {
    each.what: each
    for each in (
        pointwise.Abs, pointwise.Ceil, pointwise.Exp, pointwise.Log, pointwise.Negative,
        pointwise.Sign, pointwise.Sqrt, pointwise.Square, pointwise.Tanh, activation.Sigmoid,
    )
}  # fmt: skip

history.twins |= {"_aliased": identity, "_converted": cast, "_transposed": shaping.transpose}


def _twin(function: _Twin) -> _Twin:
    history.twins[function.__name__] = function
    return function


def _as(dtype: int, x: Tensor) -> Tensor:
    if x.dtype == dtype:
        return x
    with np.errstate(over="ignore"):  # Arithmetic overflows to infinity, quietly.
        return cast(x, dtype)


def _constant(what: str, number: Any, beside: Tensor) -> Tensor:
    if not isinstance(number, int | float | np.integer | np.floating):
        raise TypeError(f"{what}: expected a tensor or a number, not {type(number).__name__}")
    raw = empty(beside.data.backend, (1,), float32)
    raw.SetFloatValue(float(np.float32(number)))
    return from_raw_tensor(raw)


@_twin
def _combined(ufunc: str, left: Any, right: Any) -> Tensor:
    if ufunc == "//":
        return pointwise.floor(_combined("divide", left, right))
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        checks.tensors(ufunc, left.data, right.data)
        return _BINARY[ufunc](left, right)
    if ufunc in ("add", "multiply") and not isinstance(left, Tensor):
        left, right = right, left  # The result takes the first one's layout.
    if isinstance(left, Tensor):
        return _as(left.dtype, _BINARY[ufunc](left, _constant(ufunc, right, left)))
    return _as(right.dtype, _BINARY[ufunc](_constant(ufunc, left, right), right))


@_twin
def _applied(name: str, x: Tensor) -> Tensor:
    return _UNARY[name]()(x)[0]


@_twin
def _reshaped(x: Tensor, dims: Shape) -> Tensor:
    if 0 in dims or not dims:  # Those mean something else to the operator.
        x.data.reshaped(dims)
    return shaping.reshape(x, dims)


@_twin
def _sliced(x: Tensor, region: indexing.Region) -> Tensor:
    # Going backwards, no number but one beyond the front means "to the front".
    ends = [-x.size() - 1 if each.stop is None else each.stop for each in region]
    starts, steps = [each.start for each in region], [each.step for each in region]
    return Slice(starts, ends, None, steps)(x)[0]


@_twin
def _repeated(x: Tensor, repeats: int | Sequence[int], axis: int) -> Tensor:
    return gather(x, axis, repeated_positions(x.shape[axis], repeats))


@_twin
def _joined(axis: int, *parts: Tensor) -> Tensor:
    checks.tensors("concatenate", *map(unwrap, parts))
    return cat(parts, axis)


@_twin
def _summed(x: Tensor, axes: Shape) -> Tensor:
    return reduce_sum(x, axes, 0) if axes else x.clone()


@_twin
def _averaged(x: Tensor, axes: Shape) -> Tensor:
    return reduce_mean(x, axes, 0)


@_twin
def _norm(x: Tensor, order: int) -> Tensor:
    return Norm(order)(_as(float32, x))[0]


@_twin
def _softmax(x: Tensor) -> Tensor:
    return activation.softmax(x, -1)


@_twin
def _product(what: str, a: Tensor, b: Tensor) -> Tensor:
    factors: tuple[Raw, Raw] = a.data, unwrap(b)
    linalg.check_product(what, *factors)
    dtype, rows, columns = result_type(*factors), a.shape[-2:-1], b.shape[1:][-1:]
    if a.dtype != b.dtype:
        a, b = _as(float32, a), _as(float32, b)
    a, b = a if rows else a.reshape((1, a.size())), b if columns else b.reshape((b.size(), 1))
    y = Product()(a, b)[0]
    if not (rows and columns):  # A vector's axis is dropped.
        y = history.reshape_result(y, y.shape[:-2] + rows + columns or (1,))
    return _as(dtype, y)


@_twin
def _einsum(subscripts: str, *operands: Tensor) -> Tensor:
    return Einsum(subscripts)(*operands)[0]
