"""Attention in bfloat16 or float16 by cuDNN's flash kernels, which keep the scores out of memory.

Each pass gives None for what it does not take. flash.cu explains how a mask is passed.
"""

import struct
import warnings
from functools import lru_cache
from typing import NamedTuple

from singa._core.cudnn_graph import Graph
from singa._core.operands import WIDE_BYTES, operand, published
from singa._core.recipes import Columns
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat16, kFloat32, kInt, row_major
from singa._runtime import environment
from singa.backend import heads
from singa.backend.array import heads_inside
from singa.backend.base import with_dtype
from singa.backend.cuda import flash_graphs, grids
from singa.backend.cuda.flash_graphs import Layout, Problem
from singa.backend.cuda.memory import AMPERE, CupyBackend
from singa.backend.settings import Attending, Shape
from singa.errors import DeviceError

OLDEST_CUDNN = 91900
"""Some before it are known to need workarounds, without which they give wrong results."""
WIDEST_HEAD = 128  # Of the backward kernels on every GPU.
ROUND_LENGTH, MOST_ODD_SHAPES = 64, 16
"""Each new shape is compiled for a second or two, so lengths that keep changing go to the tiles."""
_BYTES = 2
_ALIGNED = WIDE_BYTES // _BYTES


def forward(
    gpu: CupyBackend, q: Raw, k: Raw, v: Raw, mask: Raw | None, how: Attending
) -> tuple[Raw, Raw] | None:
    if not (_suits(q, k, v, mask, how) and _is_available(gpu, q) and _is_worth_it(gpu, q, k)):
        return None
    call = _Call(gpu, q, k, v, mask, how)
    graph = _graph(gpu, call.problem)
    # The tiles would drop other weights, so they could not do the backward pass.
    if graph is None or (how.key and _graph(gpu, call.problem, _gradients(q, k, v)) is None):
        return None
    y = empty(gpu, call.problem.y.dims, call.problem.dtype, call.problem.y.strides)
    statistics = empty(gpu, (*q.dims[:3], 1), kFloat32)
    call.launch(graph, y=y.write_address(), statistics=statistics.write_address())
    if mask is not None:
        rows = statistics.size
        gpu.kernels.clear_blind_queries(rows, y, statistics, rows, *y.dims[1:])
    return published(y), statistics


def backward(
    gpu: CupyBackend, dy: Raw, q: Raw, k: Raw, v: Raw, mask: Raw | None, y: Raw, statistics: Raw,
    how: Attending,
) -> tuple[Raw, Raw, Raw] | None:  # fmt: skip
    call = _Call(gpu, q, k, v, mask, how)
    graph = _graph(gpu, call.problem, _gradients(q, k, v))
    if graph is None:
        if how.key:
            raise DeviceError(f"cuDNN has no plan for the gradient of attention: {call.problem}")
        return None
    places = heads.places_of_gradients(q, k, v, call.problem.dtype)
    dq, dk, dv = (matrix.write_address() + start * _BYTES for matrix, start in places)
    dy = with_dtype(dy, q.dtype)  # A program that calls `backward` itself may pass any type.
    y, dy = (_narrow(each.with_strides(call.problem.y.strides)) for each in (y, dy))
    mean_slopes, dq_sums = statistics.empty_like(), empty(gpu, q.dims, kFloat32)
    call.launch(
        graph, y=y.read_address(), dy=dy.read_address(), statistics=statistics.read_address(),
        mean_slopes=mean_slopes.write_address(), dq_sums=dq_sums.write_address(),
        dq=dq, dk=dk, dv=dv,
    )  # fmt: skip
    wide = {matrix: published(matrix) for matrix, start in places if not start}
    first, second, third = (
        heads.at(wide[matrix], start, x.dims)
        for (matrix, start), x in zip(places, (q, k, v), strict=True)
    )
    return first, second, third


def _suits(q: Raw, k: Raw, v: Raw, mask: Raw | None, how: Attending) -> bool:
    queries, keys = q.dims[2], k.dims[2]
    return (
        min(q.size, v.size) > 0
        and min(queries, keys) > 1
        and (queries == keys or not how.causal)
        and all(x.dims[3] % _ALIGNED == 0 and x.dims[3] <= WIDEST_HEAD for x in (q, v))
        and (mask is None or how.only_masked)
        and how.dropout < 1
        and how.scale > 0  # A kernel may take the largest score before it scales them.
    )


def _is_available(gpu: CupyBackend, q: Raw) -> bool:
    return (
        (q.dtype == kFloat16 or gpu.mixed)
        and environment.fuse()
        and not environment.deterministic()  # The backward kernel adds to dq in any order.
        and gpu.capability >= AMPERE
        and gpu.cudnn.version >= OLDEST_CUDNN
    )


def _is_worth_it(gpu: CupyBackend, q: Raw, k: Raw) -> bool:
    if q.dims[2] % ROUND_LENGTH == k.dims[2] % ROUND_LENGTH == 0:
        return True
    if len(gpu.odd_attention_shapes) < MOST_ODD_SHAPES:
        gpu.odd_attention_shapes.add((q.dims, k.dims))
    return (q.dims, k.dims) in gpu.odd_attention_shapes


@lru_cache(maxsize=1024)
def _graph(gpu: CupyBackend, problem: Problem, gradients: tuple[Layout, ...] = ()) -> Graph | None:
    """The backward pass if there are gradients. None if cuDNN has no plan."""
    if gradients:
        graph = flash_graphs.backward(gpu.cudnn, problem, gradients)
    else:
        graph = flash_graphs.forward(gpu.cudnn, problem)
    try:
        graph.build(f"plan that runs for attention: {problem}")
    except DeviceError as error:
        warnings.warn(
            f"attention falls back to slower tiles: {error}", RuntimeWarning, stacklevel=1
        )
        return None
    return graph


class _Operand(NamedTuple):
    tensor: Raw
    layout: Layout
    start: int = 0


class _Call:
    """What both passes read."""

    def __init__(
        self, gpu: CupyBackend, q: Raw, k: Raw, v: Raw, mask: Raw | None, how: Attending
    ) -> None:
        self._gpu, self._mask, self._key = gpu, mask, how.key
        self._inputs = {"q": _in_place(q), "k": _in_place(k), "v": _in_place(v)}
        of_q, of_k, of_v = (each.layout for each in self._inputs.values())
        dims = (*q.dims[:3], v.dims[3])
        of_mask = None if mask is None else _mask_layout(mask, q.dims[2], k.dims[2])
        self.problem = Problem(
            kFloat16 if q.dtype == kFloat16 else kBFloat16, of_q, of_k, of_v,
            Layout(dims, heads_inside(dims)), of_mask,
            how.causal, how.scale, how.dropout if how.key else 0.0,
        )  # fmt: skip

    def launch(self, graph: Graph, **addresses: int) -> None:
        for name, (tensor, _, start) in self._inputs.items():
            addresses[name] = tensor.read_address() + start * _BYTES
        if self._mask is not None:
            mask = self._finite(self._mask)
            addresses["mask"] = mask.read_address()
        if self._key is not None:
            words = empty(self._gpu, (2, WIDE_BYTES // 4), kInt)
            self._gpu.kernels.seed_and_offset(1, *self._key, words)
            addresses["seed"] = words.read_address()
            addresses["offset"] = addresses["seed"] + WIDE_BYTES
        graph.launch(addresses)

    def _finite(self, mask: Raw) -> Raw:
        keys, dtype = self.problem.k.dims[2], self.problem.dtype
        result = empty(self._gpu, (*mask.dims[:3], _pitch(keys)), dtype)
        how = struct.pack("4q4i", *grids.broadcast_strides(mask), *result.dims[1:], keys)
        self._gpu.kernels.finite_mask(
            result.size, mask, result, result.size, dtype == kFloat16, how
        )
        return result


def _narrow(x: Raw) -> Raw:
    return operand(x, x.dtype == kFloat32)


def _in_place(x: Raw) -> _Operand:
    """Heads that were split from a matrix are read from that."""
    recipe = x.storage.recipe
    if type(recipe) is Columns and (strides := recipe.strides_of(x)):
        layout = _layout(x.dims, strides)
        if layout.strides[3] == 1 and not any(n % _ALIGNED for n in (recipe.start, *layout[1][:3])):
            return _Operand(_narrow(recipe.matrix), layout, recipe.start)
    x = _narrow(x if x.strides[3] == 1 else x.with_strides(heads_inside(x.dims)))
    return _Operand(x, _layout(x.dims, x.strides))


def _layout(dims: Shape, strides: Shape) -> Layout:
    """cuDNN wants an aligned stride even for an axis of length 1."""
    axes = zip(dims, strides, heads_inside(dims), strict=True)
    return Layout(dims, tuple(stride if n > 1 else usual for n, stride, usual in axes))


def _gradients(q: Raw, k: Raw, v: Raw) -> tuple[Layout, ...]:
    return tuple(
        Layout(x.dims, (x.dims[2] * row, x.dims[3], row, 1))
        for x, ((_, row), _) in zip((q, k, v), heads.matrices_of_gradients(q, k, v), strict=True)
    )


def _mask_layout(mask: Raw, queries: int, keys: int) -> Layout:
    of_batch, of_head, of_query, _ = row_major((*mask.dims[:3], _pitch(keys)))
    strides = of_batch, of_head, of_query if mask.dims[2] > 1 else 0, 1
    return Layout((*mask.dims[:2], queries, keys), strides)


def _pitch(keys: int) -> int:
    return -(-keys // _ALIGNED) * _ALIGNED
