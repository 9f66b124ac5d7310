"""Our operators in terms of ONNX's.

An exporter takes the builder, the operator, the shapes of its outputs, and its inputs. It returns
the output, or a list of them, which the caller converts to the type that was recorded.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from onnx import numpy_helper

from singa import autograd
from singa.autograd.normalization import BatchNorm
from singa.autograd.operator import Operator
from singa.autograd.pointwise import Square
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Shape, Window
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.operators import Select, Take, WrapAround
from singa.sonnx.values import BOOL, INT64

Exporter = Callable[..., Wire | list[Wire]]
Function = TypeVar("Function", bound=Exporter)
Shapes = list[Shape]

_EXPORTERS: dict[type[Operator], Exporter] = {}


def exporter_of(operator: Operator) -> Exporter | None:
    """None for a program's own operator, or for its subclass of ours that computes otherwise."""
    kind = type(operator)
    for base in kind.__mro__:
        if base in _EXPORTERS:
            return _EXPORTERS[base] if kind.forward is base.forward else None
    return None


def _exports(*kinds: type[Operator]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _EXPORTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


# Those that are one node, with the name of the operator's field for each attribute.


def _direct(op_type: str, gives: Any = None, **fields: str) -> Exporter:
    def export(graph: Builder, op: Operator, shapes: Shapes, *xs: Wire) -> Wire:
        attributes = {name: getattr(op, field) for name, field in fields.items()}
        return graph.add(op_type, *graph.operands(op_type, *xs), gives=gives, **attributes)

    return export


def _logical(op_type: str) -> Exporter:
    return lambda graph, op, shapes, *xs: graph.add(op_type, *(graph.cast(x, BOOL) for x in xs))


_NAMESAKES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Exp Floor Identity Log
    Max Mean Min Mul Pow Reciprocal Sigmoid Sign Sin Sinh Sqrt Sub Sum Tan Tanh"""
_EXPORTERS |= {getattr(autograd, name): _direct(name) for name in _NAMESAKES.split()}
_EXPORTERS |= {
    getattr(autograd, name): _direct(name, BOOL) for name in ("Equal", "Greater", "Less")
}
_EXPORTERS |= {getattr(autograd, name): _logical(name) for name in ("And", "Not", "Or", "Xor")}
_EXPORTERS |= {
    autograd.Concat: _direct("Concat", axis="axis"),
    autograd.DepthToSpace: _direct("DepthToSpace", blocksize="blocksize", mode="mode"),
    autograd.Dropout: _direct("Dropout", ratio="ratio"),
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


@_exports(autograd.Cast)
def _cast(graph: Builder, op: autograd.Cast, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("Identity", x) if op.to == op.input_dtype else x


@_exports(WrapAround)
def _wrap_around(graph: Builder, op: WrapAround, shapes: Shapes, x: Wire) -> Wire:
    return graph.cast(x, op.dtype)


@_exports(Square)
def _square(graph: Builder, op: Square, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("Mul", x, x)


@_exports(autograd.Erf)
def _erf(graph: Builder, op: autograd.Erf, shapes: Shapes, x: Wire) -> Wire:
    """ONNX's takes integers, and gives integers for them."""
    return graph.add("Erf", graph.cast(x, np.float32) if x.dtype.kind == "i" else x)


@_exports(autograd.Round)
def _round(graph: Builder, op: autograd.Round, shapes: Shapes, x: Wire) -> Wire:
    """ONNX's rounds halves to even. Twice the fraction, rounded down, is what ours adds."""
    (x,) = graph.operands("Floor", x)
    size = graph.add("Abs", x)
    whole = graph.add("Floor", size)
    fraction = graph.add("Sub", size, whole)
    carry = graph.add("Floor", graph.add("Add", fraction, fraction))
    return graph.add("Mul", graph.add("Sign", x), graph.add("Add", whole, carry))


@_exports(autograd.Clip)
def _clip(graph: Builder, op: autograd.Clip, shapes: Shapes, x: Wire) -> Wire:
    (x,) = graph.operands("Clip", x)
    with np.errstate(over="ignore"):
        low, high = (
            None if bound is None else graph.constant(role, bound, x.dtype)
            for role, bound in (("min", op.min), ("max", op.max))
        )
    return graph.add("Clip", x, low, high)


@_exports(autograd.PRelu)
def _prelu(graph: Builder, op: autograd.PRelu, shapes: Shapes, x: Wire, slope: Wire) -> Wire:
    x, slope = graph.operands("Relu", x, slope)
    if x.shape != shapes[0]:  # ONNX broadcasts only the slope.
        x = graph.add("Expand", x, graph.constant("shape", slope.shape))
    return graph.add("PRelu", x, slope)


@_exports(autograd.Where)
def _where(graph: Builder, op: autograd.Where, shapes: Shapes, a: Wire, b: Wire) -> Wire:
    return _select(graph, op, shapes, a, b, graph.constant("condition", op.condition, BOOL))


@_exports(Select)
def _select(graph: Builder, op: Operator, shapes: Shapes, a: Wire, b: Wire, mask: Wire) -> Wire:
    a, b = graph.operands("Add", a, b)
    return graph.add("Where", graph.cast(mask, BOOL), a, b, gives=a.dtype)


# Layers.


def _window_attributes(window: Window) -> dict[str, Any]:
    top, bottom, left, right = window.padding
    pads = top, left, bottom, right
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}


@_exports(Convolution)
def _convolution(
    graph: Builder, op: Convolution, shapes: Shapes, x: Wire, w: Wire, *b: Wire
) -> Wire:
    attributes = _window_attributes(op.window) | {"dilations": op.window.dilation}
    return graph.add("Conv", x, w, *map(graph.vector, b), group=op.groups, **attributes)


@_exports(Pooling)
def _pooling(graph: Builder, op: Pooling, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("MaxPool" if op.is_max else "AveragePool", x, **_window_attributes(op.window))


@_exports(autograd.GlobalAveragePool)
def _global_pooling(
    graph: Builder, op: autograd.GlobalAveragePool, shapes: Shapes, x: Wire
) -> Wire:
    if op.data_format == "channels_first":
        return graph.add("GlobalAveragePool", x)
    return graph.add("ReduceMean", x, axes=range(1, len(x.shape) - 1))


@_exports(BatchNorm)
def _batch_norm(
    graph: Builder, op: BatchNorm, shapes: Shapes, x: Wire, scale: Wire, bias: Wire
) -> Wire:
    layer, dot, _ = scale.name.rpartition(".")
    mean = graph.stored(f"{layer}{dot}running_mean", op.running_mean)
    variance = graph.stored(f"{layer}{dot}running_var", op.running_var)
    vectors = (graph.vector(graph.cast(each, x.dtype)) for each in (scale, bias, mean, variance))
    epsilon, momentum = op.epsilon, 1.0 - op.momentum
    return graph.add("BatchNormalization", x, *vectors, epsilon=epsilon, momentum=momentum)


@_exports(autograd.AddBias)
def _add_bias(graph: Builder, op: autograd.AddBias, shapes: Shapes, x: Wire, b: Wire) -> Wire:
    if op.axis == 0 and b.shape in (x.shape[1:], (1, x.shape[1])):
        return graph.add("Add", x, b)
    return graph.add("Add", x, graph.reshape(b, (-1, 1) if op.axis else (-1,)))


@_exports(autograd.Gemm)
def _gemm(graph: Builder, op: autograd.Gemm, shapes: Shapes, *xs: Wire) -> Wire:
    flags = {"transA": int(bool(op.transA)), "transB": int(bool(op.transB))}
    return graph.add("Gemm", *xs, gives=None, alpha=op.alpha, beta=op.beta, **flags)


@_exports(autograd.CosSim)
def _cosine(graph: Builder, op: autograd.CosSim, shapes: Shapes, a: Wire, b: Wire) -> Wire:
    def dot(a: Wire, b: Wire) -> Wire:
        return graph.add("ReduceSum", graph.add("Mul", a, b), axes=[1], keepdims=0)

    lengths = graph.add("Mul", graph.add("Sqrt", dot(a, a)), graph.add("Sqrt", dot(b, b)))
    return graph.add("Div", dot(a, b), lengths)


@_exports(autograd.SoftMax)
def _softmax(graph: Builder, op: autograd.SoftMax, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("Softmax", x, axis=int(op.axis) % len(x.shape))


@_exports(autograd.Embedding)
def _embedding(graph: Builder, op: autograd.Embedding, shapes: Shapes, x: Wire, w: Wire) -> Wire:
    return graph.add("Gather", w, graph.cast(x, np.int32))


@_exports(autograd.ReduceSum, autograd.ReduceMean)
def _reduce(graph: Builder, op: autograd.ReduceSum, shapes: Shapes, x: Wire) -> Wire:
    is_mean, axes = isinstance(op, autograd.ReduceMean), op.axes or range(len(x.shape))
    if is_mean and x.dtype.kind == "i":
        x = graph.cast(x, np.float32)
    keepdims = int(bool(op.keepdims))
    y = graph.add("ReduceMean" if is_mean else "ReduceSum", x, axes=axes, keepdims=keepdims)
    return y if keepdims or len(axes) < len(x.shape) else graph.reshape(y, [1])  # Not a scalar.


# Shapes.


@_exports(autograd.Reshape)
def _reshape(graph: Builder, op: autograd.Reshape, shapes: Shapes, x: Wire) -> Wire:
    """Programs write `x.shape[0]` for the batch, and a 0 keeps that for any batch."""
    shape = list(op.shape) or [1]
    return graph.reshape(x, [0, *shape[1:]] if shape[0] == x.shape[0] else shape)


@_exports(autograd.Flatten)
def _flatten(graph: Builder, op: autograd.Flatten, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("Flatten", x, axis=int(op.axis) + len(x.shape) * (op.axis < 0))


@_exports(autograd.Squeeze)
def _squeeze(graph: Builder, op: autograd.Squeeze, shapes: Shapes, x: Wire) -> Wire:
    units = [axis for axis, length in enumerate(x.shape) if length == 1]
    axes = sorted(axis % len(x.shape) for axis in op.axis or units)[: len(x.shape) - 1]
    return graph.add("Squeeze", x, axes=axes) if axes else graph.add("Identity", x)


@_exports(autograd.Unsqueeze)
def _unsqueeze(graph: Builder, op: autograd.Unsqueeze, shapes: Shapes, x: Wire) -> Wire:
    """Axes past the end, which ONNX refuses, are written as where they end up."""
    asked = sorted(axis + len(shapes[0]) * (axis < 0) for axis in op.axis)
    axes = [min(axis, len(x.shape) + earlier) for earlier, axis in enumerate(asked)]
    return graph.add("Unsqueeze", x, axes=axes) if axes else graph.add("Identity", x)


@_exports(autograd.Transpose)
def _transpose(graph: Builder, op: autograd.Transpose, shapes: Shapes, x: Wire) -> Wire:
    order = range(len(x.shape))[::-1] if op.perm is None else op.perm
    return graph.add("Transpose", x, perm=[axis % len(x.shape) for axis in order])


@_exports(autograd.SpaceToDepth)
def _space_to_depth(graph: Builder, op: autograd.SpaceToDepth, shapes: Shapes, x: Wire) -> Wire:
    y = graph.add("SpaceToDepth", x, blocksize=op.blocksize)
    if op.mode == "DCR":
        return y
    channels = np.arange(shapes[0][1]).reshape(-1, x.shape[1]).T.ravel()
    return graph.add("Gather", y, graph.constant("indices", channels), axis=1)


@_exports(autograd.Expand)
def _expand(graph: Builder, op: autograd.Expand, shapes: Shapes, x: Wire) -> Wire:
    return graph.add("Expand", x, graph.constant("shape", op.shape or (1,)))


@_exports(autograd.Tile)
def _tile(graph: Builder, op: autograd.Tile, shapes: Shapes, x: Wire) -> Wire:
    rank = len(shapes[0])
    if added := rank - len(x.shape):
        x = graph.add("Unsqueeze", x, axes=range(added))
    repeats = op.repeats + (1,) * (rank - len(op.repeats))
    return graph.add("Tile", x, graph.constant("repeats", repeats))


@_exports(autograd.UpSample)
def _upsample(graph: Builder, op: autograd.UpSample, shapes: Shapes, x: Wire) -> Wire:
    """Resize has taken the place of Upsample."""
    return graph.add(
        "Resize",
        x,
        graph.constant("roi", [], np.float32),
        graph.constant("scales", op.scales, np.float32),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@_exports(autograd.ConstantOfShape)
def _constant_of_shape(
    graph: Builder, op: autograd.ConstantOfShape, shapes: Shapes, x: Wire
) -> Wire:
    value = numpy_helper.from_array(np.array([op.value], np.float32))
    lengths = graph.vector(graph.cast(x, INT64))
    return graph.add("ConstantOfShape", lengths, gives=np.float32, value=value)


# Positions.


@_exports(autograd.Split)
def _split(graph: Builder, op: autograd.Split, shapes: Shapes, x: Wire) -> list[Wire]:
    names = graph.node("Split", [x], len(shapes), axis=op.axis, split=op.parts or None)
    return [Wire(name, x.dtype) for name in names]


@_exports(autograd.Slice)
def _slice(graph: Builder, op: autograd.Slice, shapes: Shapes, x: Wire) -> Wire:
    limit = 2**31 - 2  # A larger end makes onnxruntime run to the front when it goes backwards.
    starts, ends, steps = (
        [max(-limit, min(each, limit)) for each in values]
        for values in (op.starts, op.ends, op.steps)
    )
    for i, axis in enumerate(op.axes):
        if steps[i] < 0 and starts[i] < -x.shape[axis]:  # Python takes nothing, and ONNX one.
            starts[i] = ends[i] = 0
        elif (starts[i], steps[i]) == (0, 1) and ends[i] >= x.shape[axis]:
            ends[i] = limit  # Programs write `x.shape[0]` for all of the batch.
    settings = {"starts": starts, "ends": ends, "axes": op.axes, "steps": steps}
    return graph.add("Slice", x, *(graph.constant(*each) for each in settings.items()))


@_exports(autograd.Pad)
def _pad(graph: Builder, op: autograd.Pad, shapes: Shapes, x: Wire) -> Wire:
    rank = len(x.shape)
    if op.mode == "reflect" and any(n >= x.shape[i % rank] for i, n in enumerate(op.pads)):
        for axis, length in enumerate(x.shape):  # Runtimes reflect only once.
            if any(sides := op.pads[axis::rank]):
                sources = np.pad(np.arange(length), sides, "reflect")
                x = graph.add("Gather", x, graph.constant("indices", sources), axis=axis)
        return x
    filling = graph.constant("value", op.constant, x.dtype) if op.mode == "constant" else None
    return graph.add("Pad", x, graph.constant("pads", op.pads), filling, mode=op.mode)


@_exports(autograd.Gather)
def _gather(graph: Builder, op: autograd.Gather, shapes: Shapes, x: Wire) -> Wire:
    indices = op.indices if len(x.shape) > 1 else np.atleast_1d(op.indices)  # Not a scalar.
    return graph.add("Gather", x, graph.constant("indices", indices), axis=op.axis)


@_exports(Take)
def _take(graph: Builder, op: Take, shapes: Shapes, x: Wire, indices: Wire) -> Wire:
    return graph.add("Gather", x, graph.cast(indices, np.int32), axis=op.axis)


@_exports(autograd.ScatterElements)
def _scatter(graph: Builder, op: autograd.ScatterElements, shapes: Shapes, x: Wire) -> Wire:
    indices = graph.constant("indices", op.indices)
    updates = graph.constant("updates", op.updates, x.dtype)
    return graph.add("ScatterElements", x, indices, updates, axis=op.axis)


@_exports(autograd.OneHot)
def _one_hot(graph: Builder, op: autograd.OneHot, shapes: Shapes, x: Wire) -> Wire:
    depth, values = (
        graph.constant("depth", op.depth),
        graph.constant("values", op.values, np.float32),
    )
    return graph.add("OneHot", graph.cast(x, INT64), depth, values, gives=np.float32, axis=op.axis)
