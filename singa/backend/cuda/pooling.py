"""Pooling on a GPU: the launches of pooling.cu."""

import math
import struct
from functools import lru_cache

from singa._core.operands import activation, packed, published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat16, kFloat32, kInt, tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape, Window


class _Launches:
    """What the shapes decide. A thread takes one access of the tensor that its kernel writes."""

    def __init__(self, backend: CupyBackend, x_dims: Shape, window: Window, _: str) -> None:
        """The last argument is the backend's precision, for the cache to tell apart."""
        self.bf16, width = variant = backend.variant_for(x_dims)
        self.kernels = backend.kernels_for[variant]
        self.y_dims = y_dims = window.output_shape(x_dims, x_dims[1])
        self.x_threads, self.y_threads = math.prod(x_dims) // width, math.prod(y_dims) // width
        # Max pooling remembers a cell of its window by a byte where that is enough.
        winner_bytes = 1 if math.prod(window.kernel) <= 256 else 4
        self.winners_dims = (-(-math.prod(y_dims) * winner_bytes // 4),)
        sizes = *x_dims[1:], *y_dims[2:], *window.kernel, *window.stride, *window.padding[0::2]
        self.pooling = struct.pack("11i", *sizes)  # The Pooling of pooling.cu.


_plan = lru_cache(maxsize=1024)(_Launches)


def max_pool(gpu: CupyBackend, x: Raw, window: Window) -> tuple[Raw, Raw]:
    """The winners are packed, and only for `max_pool_grad` to read."""
    if not x.size:
        return ArrayBackend.max_pool(gpu, x, window)
    if x.dtype == kFloat16:  # The plain gradient would scatter, in no fixed order.
        y, winners = gpu.max_pool(x.AsType(kFloat32), window)
        return y.AsType(kFloat16), winners
    plan = _plan(gpu, x.dims, window, gpu.precision)
    winners, count = empty(gpu, plan.winners_dims, kInt), plan.y_threads
    y = activation(gpu, plan.y_dims, plan.bf16)
    plan.kernels.max_pool(count, packed(x, plan.bf16), y, winners, count, plan.pooling)
    return published(y), winners


def max_pool_grad(gpu: CupyBackend, dy: Raw, winners: Raw, x_dims: Shape, window: Window) -> Raw:
    if 0 in x_dims:
        return ArrayBackend.max_pool_grad(gpu, dy, winners, x_dims, window)
    if dy.dtype != kFloat32:
        return gpu.max_pool_grad(dy.AsType(kFloat32), winners, x_dims, window).AsType(dy.dtype)
    plan = _plan(gpu, x_dims, window, gpu.precision)
    dx, count = activation(gpu, x_dims, plan.bf16), plan.x_threads
    plan.kernels.max_pool_grad(count, packed(dy, plan.bf16), winners, dx, count, plan.pooling)
    return published(dx)


def avg_pool(gpu: CupyBackend, x: Raw, window: Window) -> Raw:
    if not tunable(x):
        return ArrayBackend.avg_pool(gpu, x, window)
    plan = _plan(gpu, x.dims, window, gpu.precision)
    y, count = activation(gpu, plan.y_dims, plan.bf16), plan.y_threads
    plan.kernels.avg_pool(count, packed(x, plan.bf16), y, count, plan.pooling)
    return published(y)


def avg_pool_grad(gpu: CupyBackend, dy: Raw, x_dims: Shape, window: Window) -> Raw:
    if not tunable(dy):
        return ArrayBackend.avg_pool_grad(gpu, dy, x_dims, window)
    plan = _plan(gpu, x_dims, window, gpu.precision)
    dx, count = activation(gpu, x_dims, plan.bf16), plan.x_threads
    plan.kernels.avg_pool_grad(count, packed(dy, plan.bf16), dx, count, plan.pooling)
    return published(dx)
