"""Operators that pick or place elements by position."""

import numpy as np

from singa import autograd
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.exporters.registry import exports
from singa.sonnx.operators import Take, Trilu
from singa.sonnx.values import INT64


@exports(autograd.Split)
def _split(graph: Builder, op: autograd.Split, x: Wire) -> list[Wire]:
    if op.parts:
        return graph.split(x, op.axis, op.parts)
    count = op.num_output if graph.opset >= 18 else None
    names = graph.node("Split", [x], op.num_output, axis=op.axis, num_outputs=count)
    return [Wire(name, x.dtype) for name in names]


@exports(autograd.Slice)
def _slice(graph: Builder, op: autograd.Slice, x: Wire) -> Wire:
    limit = 2**31 - 2  # A larger end makes onnxruntime run to the front when it goes backwards.
    starts, ends, steps = (
        [max(-limit, min(each, limit)) for each in values]
        for values in (op.starts, op.ends, op.steps)
    )
    for i, axis in enumerate(op.axes):
        if steps[i] < 0 and starts[i] < -x.shape[axis]:  # Python takes nothing, and ONNX one.
            starts[i] = ends[i] = 0
        elif graph.guesses_batch and (starts[i], steps[i]) == (0, 1) and ends[i] >= x.shape[axis]:
            ends[i] = limit  # Programs write `x.shape[0]` for all of the batch.
    settings = {"starts": starts, "ends": ends, "axes": op.axes, "steps": steps}
    return graph.add("Slice", x, *(graph.constant(*each) for each in settings.items()))


@exports(autograd.Pad)
def _pad(graph: Builder, op: autograd.Pad, x: Wire) -> Wire:
    rank = len(x.shape)
    if op.mode == "reflect" and any(n >= x.shape[i % rank] for i, n in enumerate(op.pads)):
        for axis, length in enumerate(x.shape):  # Runtimes reflect only once.
            if any(sides := op.pads[axis::rank]):
                sources = np.pad(np.arange(length), sides, "reflect")
                x = graph.add("Gather", x, graph.constant("indices", sources), axis=axis)
        return x
    filling = graph.constant("value", op.constant, x.dtype) if op.mode == "constant" else None
    return graph.add("Pad", x, graph.constant("pads", op.pads), filling, mode=op.mode)


@exports(autograd.Gather)
def _gather(graph: Builder, op: autograd.Gather, x: Wire) -> Wire:
    indices = op.indices if len(x.shape) > 1 else np.atleast_1d(op.indices)  # Not a scalar.
    return graph.add("Gather", x, graph.constant("indices", indices), axis=op.axis)


@exports(Take)
def _take(graph: Builder, op: Take, x: Wire, indices: Wire) -> Wire:
    return graph.add("Gather", x, graph.cast(indices, np.int32), axis=op.axis)


@exports(autograd.ScatterElements)
def _scatter(graph: Builder, op: autograd.ScatterElements, x: Wire) -> Wire:
    indices = graph.constant("indices", op.indices)
    updates = graph.constant("updates", op.updates, x.dtype)
    return graph.add("ScatterElements", x, indices, updates, axis=op.axis)


@exports(autograd.OneHot)
def _one_hot(graph: Builder, op: autograd.OneHot, x: Wire) -> Wire:
    depth = graph.constant("depth", op.depth)
    values = graph.constant("values", op.values, np.float32)
    return graph.add("OneHot", graph.cast(x, INT64), depth, values, gives=np.float32, axis=op.axis)


@exports(Trilu, since=14)
def _trilu(graph: Builder, op: Trilu, x: Wire) -> Wire:
    return graph.add("Trilu", x, graph.constant("k", op.k), upper=int(op.upper))
