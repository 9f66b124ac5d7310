"""Operators that rearrange, repeat or describe elements."""

import math

import numpy as np
from onnx import TensorProto

from singa import autograd
from singa.errors import ArgumentError
from singa.ops import checks
from singa.sonnx.importers.registry import Numbers, Wanted, axes_in, axis_in, imports, integers
from singa.sonnx.values import INT64, Array, Value, array_of


@imports("Reshape")
def reshape(x: Value, *, shape: Numbers, allowzero: int = 0) -> Value:
    asked, size = integers("shape", shape), x.tensor.size()
    kept = () if allowzero else x.shape
    dims = [kept[axis] if n == 0 and axis < len(kept) else n for axis, n in enumerate(asked)]
    if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0 and not size % others:
        dims[dims.index(-1)] = size // others
    return x.shaped(dims)


@imports("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    rank = len(x.shape)
    axis = axis if axis == rank else axis_in(rank, axis)
    return Value.of(autograd.flatten(x.tensor, axis), x.dtype)


@imports("Squeeze")
def squeeze(x: Value, *, axes: Numbers = None) -> Value:
    units = [axis for axis, length in enumerate(x.shape) if length == 1]
    dropped = axes_in(len(x.shape), axes) or units
    if not set(dropped) <= set(units):
        raise ArgumentError(f"the axes {dropped} of {x.shape} must have length 1")
    dims = [length for axis, length in enumerate(x.shape) if axis not in dropped]
    # An export could not tell from a reshape which of the axes is the batch.
    return x.shaped(dims, autograd.squeeze(x.tensor, dropped) if dims and dropped else None)


@imports("Unsqueeze")
def unsqueeze(x: Value, *, axes: Numbers) -> Value:
    """SINGA's own exports have axes past the end, which append."""
    dims, added = list(x.shape), integers("axes", axes)
    rank = len(dims) + len(added)
    beyond = [axis for axis in added if axis >= rank]
    places = sorted([*axes_in(rank, [axis for axis in added if axis < rank]), *beyond])
    for axis in places:
        dims.insert(axis, 1)
    return x.shaped(dims, autograd.unsqueeze(x.tensor, places) if x.shape and places else None)


@imports("Transpose")
def transpose(x: Value, *, perm: Numbers = None) -> Value:
    return x.with_tensor(autograd.transpose(x.tensor, perm or None))


@imports("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return x.with_tensor(autograd.depth_to_space(x.tensor, blocksize, mode))


@imports("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return x.with_tensor(autograd.space_to_depth(x.tensor, blocksize, mode))


@imports("Concat")
def concat(*xs: Value, axis: int = 1) -> Value:
    return Value.of(autograd.cat([x.tensor for x in xs], axis), xs[0].dtype)


@imports("Split")
def split(
    x: Value, *, wanted: Wanted, axis: int = 0, split: Numbers = None, num_outputs: int = 0
) -> list[Value]:
    length, count = x.shape[axis_in(len(x.shape), axis)], len(wanted)
    most = -(-length // count)
    parts = integers("split", split) or [min(most, max(length - i * most, 0)) for i in range(count)]
    if len(parts) != count or num_outputs not in (0, count):
        raise ArgumentError(f"it has {count} outputs, for {num_outputs or len(parts)} parts")
    return [x.with_tensor(each) for each in autograd.split(x.tensor, axis, parts)]


@imports("Expand")
def expand(x: Value, *, shape: Numbers) -> Value:
    dims = integers("shape", shape)
    return Value.of(autograd.expand(x.tensor, dims), x.dtype, x.is_scalar and not dims)


@imports("Tile")
def tile(
    x: Value, *, repeats: Numbers = None, tiles: Numbers = None, axis: Numbers = None
) -> Value:
    if repeats is None:  # The first opset repeats along one axis.
        repeats = [1] * len(x.shape)
        repeats[axes_in(len(x.shape), axis)[0]] = integers("tiles", tiles)[0]
    return x.with_tensor(autograd.tile(x.tensor, repeats))


@imports("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


@imports("ConstantOfShape")
def constant_of_shape(*, input: Numbers, value: TensorProto | None = None) -> Array:
    filling = np.zeros((), np.float32) if value is None else array_of(value).reshape(())
    return np.full(checks.counts("its settings", "shape", input), filling)


@imports("Range")
def range_(*, start: Array, limit: Array, delta: Array) -> Array:
    first, end, step = start.item(), limit.item(), delta.item()
    count = -((first - end) // step) if isinstance(step, int) else math.ceil((end - first) / step)
    return np.asarray(first + np.arange(max(count, 0)) * step, start.dtype)
