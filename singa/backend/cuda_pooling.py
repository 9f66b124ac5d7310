"""Pooling on a GPU: the launches of pooling.cu."""

import math

from singa._core.operands import activation, packed, published
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32, kInt, tunable
from singa.backend import grids
from singa.backend.cuda_elements import CudaElements
from singa.backend.kernels import Kernels
from singa.backend.settings import Shape, Window


class CudaPooling(CudaElements):
    def max_pool(self, x: Raw, window: Window) -> tuple[Raw, Raw]:
        """The winners are packed, and only for `max_pool_grad` to read."""
        if not x.size:
            return super().max_pool(x, window)
        if x.dtype == kFloat16:  # The plain gradient would scatter, in no fixed order.
            y, winners = self.max_pool(x.AsType(kFloat32), window)
            return y.AsType(kFloat16), winners
        dims = window.output_shape(x.dims, x.dims[1])
        winners = self.result((-(-math.prod(dims) * grids.winner_bytes(window) // 4),), kInt)
        y, count, kernels, narrow = self._prepare(dims)
        pooling = grids.pooling(x.dims, window)
        kernels.max_pool(count, packed(x, narrow), y, winners, count, pooling)
        return published(y), winners

    def max_pool_grad(self, dy: Raw, winners: Raw, x_dims: Shape, window: Window) -> Raw:
        if not math.prod(x_dims):
            return super().max_pool_grad(dy, winners, x_dims, window)
        if dy.dtype != kFloat32:
            return self.max_pool_grad(dy.AsType(kFloat32), winners, x_dims, window).AsType(dy.dtype)
        dx, count, kernels, narrow = self._prepare(x_dims)
        pooling = grids.pooling(x_dims, window)
        kernels.max_pool_grad(count, packed(dy, narrow), winners, dx, count, pooling)
        return published(dx)

    def avg_pool(self, x: Raw, window: Window) -> Raw:
        if not tunable(x):
            return super().avg_pool(x, window)
        y, count, kernels, narrow = self._prepare(window.output_shape(x.dims, x.dims[1]))
        kernels.avg_pool(count, packed(x, narrow), y, count, grids.pooling(x.dims, window))
        return published(y)

    def avg_pool_grad(self, dy: Raw, x_dims: Shape, window: Window) -> Raw:
        if not tunable(dy):
            return super().avg_pool_grad(dy, x_dims, window)
        dx, count, kernels, narrow = self._prepare(x_dims)
        kernels.avg_pool_grad(count, packed(dy, narrow), dx, count, grids.pooling(x_dims, window))
        return published(dx)

    def _prepare(self, dims: Shape) -> tuple[Raw, int, Kernels, bool]:
        """A result, its threads, their kernels, and whether these read bfloat16."""
        narrow, width = variant = self.variant_for(dims)
        result = activation(self, dims, narrow)
        return result, result.size // width, self.kernels_for[variant], narrow
