"""Softmax cross-entropy on a GPU."""

from singa._core.driver import BLOCK_THREADS
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32, kInt
from singa.backend.array import ArrayBackend
from singa.backend.cuda import grids
from singa.backend.cuda.memory import CupyBackend


def softmax_cross_entropy(gpu: CupyBackend, x: Raw, target: Raw) -> tuple[Raw, Raw]:
    if not x.size:
        return ArrayBackend.softmax_cross_entropy(gpu, x, target)
    if x.dtype == kFloat16:  # The plain version would wait for its check of the labels.
        loss, dx = gpu.softmax_cross_entropy(x.AsType(kFloat32), target)
        return loss.AsType(kFloat16), dx.AsType(kFloat16)
    gpu.report_errors()
    rows, classes = x.dims
    target = target.AsType(kFloat32) if target.dtype == kFloat16 else target
    loss, dx, threads = gpu.result((1,)), gpu.result(x.dims), rows * grids.WARP
    partials = gpu.scratch(4 * -(-threads // BLOCK_THREADS))
    gpu.kernels.softmax_cross_entropy(
        threads, x.as_row_major(), target.as_row_major(), loss, dx, partials.ptr,
        gpu.complaint_address, rows, classes, target.size != rows, target.dtype != kInt,
    )  # fmt: skip
    return loss, dx
