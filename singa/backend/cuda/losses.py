"""Softmax cross-entropy on a GPU: the launches of loss.cu and class_loss.cu."""

import math
import struct

from singa._core.driver import BLOCK_THREADS
from singa._core.operands import either, published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kBFloat16, kFloat16, kFloat32, kInt
from singa.backend.array import ArrayBackend
from singa.backend.cuda import grids
from singa.backend.cuda.kernels import Variant
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Weighing

_MOST_CLASSES_OF_WARP = 2048  # A vocabulary's row is faster with a whole block.


def softmax_cross_entropy(gpu: CupyBackend, x: Raw, target: Raw) -> tuple[Raw, Raw]:
    if not x.size:
        return ArrayBackend.softmax_cross_entropy(gpu, x, target)
    if x.dtype == kFloat16:  # The plain version would wait for its check of the labels.
        loss, dx = gpu.softmax_cross_entropy(x.AsType(kFloat32), target)
        return loss.AsType(kFloat16), dx.AsType(kFloat16)
    rows, classes = x.dims
    if classes > _MOST_CLASSES_OF_WARP and target.size == rows:
        return weighted_softmax_cross_entropy(gpu, x, target, Weighing())
    gpu.report_errors()
    target = target.AsType(kFloat32) if target.dtype == kFloat16 else target
    loss, dx, threads = gpu.result((1,)), gpu.result(x.dims), rows * grids.WARP
    partials = gpu.scratch(4 * -(-threads // BLOCK_THREADS))
    gpu.kernels.softmax_cross_entropy(
        threads, x.as_row_major(), target.as_row_major(), loss, dx, partials.ptr,
        gpu.complaint_address, rows, classes, target.size != rows, target.dtype != kInt,
    )  # fmt: skip
    return loss, dx


def weighted_softmax_cross_entropy(
    gpu: CupyBackend, x: Raw, target: Raw, how: Weighing
) -> tuple[Raw, Raw]:
    """In mixed precision the gradient of many classes is rounded, as their product would do."""
    rows, classes = x.dims
    if not x.size or target.size != rows:
        return ArrayBackend.weighted_softmax_cross_entropy(gpu, x, target, how)
    if x.dtype == kFloat16:
        loss, dx = weighted_softmax_cross_entropy(gpu, x.AsType(kFloat32), target, how)
        return loss.AsType(kFloat16), dx.AsType(kFloat16)
    gpu.report_errors()
    labels = (target.AsType(kFloat32) if target.dtype == kFloat16 else target).as_row_major()
    ignored = math.nan if how.ignore_index is None else how.ignore_index
    settings = struct.pack("d3if", ignored, rows, classes, labels.dtype != kInt, how.smoothing)
    variant = Variant.dividing(classes, classes > _MOST_CLASSES_OF_WARP and gpu.mixed)
    kernels, totals, loss = gpu.kernels_for[variant], gpu.result((2,)), gpu.result((1,))
    kernels.weigh_labels(
        BLOCK_THREADS, labels, how.weights, totals, gpu.complaint_address, settings
    )
    dx = gpu.result(x.dims, kBFloat16 if variant.bf16 else kFloat32)
    partials = gpu.scratch(4 * rows)
    kernels.class_loss(
        rows * BLOCK_THREADS, *either(x.as_row_major(), variant.bf16), labels, how.weights, totals,
        loss, dx, partials.ptr, settings,
    )  # fmt: skip
    return loss, published(dx)
