"""Attention on a GPU. What flash.py does not take goes a tile of queries at a time, through
cuBLAS's products around attention.cu.

A batched product needs its matrices equally far apart, so each tensor is first stacked as (batch *
key heads, length * group, width), where a group is the query heads that share a key head. That
copy also rounds it in mixed precision. Backward computes the weights again.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from singa._core.cublas import Matrices
from singa._core.operands import operand, published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat32, tunable
from singa.backend.array import ArrayBackend, heads_inside
from singa.backend.cuda import flash, grids
from singa.backend.cuda.kernels import Variant
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Attending, Shape

TILE = 256
"""More queries at once waste work under a causal mask, and fewer add to dk and dv more often."""
_ALIGNED = 8  # Tensor cores and wide accesses want rows that start at multiples of this.


def attention(
    gpu: CupyBackend, q: Raw, k: Raw, v: Raw, bias: Raw | None, how: Attending
) -> tuple[Raw, Raw | None]:
    if fused := flash.forward(gpu, q, k, v, bias, how):
        return fused
    if not tunable(q, k, v):
        return ArrayBackend.attention(gpu, q, k, v, bias, how)
    run, dims = _Run(gpu, q, k, v, bias, how), (*q.dims[:3], v.dims[3])
    y, multiply = run.stack(dims), gpu.cublas.multiply
    for tile in run.tiles():
        products, used = run.products(tile), run.scores(tile, run.dtype)
        run.kernels.attention_weights(
            tile.threads, products.tensor, bias, run.live_key, used.tensor, tile.packed
        )
        multiply(used, run.v.rows(0, tile.keys), y.rows(*tile.rows))
    return run.unstacked(y, dims), None


def attention_grad(
    gpu: CupyBackend, dy: Raw, q: Raw, k: Raw, v: Raw, bias: Raw | None, y: Raw,
    statistics: Raw | None, how: Attending, bias_learns: bool = False,
) -> tuple[Raw, Raw, Raw, Raw | None]:  # fmt: skip
    if statistics and (fused := flash.backward(gpu, dy, q, k, v, bias, y, statistics, how)):
        return *fused, None
    if bias_learns or not tunable(dy, q, k, v):
        return ArrayBackend.attention_grad(gpu, dy, q, k, v, bias, y, statistics, how, bias_learns)
    run, multiply = _Run(gpu, q, k, v, bias, how), gpu.cublas.multiply
    gradient, (dq, dk, dv) = run.stacked(dy), (run.stack(each.dims) for each in (q, k, v))
    for number, tile in enumerate(run.tiles()):
        products, dused = run.products(tile), run.scores(tile, kFloat32)
        multiply(gradient.rows(*tile.rows), run.v.rows(0, tile.keys).T, dused)
        used, dproducts = run.scores(tile, run.dtype), run.scores(tile, run.dtype)
        run.kernels.attention_weights_grad(
            tile.threads, products.tensor, dused.tensor, bias, run.live_key,
            used.tensor, dproducts.tensor, tile.packed,
        )  # fmt: skip
        multiply(dproducts, run.k.rows(0, tile.keys), dq.rows(*tile.rows))
        multiply(dproducts.T, run.q.rows(*tile.rows), dk.rows(0, tile.keys), adding=number > 0)
        multiply(used.T, gradient.rows(*tile.rows), dv.rows(0, tile.keys), adding=number > 0)
    return run.unstacked(dq, q.dims), run.unstacked(dk, k.dims), run.unstacked(dv, v.dims), None


class _Tile(NamedTuple):
    rows: tuple[int, int]
    """The first of its rows in a stack of queries, and their number."""
    keys: int
    threads: int
    packed: bytes
    """The Tile of attention.cu."""


class _Run:
    """What both passes start from."""

    def __init__(
        self, gpu: CupyBackend, q: Raw, k: Raw, v: Raw, bias: Raw | None, how: Attending
    ) -> None:
        self._gpu, self._how, self._bf16 = gpu, how, gpu.mixed
        self._key_heads, self._keys, self._queries = k.dims[1], k.dims[2], q.dims[2]
        self._count, self._group = q.dims[0] * k.dims[1], q.dims[1] // k.dims[1]
        self._bias_strides = (0,) * 4 if bias is None else grids.broadcast_strides(bias)
        self.dtype = kBFloat16 if self._bf16 else kFloat32
        self.kernels = gpu.kernels_for[Variant.dividing(_ALIGNED, self._bf16)]
        self.live_key = how.key.live if how.key else None
        self.q, self.k, self.v = map(self.stacked, (q, k, v))

    def tiles(self) -> Iterator[_Tile]:
        """Last to first, so that the first one sees every key and needs the most memory."""
        how, group = self._how, self._group
        ahead = self._keys - self._queries if how.causal else self._keys
        dropout = (how.least_kept, how.gain) if how.key else (0, 1)
        for first in reversed(range(0, self._queries, TILE)):
            queries = min(TILE, self._queries - first)
            keys = max(1, min(self._keys, first + queries + ahead))
            rows = self._count * queries * group
            packed = struct.pack(
                "6q8iI2f", *self._bias_strides, how.key.bits if how.key else 0, rows,
                self._key_heads, group, self._queries, first, queries, keys, _pitch(keys), ahead,
                *dropout, how.scale,
            )  # fmt: skip
            yield _Tile((first * group, queries * group), keys, rows * grids.WARP, packed)

    def scores(self, tile: _Tile, dtype: int) -> Matrices:
        """Room for a value for each of the tile's queries and keys."""
        memory = empty(self._gpu, (self._count, tile.rows[1], _pitch(tile.keys)), dtype)
        return Matrices(memory, (*memory.dims[:2], tile.keys), memory.strides)

    def products(self, tile: _Tile) -> Matrices:
        result = self.scores(tile, kFloat32)
        self._gpu.cublas.multiply(self.q.rows(*tile.rows), self.k.rows(0, tile.keys).T, result)
        return result

    def stack(self, dims: Shape, dtype: int = kFloat32) -> Matrices:
        """Room for the stacked form of a tensor of this shape."""
        _, heads, length, width = dims
        memory = empty(self._gpu, (self._count, heads // self._key_heads * length, width), dtype)
        return Matrices(memory, memory.dims, memory.strides)

    def stacked(self, x: Raw) -> Matrices:
        x, result = operand(_without_gaps(x), False), self.stack(x.dims, self.dtype)
        self._move("stack_heads", x, result.tensor, x)
        return result

    def unstacked(self, stack: Matrices, dims: Shape) -> Raw:
        y = empty(self._gpu, dims, self.dtype, heads_inside(dims))
        self._move("unstack_heads", stack.tensor, y, y)
        return published(y)

    def _move(self, kernel: str, source: Raw, target: Raw, unstacked: Raw) -> None:
        _, heads, length, width = unstacked.dims
        variant = Variant.dividing(width, self._bf16)
        sizes = self._key_heads, heads // self._key_heads, length, width
        count, layout = (
            source.size // variant.width,
            struct.pack("3q4i", *unstacked.strides[:3], *sizes),
        )
        getattr(self._gpu.kernels_for[variant], kernel)(count, source, target, count, layout)


def _pitch(keys: int) -> int:
    return -(-keys // _ALIGNED) * _ALIGNED


def _without_gaps(x: Raw) -> Raw:
    return x if x.strides[3] == 1 else x.as_row_major()


def rotate(gpu: CupyBackend, x: Raw, cos: Raw, sin: Raw, backwards: bool) -> Raw:
    if not tunable(x, cos, sin):
        return ArrayBackend.rotate(gpu, x, cos, sin, backwards)
    x, cos, sin = _without_gaps(x), cos.as_row_major(), sin.as_row_major()
    y, rows, (tables, length, pairs) = x.empty_like(), x.size // x.dims[3], cos.dims
    step = length * pairs if tables > 1 else 0
    how = struct.pack("4q4i", *x.strides[:3], step, *x.dims[1:], pairs)
    gpu.kernels.rotate(rows * grids.WARP, x, cos, sin, y, rows, -1 if backwards else 1, how)
    return y
