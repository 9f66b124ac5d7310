"""Under SINGA_DETERMINISTIC, the operations whose CuPy versions race: the launches of ordered.cu.

They go in the order that NumPy takes.
"""

import math

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32, kInt
from singa._runtime import environment
from singa.backend.array import ArrayBackend
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape

_THREADS_OF_MULTIPROCESSOR = 1024


def take_grad(gpu: CupyBackend, dy: Raw, indices: Raw, axis: int, x_dims: Shape) -> Raw:
    if not (dy.size and environment.deterministic()):
        return ArrayBackend.take_grad(gpu, dy, indices, axis, x_dims)
    outer, length, inner = math.prod(x_dims[:axis]), x_dims[axis], math.prod(x_dims[axis + 1 :])
    room = _THREADS_OF_MULTIPROCESSOR * gpu.multiprocessors // (outer * inner)
    parts = 1 << max(1, min(room, length)).bit_length() - 1
    dx = empty(gpu, x_dims, kFloat32)
    gpu.fill(dx, 0)
    gpu.kernels.add_in_order(
        outer * parts * inner, _as(dy, kFloat32).as_row_major(), indices, dx,
        outer, indices.size, length, inner, parts,
    )  # fmt: skip
    return _as(dx, dy.dtype)


def put(gpu: CupyBackend, x: Raw, positions: Raw, values: Raw | None) -> Raw:
    if values is not None and values.size and environment.deterministic():
        # Then all who write to one position write the same value.
        last = empty(gpu, (x.size,), kInt)
        gpu.fill(last, 0)
        gpu.kernels.find_last(positions.size, positions, last, positions.size)
        values = gpu.take(values, gpu.take(last, positions, 0), 0)
    return ArrayBackend.put(gpu, x, positions, values)


def _as(x: Raw, dtype: int) -> Raw:
    return x if x.dtype == dtype else x.AsType(dtype)
