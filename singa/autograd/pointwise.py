"""Functions of one tensor, element by element. Their mathematics is in `backend.formulas`."""

import math
from typing import ClassVar

from singa._core.tensor import Tensor as Raw
from singa.autograd.lost_gradients import setting
from singa.autograd.operator import Builtin
from singa.backend.formulas import FORMULAS
from singa.ops import elementwise
from singa.tensor import Tensor

__all__ = [
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Clip", "Cos", "Cosh", "Erf",
    "Exp", "Floor", "Log", "Negative", "Reciprocal", "Round", "Rounde", "Sign", "Sin", "Sinh",
    "Sqrt", "Tan", "Tanh", "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "clip",
    "cos", "cosh", "erf", "exp", "floor", "log", "negative", "reciprocal", "round", "rounde",
    "sign", "sin", "sinh", "sqrt", "tan", "tanh",
]  # fmt: skip


class Pointwise(Builtin):
    """`what` names the formula."""

    setting_names: ClassVar[tuple[str, ...]] = ()

    @property
    def formula(self) -> str:
        return self.what

    def settings(self) -> tuple[float, ...]:
        """What the formula takes after the array."""
        return tuple(map(self.__getattribute__, self.setting_names))

    def forward(self, x: Raw) -> Raw:
        formula, y = FORMULAS[self.formula], elementwise.apply(self.formula, x, *self.settings())
        if formula.slope is not None:
            self.save(y if formula.slope_from_result else x)
        return y

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        if FORMULAS[self.formula].slope is None:
            return Raw(dy.dims, dy.device(), dy.dtype)
        return dy.backend.pointwise_grad(self.formula, dy, self.saved[0], self.settings())


class Clip(Pointwise):
    """Either bound may be None. The gradient passes at the bounds too."""

    what = "clip"

    def __init__(self, min: float | None, max: float | None) -> None:
        super().__init__()
        self.min = None if min is None else setting(self.what, "min", min)
        self.max = None if max is None else setting(self.what, "max", max)

    def settings(self) -> tuple[float, ...]:
        return (
            -math.inf if self.min is None else self.min,
            math.inf if self.max is None else self.max,
        )


class Abs(Pointwise):
    what = "abs"


class Negative(Pointwise):
    what = "negative"


class Reciprocal(Pointwise):
    what = "reciprocal"


class Square(Pointwise):
    what = "square"


class Sqrt(Pointwise):
    what = "sqrt"


class Exp(Pointwise):
    what = "exp"


class Log(Pointwise):
    what = "log"


class Erf(Pointwise):
    what = "erf"


class Sign(Pointwise):
    what = "sign"


class Ceil(Pointwise):
    what = "ceil"


class Floor(Pointwise):
    what = "floor"


class Round(Pointwise):
    """Halves go away from zero."""

    what = "round"


class Rounde(Pointwise):
    """Halves go to the even neighbour."""

    what = "rounde"


class Sin(Pointwise):
    what = "sin"


class Cos(Pointwise):
    what = "cos"


class Tan(Pointwise):
    what = "tan"


class Sinh(Pointwise):
    what = "sinh"


class Cosh(Pointwise):
    what = "cosh"


class Tanh(Pointwise):
    what = "tanh"


class Asin(Pointwise):
    what = "asin"


class Acos(Pointwise):
    what = "acos"


class Atan(Pointwise):
    what = "atan"


class Asinh(Pointwise):
    what = "asinh"


class Acosh(Pointwise):
    what = "acosh"


class Atanh(Pointwise):
    what = "atanh"


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return Clip(min, max)(x)[0]


def abs(a: Tensor) -> Tensor:
    return Abs()(a)[0]


def negative(x: Tensor) -> Tensor:
    return Negative()(x)[0]


def reciprocal(x: Tensor) -> Tensor:
    return Reciprocal()(x)[0]


def sqrt(x: Tensor) -> Tensor:
    return Sqrt()(x)[0]


def exp(a: Tensor) -> Tensor:
    return Exp()(a)[0]


def log(x: Tensor) -> Tensor:
    return Log()(x)[0]


def erf(x: Tensor) -> Tensor:
    return Erf()(x)[0]


def sign(a: Tensor) -> Tensor:
    return Sign()(a)[0]


def ceil(x: Tensor) -> Tensor:
    return Ceil()(x)[0]


def floor(x: Tensor) -> Tensor:
    return Floor()(x)[0]


def round(x: Tensor) -> Tensor:
    return Round()(x)[0]


def rounde(x: Tensor) -> Tensor:
    return Rounde()(x)[0]


def sin(x: Tensor) -> Tensor:
    return Sin()(x)[0]


def cos(x: Tensor) -> Tensor:
    return Cos()(x)[0]


def tan(x: Tensor) -> Tensor:
    return Tan()(x)[0]


def sinh(x: Tensor) -> Tensor:
    return Sinh()(x)[0]


def cosh(x: Tensor) -> Tensor:
    return Cosh()(x)[0]


def tanh(x: Tensor) -> Tensor:
    return Tanh()(x)[0]


def asin(x: Tensor) -> Tensor:
    return Asin()(x)[0]


def acos(x: Tensor) -> Tensor:
    return Acos()(x)[0]


def atan(x: Tensor) -> Tensor:
    return Atan()(x)[0]


def asinh(x: Tensor) -> Tensor:
    return Asinh()(x)[0]


def acosh(x: Tensor) -> Tensor:
    return Acosh()(x)[0]


def atanh(x: Tensor) -> Tensor:
    return Atanh()(x)[0]
