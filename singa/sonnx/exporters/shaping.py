"""Operators that rearrange or repeat elements."""

import numpy as np
from onnx import numpy_helper

from singa import autograd
from singa.sonnx.builder import Builder, Wire
from singa.sonnx.exporters.registry import exports
from singa.sonnx.values import INT64


@exports(autograd.Reshape)
def _reshape(graph: Builder, op: autograd.Reshape, x: Wire) -> Wire:
    """Programs write `x.shape[0]` for the batch, and a 0 keeps that for any batch."""
    shape = list(op.shape) or [1]
    is_batch = graph.guesses_batch and shape[0] == x.shape[0]
    return graph.reshape(x, [0, *shape[1:]] if is_batch else shape)


@exports(autograd.Flatten)
def _flatten(graph: Builder, op: autograd.Flatten, x: Wire) -> Wire:
    return graph.add("Flatten", x, axis=int(op.axis) + len(x.shape) * (op.axis < 0))


@exports(autograd.Squeeze)
def _squeeze(graph: Builder, op: autograd.Squeeze, x: Wire) -> Wire:
    units = [axis for axis, length in enumerate(x.shape) if length == 1]
    axes = sorted(axis % len(x.shape) for axis in op.axis or units)[: len(x.shape) - 1]
    return graph.add("Squeeze", x, axes=axes) if axes else graph.add("Identity", x)


@exports(autograd.Unsqueeze)
def _unsqueeze(graph: Builder, op: autograd.Unsqueeze, x: Wire) -> Wire:
    """Axes past the end, which ONNX refuses, are written as where they end up."""
    asked = sorted(axis + (len(x.shape) + len(op.axis)) * (axis < 0) for axis in op.axis)
    axes = [min(axis, len(x.shape) + earlier) for earlier, axis in enumerate(asked)]
    return graph.add("Unsqueeze", x, axes=axes) if axes else graph.add("Identity", x)


@exports(autograd.Transpose)
def _transpose(graph: Builder, op: autograd.Transpose, x: Wire) -> Wire:
    order = range(len(x.shape))[::-1] if op.perm is None else op.perm
    return graph.add("Transpose", x, perm=[axis % len(x.shape) for axis in order])


@exports(autograd.SpaceToDepth)
def _space_to_depth(graph: Builder, op: autograd.SpaceToDepth, x: Wire) -> Wire:
    y = graph.add("SpaceToDepth", x, blocksize=op.blocksize)
    if op.mode == "DCR":
        return y
    channels = np.arange(x.shape[1] * op.blocksize**2).reshape(-1, x.shape[1]).T.ravel()
    return graph.add("Gather", y, graph.constant("indices", channels), axis=1)


@exports(autograd.Expand)
def _expand(graph: Builder, op: autograd.Expand, x: Wire) -> Wire:
    return graph.add("Expand", x, graph.constant("shape", op.shape or (1,)))


@exports(autograd.Tile)
def _tile(graph: Builder, op: autograd.Tile, x: Wire) -> Wire:
    rank = max(len(x.shape), len(op.repeats))
    if added := rank - len(x.shape):
        x = graph.add("Unsqueeze", x, axes=range(added))
    repeats = op.repeats + (1,) * (rank - len(op.repeats))
    return graph.add("Tile", x, graph.constant("repeats", repeats))


@exports(autograd.UpSample)
def _upsample(graph: Builder, op: autograd.UpSample, x: Wire) -> Wire:
    """Resize has taken the place of Upsample."""
    return graph.add(
        "Resize",
        x,
        graph.constant("roi", [], np.float32),
        graph.constant("scales", op.scales, np.float32),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@exports(autograd.ConstantOfShape)
def _constant_of_shape(graph: Builder, op: autograd.ConstantOfShape, x: Wire) -> Wire:
    value = numpy_helper.from_array(np.array([op.value], np.float32))
    lengths = graph.vector(graph.cast(x, INT64))
    return graph.add("ConstantOfShape", lengths, gives=np.float32, value=value)
