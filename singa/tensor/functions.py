"""Functions of tensors. Given `out` or `ret`, one writes its result there and returns that."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from singa._core import mode
from singa._core.tensor import combine
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks, elementwise, indexing, linalg, reduction
from singa.tensor import history
from singa.tensor.base import (
    Tensor,
    _applied,
    _combined,
    _product,
    as_line,
    checked,
    compared,
    float32,
    from_raw_tensor,
    raw_of,
    unwrap,
)
from singa.tensor.creation import zeros_like
from singa.tensor.history import differentiable, reshape_result

__all__ = [
    "abs", "add", "add_column", "add_row", "average", "axpy", "ceil", "concatenate", "contiguous",
    "div", "einsum", "eltwise_mult", "eq", "exp", "ge", "gt", "le", "log", "lt", "mult", "pow",
    "repeat", "reshape", "sigmoid", "sign", "softmax", "sqrt", "square", "sub", "sum",
    "sum_columns", "sum_rows", "tanh", "tensordot", "transpose",
]  # fmt: skip

Operand = Tensor | float


def _deliver(what: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    target = raw_of(what, out)
    history.write(
        out, lambda: elementwise.store(what, result.data, target), lambda _: result, result
    )
    return out


def _combine(ufunc: str, left: Operand, right: Operand, out: Tensor | None = None) -> Tensor:
    if out is None:
        return _combined(ufunc, left, right)
    target = raw_of(ufunc, out)

    def value(old: Tensor) -> Tensor:
        result = _combined(ufunc, old if left is out else left, old if right is out else right)
        return result if result.shape == old.shape else result + zeros_like(old)

    history.write(
        out, lambda: combine(ufunc, unwrap(left), unwrap(right), target), value, left, right
    )
    return out


# More primitives, each of which `singa.autograd.twins` has too.


@differentiable
def _joined(axis: int, *parts: Tensor) -> Tensor:
    return from_raw_tensor(indexing.concatenate("concatenate", [x.data for x in parts], axis))


@differentiable
def _summed(x: Tensor, axes: Shape) -> Tensor:
    return from_raw_tensor(reduction.total(x.data, axes))


@differentiable
def _averaged(x: Tensor, axes: Shape) -> Tensor:
    return from_raw_tensor(reduction.mean(x.data, axes))


@differentiable
def _softmax(x: Tensor) -> Tensor:
    return from_raw_tensor(reduction.softmax(x.data))


@differentiable
def _einsum(subscripts: str, *operands: Tensor) -> Tensor:
    return from_raw_tensor(linalg.einsum(subscripts, *(x.data for x in operands)))


# Shapes.


def reshape(tensor: Tensor, shape: Iterable[int]) -> Tensor:
    return checked("reshape", tensor).reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return checked("transpose", t).transpose(axes)


def contiguous(tensor: Tensor) -> Tensor:
    return checked("contiguous", tensor).contiguous()


def repeat(t: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    return checked("repeat", t).repeat(repeats, axis)


def concatenate(tensors: Iterable[Tensor], axis: int) -> Tensor:
    return _joined(axis, *(checked("concatenate", each) for each in tensors))


# Element by element.


def abs(t: Tensor) -> Tensor:
    return _applied("abs", t)


def ceil(t: Tensor) -> Tensor:
    return _applied("ceil", t)


def exp(t: Tensor) -> Tensor:
    return _applied("exp", t)


def log(t: Tensor) -> Tensor:
    return _applied("log", t)


def sigmoid(t: Tensor) -> Tensor:
    return _applied("sigmoid", t)


def sign(t: Tensor) -> Tensor:
    return _applied("sign", t)


def sqrt(t: Tensor) -> Tensor:
    return _applied("sqrt", t)


def square(t: Tensor) -> Tensor:
    return _applied("square", t)


def tanh(t: Tensor) -> Tensor:
    return _applied("tanh", t)


def add(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
    return _combine("add", lhs, rhs, ret)


def sub(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
    return _combine("subtract", lhs, rhs, ret)


def eltwise_mult(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
    return _combine("multiply", lhs, rhs, ret)


def div(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
    return _combine("divide", lhs, rhs, ret)


def pow(t: Tensor, x: Operand, out: Tensor | None = None) -> Tensor:
    return _combine("power", t, x, out)


def lt(t: Tensor, x: Operand) -> Tensor:
    return compared("less", t, x)


def le(t: Tensor, x: Operand) -> Tensor:
    return compared("less_equal", t, x)


def gt(t: Tensor, x: Operand) -> Tensor:
    return compared("greater", t, x)


def ge(t: Tensor, x: Operand) -> Tensor:
    return compared("greater_equal", t, x)


def eq(t: Tensor, x: Operand) -> Tensor:
    return compared("equal", t, x)


def axpy(alpha: Operand, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    addend, target = raw_of("axpy", x), raw_of("axpy", y)

    def value(old: Tensor) -> Tensor:
        factor = alpha.reshape((1,)) if isinstance(alpha, Tensor) else float(alpha)
        return old + (old if x is y else x) * factor

    history.write(
        y, lambda: elementwise.axpy("axpy", unwrap(alpha), addend, target), value, y, x, alpha,
        shifts=True,
    )  # fmt: skip
    return y


# Reductions.


def sum(t: Tensor, axis: int | Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
    """The axes are dropped. If none is left the shape is (1, 1)."""
    x = raw_of("sum", t)
    axes = reduction.all_axes(x) if axis is None else checks.axes_of("sum", axis, x)
    result = _summed(t, axes)
    if len(axes) == len(x.dims):
        result = reshape_result(result, (1, 1))
    return _deliver("sum", result, out)


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    """A float for a vector, unless it is to be differentiated. Other tensors need an axis."""
    x = raw_of("average", t)
    checks.rank("average", "input", x)
    if axis is None and len(x.dims) > 1:
        raise ArgumentError(f"average: shape {x.dims} needs an axis")
    axes = (checks.axis_of("average", axis or 0, x),)
    if len(x.dims) == 1 and not (mode.records() and history.has_history(t)):
        return float(reduction.mean(x.AsType(float32), axes).to_array()[0])
    return _averaged(t.as_type(float32) if len(x.dims) == 1 else t, axes)


def sum_rows(M: Tensor) -> Tensor:
    """The sum of the rows, as a row."""
    checks.rank("sum_rows", "matrix", raw_of("sum_rows", M), 2)
    return reshape_result(sum(M, 0), (1, M.shape[1]))


def sum_columns(M: Tensor) -> Tensor:
    """The sum of the columns, as a column."""
    checks.rank("sum_columns", "matrix", raw_of("sum_columns", M), 2)
    return reshape_result(sum(M, 1), (M.shape[0], 1))


def softmax(t: Tensor, out: Tensor | None = None) -> Tensor:
    """Along the last axis."""
    return _deliver("softmax", _softmax(checked("softmax", t)), out)


# Matrices.


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """A @ B; or, only if C is given, C = alpha * A @ B + beta * C."""
    result = _product("mult", checked("mult", A), checked("mult", B))
    if C is None:
        return result
    target = raw_of("mult", C)
    return _blend(
        lambda: linalg.accumulate("mult", alpha, result.data, beta, target),
        alpha, result, lambda: result.reshape(C.shape), beta, C,
    )  # fmt: skip


def einsum(ops: str, *args: Tensor) -> Tensor:
    """NumPy's, for two tensors and subscripts with `->`."""
    return _einsum(ops, *(checked("einsum", each) for each in args))


def tensordot(A: Tensor, B: Tensor, axes: Any = 2) -> Tensor:
    """NumPy's. If no axis is left the shape is (1, 1)."""
    of_a, of_b = linalg.contracted_axes(raw_of("tensordot", A), raw_of("tensordot", B), axes)
    a = A.transpose([*(axis for axis in range(A.ndim()) if axis not in of_a), *of_a])
    b = B.transpose([*of_b, *(axis for axis in range(B.ndim()) if axis not in of_b)])
    rows, columns = a.shape[: a.ndim() - len(of_a)], b.shape[len(of_b) :]
    inner = math.prod(b.shape[: len(of_b)])
    left, right = a.reshape((math.prod(rows), inner)), b.reshape((inner, math.prod(columns)))
    return reshape_result(_product("tensordot", left, right), rows + columns or (1, 1))


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each row becomes alpha * v + beta * itself."""
    return _blend_lines("add_row", alpha, v, beta, M, linalg.ROWS)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each column becomes alpha * v + beta * itself."""
    return _blend_lines("add_column", alpha, v, beta, M, linalg.COLUMNS)


def _blend_lines(what: str, alpha: float, v: Tensor, beta: float, M: Tensor, lines: int) -> Tensor:
    vector, matrix = raw_of(what, v), raw_of(what, M)
    return _blend(
        lambda: linalg.blend_lines(what, alpha, vector, beta, matrix, lines),
        alpha, v, lambda: as_line(what, v, M, lines), beta, M,
    )  # fmt: skip


def _blend(
    in_place: Callable[[], None], alpha: float, x: Tensor, shaped: Callable[[], Tensor],
    beta: float, y: Tensor,
) -> Tensor:  # fmt: skip
    """y = alpha * x + beta * y."""
    kept = y if beta else None
    history.write(
        y, in_place, lambda old: shaped() * alpha + (old * beta if kept else zeros_like(old)),
        x, kept, alpha, beta,
    )  # fmt: skip
    return y
