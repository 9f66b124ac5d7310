"""Products of matrices on a GPU, by cuBLAS."""

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat32, result_for, tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda.memory import CupyBackend


def matmul(gpu: CupyBackend, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
    if not (len(a.dims) == len(b.dims) == 2 and tunable(a, b)):
        return ArrayBackend.matmul(gpu, a, b, out)
    out = result_for(gpu, (a.dims[0], b.dims[1]), kFloat32, out)
    if gpu.mixed:
        a, b = a.as_bf16(), b.as_bf16()
    gpu.cublas.matmul(a, b, out)
    return out


def full_precision_matmul(gpu: CupyBackend, a: Raw, b: Raw) -> Raw:
    if not (len(a.dims) == len(b.dims) == 2 and tunable(a, b)):
        return ArrayBackend.full_precision_matmul(gpu, a, b)
    out = gpu.result((a.dims[0], b.dims[1]))
    gpu.cublas.matmul(a, b, out)  # Unlike CuPy's product, it can be captured.
    return out
