"""Products, sums and rearrangements of raw tensors."""

from collections.abc import Callable, Iterable, Sequence

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_shape, kFloat16, kFloat32
from singa.errors import ArgumentError
from singa.ops import checks, elementwise, indexing, linalg, reduction
from singa.ops.linalg import COLUMNS, ROWS

__all__ = [
    "AddColumn", "AddColumnWithScale", "AddRow", "AddRowWithScale", "Average", "ConcatOn",
    "Contiguous", "CopyDataToFrom", "DefaultTranspose", "DivColumn", "DivRow", "Mult", "MultColumn",
    "MultRow", "MultWithRet", "MultWithScale", "Reshape", "SliceOn", "SubColumn", "SubRow", "Sum",
    "SumAll", "SumAsFloat", "SumColumns", "SumRows", "Transpose", "VecTensor",
]  # fmt: skip


def Mult(A: Raw, B: Raw) -> Raw:
    return linalg.matmul("Mult", A, B)


def MultWithRet(A: Raw, B: Raw, C: Raw) -> None:
    elementwise.store("MultWithRet", linalg.matmul("MultWithRet", A, B), C)


def MultWithScale(alpha: float, A: Raw, B: Raw, beta: float, C: Raw) -> None:
    """C = alpha * A @ B + beta * C."""
    linalg.accumulate("MultWithScale", alpha, linalg.matmul("MultWithScale", A, B), beta, C)


# A vector applied, in place, to each row or column of a matrix.


def _by_line(what: str, ufunc: str, lines: int) -> Callable[[Raw, Raw], None]:
    return lambda v, M: linalg.update_lines(what, ufunc, v, M, lines)


AddRow = _by_line("AddRow", "add", ROWS)
SubRow = _by_line("SubRow", "subtract", ROWS)
MultRow = _by_line("MultRow", "multiply", ROWS)
DivRow = _by_line("DivRow", "divide", ROWS)
AddColumn = _by_line("AddColumn", "add", COLUMNS)
SubColumn = _by_line("SubColumn", "subtract", COLUMNS)
MultColumn = _by_line("MultColumn", "multiply", COLUMNS)
DivColumn = _by_line("DivColumn", "divide", COLUMNS)


def AddRowWithScale(alpha: float, beta: float, v: Raw, M: Raw) -> None:
    linalg.blend_lines("AddRowWithScale", alpha, v, beta, M, ROWS)


def AddColumnWithScale(alpha: float, beta: float, v: Raw, M: Raw) -> None:
    linalg.blend_lines("AddColumnWithScale", alpha, v, beta, M, COLUMNS)


# Sums.


def SumAll(x: Raw) -> Raw:
    checks.tensors("SumAll", x)
    return reduction.total(x, reduction.all_axes(x))


def SumAsFloat(x: Raw) -> float:
    checks.tensors("SumAsFloat", x)
    return float(SumAll(x.AsType(kFloat32) if x.dtype == kFloat16 else x).to_array()[0])


def _axis(what: str, M: Raw, axis: int) -> int:
    checks.tensors(what, M)
    checks.rank(what, "matrix", M, 2)
    return checks.axis_of(what, axis, M)


def Sum(M: Raw, axis: int) -> Raw:
    return reduction.total(M, (_axis("Sum", M, axis),))


def Average(M: Raw, axis: int) -> Raw:
    return reduction.mean(M, (_axis("Average", M, axis),))


def SumRows(M: Raw, v: Raw) -> None:
    elementwise.store("SumRows", reduction.total(M, (_axis("SumRows", M, 0),)), v)


def SumColumns(M: Raw, v: Raw) -> None:
    elementwise.store("SumColumns", reduction.total(M, (_axis("SumColumns", M, 1),)), v)


# Shapes.


def Reshape(x: Raw, shape: Iterable[int]) -> Raw:
    checks.tensors("Reshape", x)
    return x.reshaped(checked_shape(shape))


def Transpose(x: Raw, axes: Sequence[int]) -> Raw:
    checks.tensors("Transpose", x)
    return x.permuted(checks.integers("Transpose", "axes", axes))


def DefaultTranspose(x: Raw) -> Raw:
    checks.tensors("DefaultTranspose", x)
    return x.permuted()


def Contiguous(x: Raw) -> Raw:
    checks.tensors("Contiguous", x)
    return x.reshaped(x.dims)


class VecTensor(list[Raw]):
    """SINGA's list of raw tensors. A plain list serves wherever this does."""


def ConcatOn(vec: Sequence[Raw], axis: int) -> Raw:
    return indexing.concatenate("ConcatOn", vec, axis)


def SliceOn(x: Raw, start: int, end: int, axis: int) -> Raw:
    checks.tensors("SliceOn", x)
    axis = checks.axis_of("SliceOn", axis, x)
    start, end = checks.integers("SliceOn", "bounds", (start, end))
    if not 0 <= start < end <= x.dims[axis]:
        raise ArgumentError(f"SliceOn: {start}:{end} is empty or outside axis {axis} of {x.dims}")
    return x.backend.cut(x, indexing.along(axis, start, end))


def CopyDataToFrom(dst: Raw, src: Raw, n: int, dst_offset: int = 0, src_offset: int = 0) -> None:
    indexing.copy_range("CopyDataToFrom", dst, src, n, dst_offset, src_offset)
