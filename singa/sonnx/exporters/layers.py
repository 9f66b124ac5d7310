"""Windows, products and reductions."""

import string
from typing import Any

import numpy as np

from singa import autograd
from singa.autograd.linalg import Einsum, spelled_out
from singa.autograd.normalization import BatchNorm
from singa.autograd.spatial import Convolution, Pooling
from singa.backend.settings import Window
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.exporters.registry import exports
from singa.sonnx.operators import CumSum, LogSoftmax, ReduceL2, ReduceMax, Reduction
from singa.sonnx.values import INT64


def _window_attributes(window: Window) -> dict[str, Any]:
    top, bottom, left, right = window.padding
    pads = top, left, bottom, right
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}


@exports(Convolution)
def _convolution(graph: Builder, op: Convolution, x: Wire, w: Wire, *b: Wire) -> Wire:
    attributes = _window_attributes(op.window) | {"dilations": op.window.dilation}
    return graph.add("Conv", x, w, *map(graph.vector, b), group=op.groups, **attributes)


@exports(Pooling)
def _pooling(graph: Builder, op: Pooling, x: Wire) -> Wire:
    return graph.add("MaxPool" if op.is_max else "AveragePool", x, **_window_attributes(op.window))


@exports(autograd.GlobalAveragePool)
def _global_pooling(graph: Builder, op: autograd.GlobalAveragePool, x: Wire) -> Wire:
    if op.data_format == "channels_first":
        return graph.add("GlobalAveragePool", x)
    return graph.add("ReduceMean", x, axes=range(1, len(x.shape) - 1))


@exports(BatchNorm)
def _batch_norm(graph: Builder, op: BatchNorm, x: Wire, scale: Wire, bias: Wire) -> Wire:
    layer, dot, _ = scale.name.rpartition(".")
    mean = graph.stored(f"{layer}{dot}running_mean", op.running_mean)
    variance = graph.stored(f"{layer}{dot}running_var", op.running_var)
    vectors = (graph.vector(graph.cast(each, x.dtype)) for each in (scale, bias, mean, variance))
    epsilon, momentum = op.epsilon, 1.0 - op.momentum
    return graph.add("BatchNormalization", x, *vectors, epsilon=epsilon, momentum=momentum)


@exports(autograd.AddBias)
def _add_bias(graph: Builder, op: autograd.AddBias, x: Wire, b: Wire) -> Wire:
    if op.axis == 0 and b.shape in (x.shape[-1:], (1, x.shape[-1])):
        return graph.add("Add", x, b)
    return graph.add("Add", x, graph.reshape(b, (-1, 1) if op.axis else (-1,)))


@exports(autograd.Gemm)
def _gemm(graph: Builder, op: autograd.Gemm, *xs: Wire) -> Wire:
    flags = {"transA": int(bool(op.transA)), "transB": int(bool(op.transB))}
    return graph.add("Gemm", *xs, gives=None, alpha=op.alpha, beta=op.beta, **flags)


@exports(autograd.CosSim)
def _cosine(graph: Builder, op: autograd.CosSim, a: Wire, b: Wire) -> Wire:
    def dot(a: Wire, b: Wire) -> Wire:
        return graph.add("ReduceSum", graph.add("Mul", a, b), axes=[1], keepdims=0)

    lengths = graph.add("Mul", graph.add("Sqrt", dot(a, a)), graph.add("Sqrt", dot(b, b)))
    return graph.add("Div", dot(a, b), lengths)


@exports(autograd.SoftMax)
def _softmax(graph: Builder, op: autograd.SoftMax, x: Wire) -> Wire:
    """From opset 13 on, ONNX's spans only one axis."""
    axis = int(op.axis) % len(x.shape)
    if graph.opset < 13 or axis == len(x.shape) - 1:
        return graph.add("Softmax", x, axis=axis)
    rows = graph.add("Softmax", graph.add("Flatten", x, axis=axis), axis=1)
    return graph.add("Reshape", rows, graph.add("Shape", x, gives=INT64))


@exports(autograd.Embedding)
def _embedding(graph: Builder, op: autograd.Embedding, x: Wire, w: Wire) -> Wire:
    return graph.add("Gather", w, graph.cast(x, np.int32))


@exports(autograd.ReduceSum, autograd.ReduceMean)
def _reduce(graph: Builder, op: autograd.ReduceSum, x: Wire) -> Wire:
    is_mean, axes = isinstance(op, autograd.ReduceMean), op.axes or range(len(x.shape))
    if is_mean and x.dtype.kind == "i":
        x = graph.cast(x, np.float32)
    keepdims = int(bool(op.keepdims))
    y = graph.add("ReduceMean" if is_mean else "ReduceSum", x, axes=axes, keepdims=keepdims)
    return y if keepdims or len(axes) < len(x.shape) else graph.reshape(y, [1])  # Not a scalar.


@exports(autograd.ConvTranspose)
def _transposed_convolution(
    graph: Builder, op: autograd.ConvTranspose, x: Wire, w: Wire, *b: Wire
) -> Wire:
    attributes = _window_attributes(op.window) | {"dilations": op.window.dilation}
    attributes |= {"group": op.groups, "output_padding": op.output_padding}
    return graph.add("ConvTranspose", x, w, *map(graph.vector, b), **attributes)


@exports(Einsum, since=12)
def _einsum(graph: Builder, op: Einsum, *xs: Wire) -> Wire:
    """Runtimes take only small letters, and dots that span as many axes in each operand."""
    unused = [letter for letter in string.ascii_letters if letter not in op.subscripts]
    *inputs, output = spelled_out(op.subscripts, [len(x.shape) for x in xs], unused)
    letters = "".join(dict.fromkeys("".join(inputs)))
    small = str.maketrans(letters, string.ascii_lowercase[: len(letters)])
    equation = f"{','.join(inputs)}->{output}".translate(small)
    y = graph.add("Einsum", *graph.operands("Einsum", *xs), equation=equation)
    return y if output else graph.reshape(y, [1])


@exports(ReduceMax, ReduceL2)
def _reduction(graph: Builder, op: Reduction, x: Wire) -> Wire:
    return graph.add("ReduceMax" if isinstance(op, ReduceMax) else "ReduceL2", x, axes=op.axes)


@exports(LogSoftmax)
def _log_softmax(graph: Builder, op: LogSoftmax, x: Wire) -> Wire:
    return graph.add("LogSoftmax", x, axis=len(x.shape) - 1)


@exports(CumSum)
def _cumulative_sum(graph: Builder, op: CumSum, x: Wire) -> Wire:
    flags = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    return graph.add("CumSum", x, graph.constant("axis", op.axis), gives=None, **flags)
