"""Operations that treat each element by itself. Those of two operands are `combine`."""

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, kFloat32, kInt
from singa.errors import ArgumentError
from singa.ops import checks


def floating(dtype: int) -> int:
    """The type of a result that has fractions."""
    return kFloat32 if dtype == kInt else dtype


def apply(name: str, x: Raw, *settings: float) -> Raw:
    """The function of that name in `FORMULAS`."""
    checks.tensors(name, x)
    return x.backend.pointwise(name, x, settings)


def floor_divide(left: Raw | float, right: Raw | float) -> Raw:
    """Floats, whatever the operands are."""
    if isinstance(left, Raw) and isinstance(right, Raw) and left.dtype == right.dtype == kInt:
        checks.tensors("floor_divide", left, right)
        checks.broadcast("floor_divide", left.dims, right.dims)
        return left.backend.evaluate(lambda xp, a, b: xp.floor(a / b), left, right, dtype=kFloat32)
    return apply("floor", combine("divide", left, right))


def axpy(what: str, alpha: Raw | float, x: Raw, y: Raw) -> None:
    """y += alpha * x."""
    checks.tensors(what, x, y)
    checks.fits(what, "addend", x.dims, y.dims)
    if not isinstance(alpha, Raw):
        alpha = checks.number(what, "factor", alpha)
    elif alpha.size == 1:
        checks.tensors(what, alpha, x)
        alpha = alpha.reshaped((1,))
    else:
        raise ArgumentError(f"{what}: the factor must be one number, not of shape {alpha.dims}")
    combine("add", y, combine("multiply", x, alpha), y)


def store(what: str, result: Raw, out: Raw) -> None:
    checks.tensors(what, result, out)
    if not checks.alike(result.dims, out.dims):
        raise ArgumentError(f"{what}: the result of shape {result.dims} does not fit in {out.dims}")
    out.CopyData(result)
