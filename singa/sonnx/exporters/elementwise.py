"""Operators that are one node, and those that work element by element."""

from typing import Any

import numpy as np

from singa import autograd
from singa.autograd.operator import Operator
from singa.autograd.pointwise import Square
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.exporters.registry import EXPORTERS, Exporter, exports
from singa.sonnx.operators import Mod, Select, WrapAround
from singa.sonnx.values import BOOL, INT64

# Those that are one node, with the name of the operator's field for each attribute.


def _direct(op_type: str, gives: Any = None, **fields: str) -> Exporter:
    def export(graph: Builder, op: Operator, *xs: Wire) -> Wire:
        attributes = {name: getattr(op, field) for name, field in fields.items()}
        return graph.add(op_type, *graph.operands(op_type, *xs), gives=gives, **attributes)

    return export


def _logical(op_type: str) -> Exporter:
    return lambda graph, op, *xs: graph.add(op_type, *(graph.cast(x, BOOL) for x in xs))


_NAMESAKES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Exp Floor Identity Log
    Max Mean Min Mul Pow Reciprocal Sigmoid Sign Sin Sinh Sqrt Sub Sum Tan Tanh"""
EXPORTERS |= {getattr(autograd, name): _direct(name) for name in _NAMESAKES.split()}
EXPORTERS |= {getattr(autograd, name): _direct(name, BOOL) for name in ("Equal", "Greater", "Less")}
EXPORTERS |= {getattr(autograd, name): _logical(name) for name in ("And", "Not", "Or", "Xor")}
EXPORTERS |= {
    autograd.Concat: _direct("Concat", axis="axis"),
    autograd.DepthToSpace: _direct("DepthToSpace", blocksize="blocksize", mode="mode"),
    autograd.Elu: _direct("Elu", alpha="alpha"),
    autograd.HardSigmoid: _direct("HardSigmoid", alpha="alpha", beta="gamma"),
    autograd.LeakyRelu: _direct("LeakyRelu", alpha="a"),
    autograd.Matmul: _direct("MatMul"),
    autograd.Negative: _direct("Neg"),
    autograd.NonZero: _direct("NonZero", INT64),
    autograd.ReLU: _direct("Relu"),
    autograd.Rounde: _direct("Round"),
    autograd.SeLU: _direct("Selu", alpha="alpha", gamma="gamma"),
    autograd.Shape: _direct("Shape", INT64),
    autograd.SoftPlus: _direct("Softplus"),
    autograd.SoftSign: _direct("Softsign"),
}


# Element by element.


@exports(autograd.Cast)
def _cast(graph: Builder, op: autograd.Cast, x: Wire) -> Wire:
    return graph.add("Identity", x) if op.to == op.input_dtype else x


@exports(autograd.Dropout)
def _dropout(graph: Builder, op: autograd.Dropout, x: Wire) -> Wire:
    (x,) = graph.operands("Dropout", x)
    if graph.opset < 12:
        return graph.add("Dropout", x, ratio=op.ratio)
    return graph.add("Dropout", x, graph.constant("ratio", op.ratio, np.float32))


@exports(WrapAround)
def _wrap_around(graph: Builder, op: WrapAround, x: Wire) -> Wire:
    return graph.cast(x, op.dtype)


@exports(Square)
def _square(graph: Builder, op: Square, x: Wire) -> Wire:
    return graph.add("Mul", x, x)


@exports(autograd.Erf)
def _erf(graph: Builder, op: autograd.Erf, x: Wire) -> Wire:
    """ONNX's takes integers, and gives integers for them."""
    return graph.add("Erf", graph.cast(x, np.float32) if x.dtype.kind == "i" else x)


@exports(autograd.Round)
def _round(graph: Builder, op: autograd.Round, x: Wire) -> Wire:
    """ONNX's rounds halves to even. Twice the fraction, rounded down, is what ours adds."""
    (x,) = graph.operands("Floor", x)
    size = graph.add("Abs", x)
    whole = graph.add("Floor", size)
    fraction = graph.add("Sub", size, whole)
    carry = graph.add("Floor", graph.add("Add", fraction, fraction))
    return graph.add("Mul", graph.add("Sign", x), graph.add("Add", whole, carry))


@exports(autograd.Clip)
def _clip(graph: Builder, op: autograd.Clip, x: Wire) -> Wire:
    (x,) = graph.operands("Clip", x)
    with np.errstate(over="ignore"):
        low, high = (
            None if bound is None else graph.constant(role, bound, x.dtype)
            for role, bound in (("min", op.min), ("max", op.max))
        )
    return graph.add("Clip", x, low, high)


@exports(autograd.PRelu)
def _prelu(graph: Builder, op: autograd.PRelu, x: Wire, slope: Wire) -> Wire:
    x, slope = graph.operands("Relu", x, slope)
    if x.shape != np.broadcast_shapes(x.shape, slope.shape):  # ONNX broadcasts only the slope.
        x = graph.add("Expand", x, graph.constant("shape", slope.shape))
    return graph.add("PRelu", x, slope)


@exports(autograd.Where)
def _where(graph: Builder, op: autograd.Where, a: Wire, b: Wire) -> Wire:
    return _select(graph, op, a, b, graph.constant("condition", op.condition, BOOL))


@exports(Select)
def _select(graph: Builder, op: Operator, a: Wire, b: Wire, mask: Wire) -> Wire:
    a, b = graph.operands("Add", a, b)
    return graph.where(graph.cast(mask, BOOL), a, b)


@exports(autograd.Gelu, since=20)
def _gelu(graph: Builder, op: autograd.Gelu, x: Wire) -> Wire:
    return graph.add("Gelu", *graph.operands("Gelu", x), approximate=op.approximate)


@exports(autograd.SiLU)
def _silu(graph: Builder, op: autograd.SiLU, x: Wire) -> Wire:
    (x,) = graph.operands("Sigmoid", x)
    return graph.add("Mul", x, graph.add("Sigmoid", x))


@exports(Mod)
def _mod(graph: Builder, op: Mod, a: Wire, b: Wire) -> Wire:
    a, b = graph.operands("Mod", a, b)
    if op.fmod or a.dtype.kind == "i":
        return graph.add("Mod", a, b, fmod=int(op.fmod))
    rest = graph.add("Mod", a, b, fmod=1)  # The only kind that the opset has for floats.
    signs = graph.add("Mul", graph.add("Sign", rest), graph.add("Sign", b))
    differ = graph.add("Less", signs, graph.fixed("zero", 0, a.dtype), gives=BOOL)
    return graph.where(differ, graph.add("Add", rest, b), rest)
