"""Taking and scattering by index on a GPU: the launches of embedding.cu and ordered.cu.

CuPy's scattering races, so under SINGA_DETERMINISTIC ours goes in the order that NumPy takes.
"""

import math

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat16, kFloat32, kInt
from singa._runtime import environment
from singa.backend.array import ArrayBackend
from singa.backend.base import with_dtype
from singa.backend.cuda import grids
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape

_THREADS_OF_MULTIPROCESSOR = 1024


def embedding_indices(gpu: CupyBackend, indices: Raw, length: int) -> Raw:
    """A bad index is reported late. It becomes `length`, which `take` reads as a row of zeros."""
    gpu.report_errors()
    indices = indices.AsType(kFloat32) if indices.dtype == kFloat16 else indices
    rows = empty(gpu, (indices.size,), kInt)
    gpu.kernels.check_indices(
        rows.size, indices.as_row_major(), rows, gpu.complaint_address, rows.size, length,
        indices.dtype != kInt,
    )  # fmt: skip
    return rows


def take(gpu: CupyBackend, x: Raw, indices: Raw, axis: int) -> Raw:
    if axis or len(x.dims) != 2:
        return ArrayBackend.take(gpu, x, indices, axis)
    if x.dtype == kFloat16:
        return take(gpu, x.AsType(kFloat32), indices, axis).AsType(kFloat16)
    y, count = empty(gpu, (indices.size, x.dims[1]), x.dtype), indices.size
    gpu.kernels.take_rows(count * grids.WARP, x.as_row_major(), indices, y, count, *x.dims)
    return y


def embedding_grad(
    gpu: CupyBackend, dy: Raw, indices: Raw, table: Shape, out: Raw | None = None
) -> Raw:
    """The gradients of bad indices go to a spare row."""
    return take_grad(gpu, dy, indices, 0, (table[0] + 1, table[1])).window(0, table)


def take_grad(gpu: CupyBackend, dy: Raw, indices: Raw, axis: int, x_dims: Shape) -> Raw:
    if not dy.size:
        return ArrayBackend.take_grad(gpu, dy, indices, axis, x_dims)
    dx, wide = empty(gpu, x_dims, kFloat32), with_dtype(dy, kFloat32)
    gpu.fill(dx, 0)
    if not environment.deterministic():
        gpu.xp.add.at(dx.write(), (*[slice(None)] * axis, indices.read()), wide.read())
        return with_dtype(dx, dy.dtype)
    outer, length, inner = math.prod(x_dims[:axis]), x_dims[axis], math.prod(x_dims[axis + 1 :])
    room = _THREADS_OF_MULTIPROCESSOR * gpu.multiprocessors // (outer * inner)
    parts = 1 << max(1, min(room, length)).bit_length() - 1
    gpu.kernels.add_in_order(
        outer * parts * inner, wide.as_row_major(), indices, dx,
        outer, indices.size, length, inner, parts,
    )  # fmt: skip
    return with_dtype(dx, dy.dtype)


def put(gpu: CupyBackend, x: Raw, positions: Raw, values: Raw | None) -> Raw:
    if values is not None and values.size and environment.deterministic():
        # Then all who write to one position write the same value.
        last = empty(gpu, (x.size,), kInt)
        gpu.fill(last, 0)
        gpu.kernels.find_last(positions.size, positions, last, positions.size)
        values = gpu.take(values, gpu.take(last, positions, 0), 0)
    return ArrayBackend.put(gpu, x, positions, values)
