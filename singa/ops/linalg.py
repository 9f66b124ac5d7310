"""Products of matrices and tensors, and a vector applied to each row or column of a matrix."""

from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks

ROWS, COLUMNS = 0, 1


def check_factors(what: str, a: Raw, b: Raw) -> None:
    columns, rows = a.dims[-1], b.dims[-2:][0]
    if columns != rows:
        raise ArgumentError(f"{what}: {a.dims} has {columns} columns but {b.dims} has {rows} rows")
    if len(a.dims) <= 2:
        return
    for first, second in zip(a.dims[-3::-1], b.dims[-3::-1], strict=False):
        if first != second and 1 not in (first, second):
            raise ArgumentError(
                f"{what}: the leading axes of {a.dims} and {b.dims} do not broadcast"
            )


def check_product(what: str, a: Raw, b: Raw) -> None:
    checks.tensors(what, a, b)
    checks.rank(what, "left factor", a)
    checks.rank(what, "right factor", b)
    check_factors(what, a, b)


def matmul(what: str, a: Raw, b: Raw) -> Raw:
    check_product(what, a, b)
    return a.backend.full_precision_matmul(a, b)


def contracted_axes(a: Raw, b: Raw, axes: Any) -> tuple[Shape, Shape]:
    """Those of each factor that `tensordot` sums over."""
    what = "tensordot"
    checks.tensors(what, a, b)
    if not hasattr(axes, "__len__"):
        (count,) = checks.counts(what, "number of axes", axes)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"{what}: the axes must be a number or a pair, not {axes}")
    of_a, of_b = checks.axes_of(what, axes[0], a), checks.axes_of(what, axes[1], b)
    if [a.dims[axis] for axis in of_a] != [b.dims[axis] for axis in of_b]:
        raise ArgumentError(f"{what}: axes {of_a} of {a.dims} and {of_b} of {b.dims} do not match")
    return of_a, of_b


def einsum(subscripts: str, *operands: Raw) -> Raw:
    if len(operands) != 2 or not isinstance(subscripts, str) or "->" not in subscripts:
        raise ArgumentError(
            f"einsum: expected subscripts with '->' and two tensors,"
            f" not {subscripts!r} and {len(operands)}"
        )
    a, b = operands
    checks.tensors("einsum", a, b)
    try:
        return a.backend.evaluate(lambda xp, a, b: xp.einsum(subscripts, a, b), a, b)
    except ValueError as error:
        raise ArgumentError(
            f"einsum: {subscripts!r} does not suit {a.dims} and {b.dims}: {error}"
        ) from None


def as_line(what: str, vector: Raw, matrix: Raw, lines: int) -> Raw:
    """The vector shaped as one of the matrix's `ROWS` or `COLUMNS`. Only its size matters."""
    checks.tensors(what, vector, matrix)
    checks.rank(what, "matrix", matrix, 2)
    length = matrix.dims[1 - lines]
    if vector.size != length:
        raise ArgumentError(
            f"{what}: the vector for {matrix.dims} must have {length} elements,"
            f" not shape {vector.dims}"
        )
    return vector.reshaped((1, length) if lines == ROWS else (length, 1))


def update_lines(what: str, ufunc: str, vector: Raw, matrix: Raw, lines: int) -> None:
    combine(ufunc, matrix, as_line(what, vector, matrix, lines), matrix)


def blend_lines(what: str, alpha: float, vector: Raw, beta: float, matrix: Raw, lines: int) -> None:
    _blend(what, alpha, as_line(what, vector, matrix, lines), beta, matrix)


def accumulate(what: str, alpha: float, product: Raw, beta: float, out: Raw) -> None:
    checks.tensors(what, product, out)
    if not checks.alike(product.dims, out.dims):
        raise ArgumentError(f"{what}: a product of shape {product.dims} does not fit in {out.dims}")
    _blend(what, alpha, product.reshaped(out.dims), beta, out)


def _blend(what: str, alpha: float, x: Raw, beta: float, y: Raw) -> None:
    """y = alpha * x + beta * y. As in BLAS, y is not read when beta is 0."""
    alpha, beta = checks.number(what, "alpha", alpha), checks.number(what, "beta", beta)
    kept = combine("multiply", y, beta) if beta else 0
    combine("add", combine("multiply", x, alpha), kept, y)
