"""The host: plain NumPy, and over it oneDNN and our compiled loops."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import warnings
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core import batchnorm, dnnl, loops, pooling, products
from singa._core.memory import HostBlock
from singa._core.recipes import Affine, Norm
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32, kInt, tunable
from singa._runtime import environment
from singa._runtime.cores import threads
from singa.backend.array import ArrayBackend
from singa.backend.base import in_step
from singa.backend.cpu.convolution import convolve
from singa.backend.cpu.float16 import Float16
from singa.backend.cpu.products import SMALL_PRODUCT, multiply_batches, multiply_matrices
from singa.backend.cpu.transformer import CpuTransformer
from singa.backend.cpu.updates import CpuUpdates
from singa.backend.fusion import Fusion
from singa.backend.settings import OutPair, Shape, Weighing, Window
from singa.errors import DeviceError


@cache
def has_dnnl() -> bool:
    """Load oneDNN, which exists as a wheel for Linux on x86-64 only."""
    if chosen := environment.onednn():
        try:
            dnnl.load(chosen)
        except DeviceError as error:
            raise DeviceError(f"{error}. SINGA_ONEDNN must be a oneDNN 3 for OpenMP") from None
        return True
    from importlib import metadata  # Slow to import.

    try:
        files = metadata.files("onednn-cpu-gomp") or []
        found = [file.locate() for file in files if file.name == "libdnnl.so.3"]
    except metadata.PackageNotFoundError:
        found = []
    try:
        dnnl.load(next(filter(os.path.exists, found), "libdnnl.so.3"))
    except DeviceError as error:
        if sys.platform == "linux" and platform.machine() == "x86_64":
            warnings.warn(
                f"{error}. Convolutions will run in NumPy, several times slower. oneDNN is the"
                " pip package onednn-cpu-gomp, and needs the system's libgomp.",
                stacklevel=1,
            )
        return False
    return True


def _end_openmp_threads() -> None:
    """A child forked while libgomp has threads hangs at its first parallel loop."""
    omp_pause_soft = 1
    with suppress(OSError, AttributeError):  # Not loaded, so it has none.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(omp_pause_soft)


os.register_at_fork(before=_end_openmp_threads)


class NumpyBackend(ArrayBackend):
    xp = np
    allocate = HostBlock

    def view(self, owner: Any, offset: int, shape: Shape, strides: Shape | None, dtype: Any) -> Any:
        return np.ndarray(shape, dtype, owner, offset, strides)

    def upload(self, target: Raw, array: NDArray[Any]) -> None:
        target.write()[...] = array

    def download(self, source: Raw) -> NDArray[Any]:
        return np.array(source.read(), order="C")

    def synchronize(self) -> None:
        """Host operations have finished when they return."""


def _or_number(x: Raw, other: Raw, dims: Shape) -> Raw | float:
    """`record()` turns a number into a tensor, and the loops do not broadcast."""
    is_number = x.size == 1 < other.size and other.dims == dims and tunable(x, other)
    return x.read().item() if is_number else x


class UnfusedCpuBackend(CpuTransformer, Float16, NumpyBackend):
    @cached_property
    def updates(self) -> CpuUpdates:
        return CpuUpdates(self)

    def copy(self, target: Raw, source: Raw) -> None:
        apart = source.storage is not target.storage or source.offset != target.offset
        if apart and tunable(target, source) and in_step(target, source):
            loops.copy(source, target, threads())
        else:
            super().copy(target, source)

    def convert(self, target: Raw, source: Raw) -> None:
        if source.dtype == kFloat32:
            loops.to_bfloat16(source, target, threads())
        else:
            super().convert(target, source)

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        if name in loops.ARITHMETIC and isinstance(left, Raw) and isinstance(right, Raw):
            operands = _or_number(left, right, dims), _or_number(right, left, dims)
            left, right = operands
        tensors = [each for each in (left, right) if isinstance(each, Raw)]
        if name in loops.ARITHMETIC and tunable(out, *tensors) and tensors[0].dims == dims:
            out = out or tensors[0].empty_like()
            if in_step(out, tensors[0]) and in_step(out, tensors[-1]):
                loops.binary(name, left, right, out, threads())
                return out
        return super().binary(name, left, right, dims, out)

    def relu(self, x: Raw) -> Raw:
        if not tunable(x):
            return super().relu(x)
        y = x.empty_like()
        loops.relu(x, y, threads())
        return y

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        if not tunable(dy, y):
            return super().relu_grad(dy, y)
        dx = y.empty_like()
        loops.relu_grad(dy.with_strides(y.strides), y, dx, threads())
        return dx

    def matmul(self, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
        if tunable(a, b) and len(a.dims) == len(b.dims) == 2 and has_dnnl():
            out = self.result((a.dims[0], b.dims[1]), out=out)
            multiply_matrices(a, b, out)
            return out
        return self._large_product(a, b) or super().matmul(a, b, out)

    def full_precision_matmul(self, a: Raw, b: Raw) -> Raw:
        return self._large_product(a, b) or super().full_precision_matmul(a, b)

    def _large_product(self, a: Raw, b: Raw) -> Raw | None:
        """NumPy's would wake the threads of its BLAS, which then spin on the cores of ours."""
        if not tunable(a, b) or min(len(a.dims), len(b.dims)) < 2:
            return None
        if a.dims[-2] * a.dims[-1] * b.dims[-1] < SMALL_PRODUCT and max(a.size, b.size) < 1 << 16:
            return None
        dims = (*np.broadcast_shapes(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1])
        if len(b.dims) == 2 and has_dnnl():
            return self.matmul(a.as_rows(), b).reshaped(dims)
        if not products.VECTOR_WIDTHS:
            return None
        out = empty(self, dims, kFloat32)
        multiply_batches(a, b, out)
        return out

    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        if not tunable(x, bias):
            return super().add_bias(x, bias)
        y = self.result(x.dims)
        loops.add_bias(x.as_channels_last(), bias.as_row_major(), y, threads())
        return y

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        if not tunable(x):
            return super().channel_sum(x, out)
        out = self.result((x.dims[1],), out=out)
        loops.channel_sum(x.as_channels_last(), out, threads())
        return out

    def conv2d(self, x: Raw, w: Raw, bias: Raw | None, window: Window) -> Raw:
        if not (tunable(x, w, bias) and has_dnnl()):
            return super().conv2d(x, w, bias, window)
        y = self.result(window.output_shape(x.dims, w.dims[0]))
        convolve(dnnl.FORWARD, x, w, y, window, self.precision, bias and bias.as_row_major())
        return y

    def conv2d_input_grad(self, dy: Raw, w: Raw, x_dims: Shape, window: Window) -> Raw:
        if not (tunable(dy, w) and has_dnnl()):
            return super().conv2d_input_grad(dy, w, x_dims, window)
        dx = self.result(x_dims)
        convolve(dnnl.INPUT_GRAD, dx, w, dy, window, self.precision)
        return dx

    def conv2d_weight_grad(
        self, dy: Raw, x: Raw, w_dims: Shape, window: Window, out: Raw | None = None
    ) -> Raw:
        if not (tunable(dy, x) and has_dnnl()):
            return super().conv2d_weight_grad(dy, x, w_dims, window, out)
        dw = self.result(w_dims, out=out)
        convolve(dnnl.WEIGHT_GRAD, x, dw, dy, window, self.precision)
        return dw

    def max_pool(self, x: Raw, window: Window) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().max_pool(x, window)
        dims = window.output_shape(x.dims, x.dims[1])
        y, winners = self.result(dims), self.result(dims, kInt)
        pooling.max_pool(x.as_channels_last(), window, y, winners, threads())
        return y, winners

    def max_pool_grad(self, dy: Raw, winners: Raw, x_dims: Shape, window: Window) -> Raw:
        if not tunable(dy):
            return super().max_pool_grad(dy, winners, x_dims, window)
        dx = self.result(x_dims)
        pooling.max_pool_grad(dy.as_channels_last(), winners, dx, threads())
        return dx

    def avg_pool(self, x: Raw, window: Window) -> Raw:
        if not tunable(x):
            return super().avg_pool(x, window)
        y = self.result(window.output_shape(x.dims, x.dims[1]))
        pooling.avg_pool(x.as_channels_last(), window, y, threads())
        return y

    def avg_pool_grad(self, dy: Raw, x_dims: Shape, window: Window) -> Raw:
        if not tunable(dy):
            return super().avg_pool_grad(dy, x_dims, window)
        dx = self.result(x_dims)
        pooling.avg_pool_grad(dy.as_channels_last(), window, dx, threads())
        return dx

    def channel_moments(self, x: Raw) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().channel_moments(x)
        mean, variance = self.result((x.dims[1],)), self.result((x.dims[1],))
        batchnorm.moments(x.as_channels_last(), mean, variance, threads())
        return mean, variance

    def track(self, running: Raw, batch: Raw, keep: float, gain: float) -> None:
        if tunable(running, batch):
            batchnorm.track(running, batch, keep, gain)
        else:
            super().track(running, batch, keep, gain)

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        if not tunable(x, mean, variance, scale, bias):
            return super().batch_norm(x, mean, variance, scale, bias, epsilon)
        y = self.result(x.dims)
        norm = Norm(mean, variance, scale, epsilon)
        batchnorm.affine(Affine(x.as_channels_last(), norm, bias), y, threads())
        return y

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if not tunable(dy, x, mean, variance, scale):
            return super().batch_norm_grad(dy, x, mean, variance, scale, epsilon)
        norm = Norm(mean, variance, scale, epsilon)
        return self._norm_grad(dy.as_channels_last(), None, None, None, x, norm, out)

    def _norm_grad(
        self, first: Raw, second: Raw | None, signs: batchnorm.Signs | None, kept: Raw | None,
        x: Raw, norm: Norm, out: OutPair,
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        x = x.as_channels_last()
        dx, (dscale, dbias) = x.empty_like(), (self.result((x.dims[1],), out=each) for each in out)
        batchnorm.backward(first, second, signs, kept, x, norm, dx, dscale, dbias, threads())
        return dx, dscale, dbias

    def softmax_cross_entropy(self, x: Raw, target: Raw) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().softmax_cross_entropy(x, target)
        if target.size == x.dims[0]:
            return self.weighted_softmax_cross_entropy(x, target, Weighing())
        dense = target.AsType(kFloat32).as_row_major()
        loss, dx = self.result((1,)), self.result(x.dims)
        self.fill(loss, loops.softmax_cross_entropy(x.as_row_major(), dense, dx, threads()))
        return loss, dx


class CpuBackend(Fusion, UnfusedCpuBackend):
    def affine(self, recipe: Affine) -> Raw:
        y = self.result(recipe.dims)
        y.storage.signs = batchnorm.affine(recipe, y, threads())
        return y

    def flow_through_norm(self, dy: Raw, x: Raw, norm: Norm, out: OutPair) -> tuple[Raw, Raw, Raw]:
        flow = dy.recipe
        first, second, gate = flow.first, flow.second, flow.gate
        signs = gate and gate.storage.signs
        if gate and (signs is None or signs.dims != x.dims):
            return super().flow_through_norm(dy, x, norm, out)
        kept = self.result(x.dims) if second or signs.forked else None
        gradients = self._norm_grad(first, second, signs, kept, x, norm, out)
        if kept:
            dy.storage.fulfil(kept.storage)
        return gradients

    def flow_sum(self, dy: Raw, out: Raw | None) -> Raw:
        flow = dy.recipe
        if flow.second or not flow.gate:
            return super().flow_sum(dy, out)
        masked, out = self.result(dy.dims), self.result((dy.dims[1],), out=out)
        loops.channel_sum(flow.first, out, threads(), flow.gate, masked)
        dy.storage.fulfil(masked.storage)
        return out
