"""Functions of one element, and their derivatives, for NumPy and CuPy alike."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """Both functions take the array module, an array, and the operation's settings."""

    value: Callable[..., Any]
    slope: Callable[..., Any] | None
    """None for a step function, whose gradient is zero."""
    slope_from_result: bool = False
    """Whether `slope` takes the result, which the next operation usually keeps anyway."""
    keeps_integers: bool = False


def _ufunc(name: str) -> Callable[[Any, Any], Any]:
    return lambda xp, x: getattr(xp, name)(x)


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _round_half_away(xp: Any, x: Any) -> Any:
    """Adding a half first would round the largest float below 0.5 up."""
    whole = xp.trunc(x)
    return xp.where(xp.abs(x - whole) >= 0.5, whole + xp.sign(x), whole)


def _selu(xp: Any, x: Any, alpha: float, gamma: float = 1.0) -> Any:
    return gamma * xp.where(x > 0, x, alpha * xp.expm1(x))


def _selu_slope(xp: Any, x: Any, alpha: float, gamma: float = 1.0) -> Any:
    return gamma * xp.where(x > 0, 1, alpha * xp.exp(x))


_ERF_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)
_ERF_SERIES = [_ERF_SLOPE_AT_ZERO * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
_ERF_TAIL = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def _polynomial(coefficients: list[float], x: Any) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _erf(xp: Any, x: Any) -> Any:
    """NumPy has none. Taylor's series near zero, then Abramowitz and Stegun's 7.1.26 (1.5e-7)."""
    x = x.astype("float64")
    size, square = xp.abs(x), x * x
    tail = _polynomial(_ERF_TAIL, 1 / (1 + 0.3275911 * size)) * xp.exp(-square)
    return xp.where(size < 0.5, x * _polynomial(_ERF_SERIES, square), xp.sign(x) * (1 - tail))


def _normal_below(xp: Any, x: Any) -> Any:
    return 0.5 + 0.5 * _erf(xp, x * math.sqrt(0.5))


def _gelu_slope(xp: Any, x: Any) -> Any:
    return _normal_below(xp, x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


_TANH_GAIN, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _tanh_gate(xp: Any, x: Any) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u), which loses no digits below zero."""
    return _sigmoid(xp, _TANH_GAIN * x * (1 + _TANH_CUBIC * x * x))


def _gelu_tanh_slope(xp: Any, x: Any) -> Any:
    gate, near = _tanh_gate(xp, x), xp.clip(x, -20, 20)  # Beyond, the cube may overflow.
    return gate + gate * (1 - gate) * _TANH_GAIN * near * (1 + 3 * _TANH_CUBIC * near * near)


def _silu_slope(xp: Any, x: Any) -> Any:
    gate = _sigmoid(xp, x)
    return gate * (1 + x * (1 - gate))


FORMULAS = {
    # Arithmetic.
    "abs": Formula(_ufunc("abs"), _ufunc("sign"), keeps_integers=True),
    "negative": Formula(lambda xp, x: -x, lambda xp, x: -1, keeps_integers=True),
    "square": Formula(lambda xp, x: x * x, lambda xp, x: 2 * x, keeps_integers=True),
    "reciprocal": Formula(lambda xp, x: 1 / x, lambda xp, x: -1 / (x * x)),
    "sqrt": Formula(_ufunc("sqrt"), lambda xp, y: 0.5 / y, slope_from_result=True),
    "exp": Formula(_ufunc("exp"), lambda xp, y: y, slope_from_result=True),
    "log": Formula(_ufunc("log"), lambda xp, x: 1 / x),
    "erf": Formula(_erf, lambda xp, x: _ERF_SLOPE_AT_ZERO * xp.exp(-x * x)),
    "clip": Formula(
        lambda xp, x, low, high: xp.minimum(xp.maximum(x, low), high),
        lambda xp, x, low, high: (x >= low) & (x <= high),
        keeps_integers=True,
    ),
    # Steps.
    "sign": Formula(_ufunc("sign"), None, keeps_integers=True),
    "ceil": Formula(_ufunc("ceil"), None, keeps_integers=True),
    "floor": Formula(_ufunc("floor"), None, keeps_integers=True),
    "round": Formula(_round_half_away, None, keeps_integers=True),
    "rounde": Formula(_ufunc("rint"), None, keeps_integers=True),
    # Trigonometry.
    "sin": Formula(_ufunc("sin"), _ufunc("cos")),
    "cos": Formula(_ufunc("cos"), lambda xp, x: -xp.sin(x)),
    "tan": Formula(_ufunc("tan"), lambda xp, y: 1 + y * y, slope_from_result=True),
    "sinh": Formula(_ufunc("sinh"), _ufunc("cosh")),
    "cosh": Formula(_ufunc("cosh"), _ufunc("sinh")),
    "tanh": Formula(_ufunc("tanh"), lambda xp, y: 1 - y * y, slope_from_result=True),
    "asin": Formula(_ufunc("arcsin"), lambda xp, x: 1 / xp.sqrt(1 - x * x)),
    "acos": Formula(_ufunc("arccos"), lambda xp, x: -1 / xp.sqrt(1 - x * x)),
    "atan": Formula(_ufunc("arctan"), lambda xp, x: 1 / (1 + x * x)),
    "asinh": Formula(_ufunc("arcsinh"), lambda xp, x: 1 / xp.sqrt(x * x + 1)),
    "acosh": Formula(_ufunc("arccosh"), lambda xp, x: 1 / xp.sqrt(x * x - 1)),
    "atanh": Formula(_ufunc("arctanh"), lambda xp, x: 1 / (1 - x * x)),
    # Activations.
    "sigmoid": Formula(_sigmoid, lambda xp, y: y * (1 - y), slope_from_result=True),
    "gelu": Formula(lambda xp, x: x * _normal_below(xp, x), _gelu_slope),
    "gelu_tanh": Formula(lambda xp, x: x * _tanh_gate(xp, x), _gelu_tanh_slope),
    "silu": Formula(lambda xp, x: x * _sigmoid(xp, x), _silu_slope),
    "softplus": Formula(lambda xp, x: xp.logaddexp(x, 0), _sigmoid),
    "softsign": Formula(
        lambda xp, x: x / (1 + xp.abs(x)), lambda xp, x: 1 / xp.square(1 + xp.abs(x))
    ),
    "elu": Formula(_selu, _selu_slope),
    "selu": Formula(_selu, _selu_slope),
    "leakyrelu": Formula(
        lambda xp, x, a: xp.where(x < 0, a * x, x), lambda xp, x, a: xp.where(x < 0, a, 1)
    ),
    "hardsigmoid": Formula(
        lambda xp, x, alpha, gamma: xp.clip(alpha * x + gamma, 0, 1),
        lambda xp, x, alpha, gamma: alpha * (xp.abs(alpha * x + (gamma - 0.5)) < 0.5),
    ),
}
