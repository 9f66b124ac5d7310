"""Products of matrices on a GPU, by cuBLAS. Unlike CuPy's, they can be captured."""

import math

import numpy as np

from singa._core.cublas import Matrices
from singa._core.operands import published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kBFloat16, kFloat32, result_for, row_major, tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape


def matmul(gpu: CupyBackend, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
    if not tunable(a, b):
        return ArrayBackend.matmul(gpu, a, b, out)
    if not len(a.dims) == len(b.dims) == 2:
        return _batched(gpu, a, b, gpu.mixed)
    out = result_for(gpu, (a.dims[0], b.dims[1]), kFloat32, out)
    if gpu.precision == "bf16" and gpu.mixed:  # The first test saves a call.
        a, b = a.as_bf16(), b.as_bf16()
    gpu.cublas.matmul(a, b, out)
    return out


def project(gpu: CupyBackend, rows: Raw, w: Raw) -> Raw:
    if not (tunable(rows, w) and gpu.mixed):
        return matmul(gpu, rows, w)
    y = empty(gpu, (rows.dims[0], w.dims[1]), kBFloat16)
    gpu.cublas.matmul(rows.as_bf16(), w.as_bf16(), y)
    return published(y)


def full_precision_matmul(gpu: CupyBackend, a: Raw, b: Raw) -> Raw:
    """As in NumPy, a vector is a row on the left and a column on the right."""
    if not tunable(a, b):
        return ArrayBackend.full_precision_matmul(gpu, a, b)
    if len(b.dims) == 1:
        return full_precision_matmul(gpu, a, b.reshaped((b.size, 1))).reshaped(a.dims[:-1] or (1,))
    if len(a.dims) == 1:
        y = full_precision_matmul(gpu, a.reshaped((1, a.size)), b)
        return y.reshaped((*b.dims[:-2], b.dims[-1]))
    if not len(a.dims) == len(b.dims) == 2:
        return _batched(gpu, a, b, bf16=False)
    out = gpu.result((a.dims[0], b.dims[1]))
    gpu.cublas.matmul(a, b, out)
    return out


def _batched(gpu: CupyBackend, a: Raw, b: Raw, bf16: bool) -> Raw:
    batch = np.broadcast_shapes(a.dims[:-2], b.dims[:-2])
    y = empty(gpu, (*batch, a.dims[-2], b.dims[-1]), kFloat32)
    left, right = (_as_matrices(gpu, each, batch, bf16) for each in (a, b))
    gpu.cublas.multiply(left, right, _as_matrices(gpu, y, batch, bf16=False))
    return y


def _as_matrices(gpu: CupyBackend, x: Raw, batch: Shape, bf16: bool) -> Matrices:
    """One for each place in the batch. It is a copy unless x's are equally far apart, or one."""
    rows, columns = x.dims[-2:]
    is_shared = x.size == rows * columns
    if not is_shared and x.size < math.prod(batch) * rows * columns:
        x = gpu.broadcast(x, (*batch, rows, columns))
    apart = row_major(x.dims)[:-2]
    is_transposed = not x.is_row_major() and x.has_strides((*apart, 1, rows))
    inner = (1, rows) if is_transposed else (columns, 1)
    x = x.with_strides((*apart, *inner))
    dims, step = (math.prod(batch), rows, columns), 0 if is_shared else rows * columns
    return Matrices(x.as_bf16() if bf16 else x, dims, (step, *inner))
