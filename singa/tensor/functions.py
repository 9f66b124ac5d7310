"""Functions of tensors. Given `out` or `ret`, one writes its result there and returns that."""

from collections.abc import Iterable, Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.errors import ArgumentError
from singa.ops import checks, elementwise, indexing, linalg, reduction
from singa.tensor.base import Tensor, float32, from_raw_tensor, raw_of, unwrap

Operand = Tensor | float


def _checked(what: str, t: Tensor) -> Tensor:
    raw_of(what, t)
    return t


def _deliver(what: str, result: Raw, out: Tensor | None) -> Tensor:
    if out is None:
        return from_raw_tensor(result)
    elementwise.store(what, result, raw_of(what, out))
    return out


def _apply(name: str, t: Tensor) -> Tensor:
    return from_raw_tensor(elementwise.apply(name, raw_of(name, t)))


def _combine(ufunc: str, left: Operand, right: Operand, out: Tensor | None = None) -> Tensor:
    result = combine(
        ufunc, unwrap(left), unwrap(right), None if out is None else raw_of(ufunc, out)
    )
    return out or from_raw_tensor(result)


# Shapes.


def reshape(tensor: Tensor, shape: Iterable[int]) -> Tensor:
    return _checked("reshape", tensor).reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return _checked("transpose", t).transpose(axes)


def contiguous(tensor: Tensor) -> Tensor:
    return _checked("contiguous", tensor).contiguous()


def repeat(t: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    return _checked("repeat", t).repeat(repeats, axis)


def concatenate(tensors: Iterable[Tensor], axis: int) -> Tensor:
    parts = [raw_of("concatenate", each) for each in tensors]
    return from_raw_tensor(indexing.concatenate("concatenate", parts, axis))


# Element by element.


def abs(t: Tensor) -> Tensor:
    return _apply("abs", t)


def ceil(t: Tensor) -> Tensor:
    return _apply("ceil", t)


def exp(t: Tensor) -> Tensor:
    return _apply("exp", t)


def log(t: Tensor) -> Tensor:
    return _apply("log", t)


def sigmoid(t: Tensor) -> Tensor:
    return _apply("sigmoid", t)


def sign(t: Tensor) -> Tensor:
    return _apply("sign", t)


def sqrt(t: Tensor) -> Tensor:
    return _apply("sqrt", t)


def square(t: Tensor) -> Tensor:
    return _apply("square", t)


def tanh(t: Tensor) -> Tensor:
    return _apply("tanh", t)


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
    return _combine("less", t, x)


def le(t: Tensor, x: Operand) -> Tensor:
    return _combine("less_equal", t, x)


def gt(t: Tensor, x: Operand) -> Tensor:
    return _combine("greater", t, x)


def ge(t: Tensor, x: Operand) -> Tensor:
    return _combine("greater_equal", t, x)


def eq(t: Tensor, x: Operand) -> Tensor:
    return _combine("equal", t, x)


def axpy(alpha: Operand, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    elementwise.axpy("axpy", unwrap(alpha), raw_of("axpy", x), raw_of("axpy", y))
    return y


# Reductions.


def sum(t: Tensor, axis: int | Sequence[int] | None = None, out: Tensor | None = None) -> Tensor:
    """The axes are dropped. If none is left the shape is (1, 1)."""
    x = raw_of("sum", t)
    axes = reduction.all_axes(x) if axis is None else checks.axes_of("sum", axis, x)
    result = reduction.total(x, axes)
    return _deliver("sum", result if len(axes) < len(x.dims) else result.reshaped((1, 1)), out)


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    """A float for a vector. Any other tensor needs an axis, which is dropped."""
    x = raw_of("average", t)
    checks.rank("average", "input", x)
    if axis is None and len(x.dims) > 1:
        raise ArgumentError(f"average: shape {x.dims} needs an axis")
    axes = (checks.axis_of("average", axis or 0, x),)
    if len(x.dims) == 1:
        return float(reduction.mean(x.AsType(float32), axes).to_array()[0])
    return from_raw_tensor(reduction.mean(x, axes))


def sum_rows(M: Tensor) -> Tensor:
    """The sum of the rows, as a row."""
    checks.rank("sum_rows", "matrix", raw_of("sum_rows", M), 2)
    return sum(M, 0).reshape((1, M.shape[1]))


def sum_columns(M: Tensor) -> Tensor:
    """The sum of the columns, as a column."""
    checks.rank("sum_columns", "matrix", raw_of("sum_columns", M), 2)
    return sum(M, 1).reshape((M.shape[0], 1))


def softmax(t: Tensor, out: Tensor | None = None) -> Tensor:
    """Along the last axis."""
    return _deliver("softmax", reduction.softmax(raw_of("softmax", t)), out)


# Matrices.


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """A @ B; or, only if C is given, C = alpha * A @ B + beta * C."""
    result = linalg.matmul("mult", raw_of("mult", A), raw_of("mult", B))
    if C is None:
        return from_raw_tensor(result)
    linalg.accumulate("mult", alpha, result, beta, raw_of("mult", C))
    return C


def einsum(ops: str, *args: Tensor) -> Tensor:
    """NumPy's, for two tensors and subscripts with `->`."""
    return from_raw_tensor(linalg.einsum(ops, *(raw_of("einsum", each) for each in args)))


def tensordot(A: Tensor, B: Tensor, axes: Any = 2) -> Tensor:
    """NumPy's. If no axis is left the shape is (1, 1)."""
    return from_raw_tensor(linalg.tensordot(raw_of("tensordot", A), raw_of("tensordot", B), axes))


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each row becomes alpha * v + beta * itself."""
    what = "add_row"
    linalg.blend_lines(what, alpha, raw_of(what, v), beta, raw_of(what, M), linalg.ROWS)
    return M


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each column becomes alpha * v + beta * itself."""
    what = "add_column"
    linalg.blend_lines(what, alpha, raw_of(what, v), beta, raw_of(what, M), linalg.COLUMNS)
    return M
