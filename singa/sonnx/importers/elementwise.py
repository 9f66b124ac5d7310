"""Operators that work element by element."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from singa import autograd
from singa.sonnx.importers.registry import Numbers, Wanted, imports
from singa.sonnx.operators import Mod, Select, WrapAround
from singa.sonnx.values import BOOL, NUMPY_TYPE_OF, DType, Value, constant_tensor, type_name
from singa.tensor import Tensor, float16

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": autograd.abs, "Acos": autograd.acos, "Acosh": autograd.acosh, "Asin": autograd.asin,
    "Asinh": autograd.asinh, "Atan": autograd.atan, "Atanh": autograd.atanh, "Ceil": autograd.ceil,
    "Cos": autograd.cos, "Cosh": autograd.cosh, "Erf": autograd.erf, "Exp": autograd.exp,
    "Floor": autograd.floor, "Identity": autograd.identity, "Log": autograd.log,
    "Neg": autograd.negative, "Not": autograd._not, "Reciprocal": autograd.reciprocal,
    "Relu": autograd.relu, "Round": autograd.rounde, "Sigmoid": autograd.sigmoid,
    "Sign": autograd.sign, "Sin": autograd.sin, "Sinh": autograd.sinh,
    "Softplus": autograd.softplus, "Softsign": autograd.softsign, "Sqrt": autograd.sqrt,
    "Tan": autograd.tan, "Tanh": autograd.tanh,
}  # fmt: skip
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": autograd.add, "Div": autograd.div, "Mul": autograd.mul, "Pow": autograd.pow,
    "Sub": autograd.sub,
}  # fmt: skip
_PREDICATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "And": autograd._and, "Equal": autograd.equal, "Greater": autograd.greater,
    "Less": autograd.less, "Or": autograd._or, "Xor": autograd._xor,
    "GreaterOrEqual": lambda a, b: autograd._or(autograd.greater(a, b), autograd.equal(a, b)),
    "LessOrEqual": lambda a, b: autograd._or(autograd.less(a, b), autograd.equal(a, b)),
}  # fmt: skip
_VARIADIC: dict[str, Callable[..., Tensor]] = {
    "Max": autograd.max, "Mean": autograd.mean, "Min": autograd.min, "Sum": autograd.sum,
}  # fmt: skip

# The first opset has the type's name where later ones have its number.
_CAST_TARGETS: dict[Any, DType] = {
    key: dtype for number, dtype in NUMPY_TYPE_OF.items() for key in (number, type_name(number))
}


def _broadcast(result: Tensor, dtype: DType, *operands: Value) -> Value:
    return Value.of(result, dtype, all(each.is_scalar for each in operands))


def _wrapped(x: Value) -> Value:
    if x.dtype.kind in "iu" and x.dtype.itemsize < 4:
        return x.with_tensor(WrapAround(x.dtype)(x.tensor)[0])
    return x


def _aligned(b: Value, a: Value, axis: int) -> Value:
    """b with its first axis under that axis of a."""
    return b.shaped(b.shape + (1,) * (len(a.shape[axis:]) - len(b.shape)))


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Value]:
    return lambda x: _wrapped(x.with_tensor(function(x.tensor)))


def _binary(
    function: Callable[[Tensor, Tensor], Tensor], dtype: DType | None
) -> Callable[..., Value]:
    def apply(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None:  # Before opset 7.
            b = _aligned(b, a, axis)
        result = function(a.tensor, b.tensor)
        return _wrapped(_broadcast(result, a.dtype if dtype is None else dtype, a, b))

    return apply


def _variadic(function: Callable[..., Tensor]) -> Callable[..., Value]:
    return lambda *xs: _broadcast(function(*(x.tensor for x in xs)), xs[0].dtype, *xs)


for _name, _function in {
    **{name: _unary(each) for name, each in _UNARY.items()},
    **{name: _binary(each, None) for name, each in _ARITHMETIC.items()},
    **{name: _binary(each, BOOL) for name, each in _PREDICATES.items()},
    **{name: _variadic(each) for name, each in _VARIADIC.items()},
}.items():
    imports(_name)(_function)


@imports("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return x.with_tensor(autograd.elu(x.tensor, alpha))


@imports("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return x.with_tensor(autograd.selu(x.tensor, alpha, gamma))


@imports("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return x.with_tensor(autograd.leakyrelu(x.tensor, alpha))


@imports("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return x.with_tensor(autograd.hardsigmoid(x.tensor, alpha, beta))


@imports("HardSwish")
def hard_swish(x: Value) -> Value:
    return x.with_tensor(autograd.mul(x.tensor, autograd.hardsigmoid(x.tensor, 1 / 6, 0.5)))


@imports("Gelu", approximate=("none", "tanh"))
def gelu(x: Value, *, approximate: str) -> Value:
    return x.with_tensor(autograd.gelu(x.tensor, approximate))


@imports("IsNaN")
def is_nan(x: Value) -> Value:
    return _broadcast(autograd._not(autograd.equal(x.tensor, x.tensor)), BOOL, x)


@imports("Mod")
def mod(a: Value, b: Value, *, fmod: int) -> Value:
    return _broadcast(Mod(bool(fmod))(a.tensor, b.tensor)[0], a.dtype, a, b)


@imports("PRelu")
def prelu(x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.shape == x.shape[1:2]:  # It had a slope for each channel.
        slope = _aligned(slope, x, 1)
    return _broadcast(autograd.prelu(x.tensor, slope.tensor), x.dtype, x, slope)


@imports("Clip")
def clip(x: Value, *, min: Numbers = None, max: Numbers = None) -> Value:
    return x.with_tensor(autograd.clip(x.tensor, min, max))


@imports("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    (chosen,) = Select()(a.tensor, b.tensor, condition.tensor)
    return _broadcast(chosen, a.dtype, condition, a, b)


def _truth(x: Tensor) -> Tensor:
    return autograd._or(x, x)


@imports("Cast", to=_CAST_TARGETS)
def cast(x: Value, *, to: int | str) -> Value:
    return _converted(x, _CAST_TARGETS[to])


@imports("CastLike")
def cast_like(x: Value, model: Value) -> Value:
    return _converted(x, model.dtype)


def _converted(x: Value, dtype: DType) -> Value:
    tensor = x.tensor
    if dtype == BOOL:
        tensor = _truth(tensor)
    elif dtype == NUMPY_TYPE_OF[TensorProto.FLOAT16]:
        tensor = autograd.cast(tensor, float16)  # To round, though it is stored as float32.
    return _wrapped(Value.of(tensor, dtype, x.is_scalar))


@imports("Dropout")
def dropout(
    x: Value, *, wanted: Wanted, opset: int, ratio: Numbers = 0.5, training_mode: Numbers = None
) -> list[Value]:
    """`autograd.training` decides, whatever mode the model was exported in."""
    if not any(wanted[1:]):
        return [x.with_tensor(autograd.dropout(x.tensor, ratio=ratio))]
    ones = constant_tensor(np.ones(x.shape), x.tensor.device, x.tensor.dtype)
    factors = autograd.dropout(ones, ratio=ratio)
    mask = Value.of(_truth(factors), BOOL if opset >= 10 else x.dtype, x.is_scalar)
    return [x.with_tensor(autograd.mul(x.tensor, factors)), mask]
