"""Element-wise functions of raw tensors."""

from collections.abc import Callable

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.ops import checks, elementwise, sampling

__all__ = [
    "Abs", "Acos", "Acosh", "Add", "AddFloat", "AddFloatWithRet", "Asin", "Asinh", "Atan", "Atanh",
    "Axpy", "Bernoulli", "Ceil", "Cos", "Cosh", "Div", "DivFloat", "DivFloatWithRet", "EQFloat",
    "EltwiseMult", "EltwiseMultFloatWithRet", "Erf", "Exp", "Floor", "GEFloat", "GTFloat",
    "Gaussian", "LEFloat", "LTFloat", "Log", "MultFloat", "Pow", "PowFloat", "PowFloatWithRet",
    "PowWithRet", "Round", "RoundE", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Square", "Sub",
    "SubFloat", "SubFloatWithRet", "Tan", "Tanh", "Uniform", "__add__", "__div__", "__eq__",
    "__ge__", "__gt__", "__le__", "__lt__", "__mul__", "__sub__",
]  # fmt: skip


def _unary(name: str) -> Callable[[Raw], Raw]:
    return lambda x: elementwise.apply(name, x)


def _binary(ufunc: str) -> Callable[[Raw, Raw | float], Raw]:
    return lambda x, other: combine(ufunc, x, other)


def _binary_into(ufunc: str) -> Callable[[Raw, Raw | float, Raw], None]:
    def apply(x: Raw, other: Raw | float, out: Raw) -> None:
        checks.tensors(ufunc, out)
        combine(ufunc, x, other, out)

    return apply


Abs = _unary("abs")
Exp = _unary("exp")
Log = _unary("log")
Sqrt = _unary("sqrt")
Square = _unary("square")
Sign = _unary("sign")
Sigmoid = _unary("sigmoid")
Erf = _unary("erf")
Ceil = _unary("ceil")
Floor = _unary("floor")
Round = _unary("round")
RoundE = _unary("rounde")
Sin = _unary("sin")
Cos = _unary("cos")
Tan = _unary("tan")
Sinh = _unary("sinh")
Cosh = _unary("cosh")
Tanh = _unary("tanh")
Asin = _unary("asin")
Acos = _unary("acos")
Atan = _unary("atan")
Asinh = _unary("asinh")
Acosh = _unary("acosh")
Atanh = _unary("atanh")

# SINGA has one name for a second tensor and another for a number. Here each takes both.
__add__ = AddFloat = _binary("add")
__sub__ = SubFloat = _binary("subtract")
__mul__ = MultFloat = _binary("multiply")
__div__ = DivFloat = _binary("divide")
Pow = PowFloat = _binary("power")
__lt__ = LTFloat = _binary("less")
__le__ = LEFloat = _binary("less_equal")
__gt__ = GTFloat = _binary("greater")
__ge__ = GEFloat = _binary("greater_equal")
__eq__ = EQFloat = _binary("equal")

Add = AddFloatWithRet = _binary_into("add")
Sub = SubFloatWithRet = _binary_into("subtract")
EltwiseMult = EltwiseMultFloatWithRet = _binary_into("multiply")
Div = DivFloatWithRet = _binary_into("divide")
PowWithRet = PowFloatWithRet = _binary_into("power")

Bernoulli, Gaussian, Uniform = sampling.bernoulli, sampling.gaussian, sampling.uniform


def Axpy(alpha: Raw | float, x: Raw, y: Raw) -> None:
    """y += alpha * x."""
    elementwise.axpy("Axpy", alpha, x, y)
