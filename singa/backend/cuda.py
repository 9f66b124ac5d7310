"""A GPU's tuned operations: cuDNN, cuBLAS and our own kernels."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from singa._core import cublas, cudnn
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32, kInt
from singa.backend import grids
from singa.backend.array import tunable
from singa.backend.cuda_updates import CudaUpdates
from singa.backend.gpu import CupyBackend
from singa.backend.kernels import Kernels
from singa.backend.settings import Shape, Window
from singa.errors import DeviceError

if TYPE_CHECKING:
    from singa.device import Device

_EXTRA = "install singa's `cuda12` or `cuda13` extra"
_FOLD = 64  # Rows that one thread sums.
_SYMBOLS = {"add": ord("+"), "subtract": ord("-"), "multiply": ord("*"), "divide": ord("/")}
_WARP = 32

_convolution = lru_cache(maxsize=1024)(cudnn.Convolution)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        raise DeviceError(f"CuPy {cause}; {_EXTRA}") from None
    return cupy


def count_gpus() -> int:
    """At least one; otherwise an error that gives the cause."""
    runtime = _cupy().cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        forked = "cudaErrorInitializationError" in str(error)
        hint = " (did this process's parent use CUDA before it forked?)" if forked else ""
        raise DeviceError(f"{error}{hint}") from None
    if not count:
        raise DeviceError("CUDA sees no device")
    return count


def library_path(name: str) -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cannot find NVIDIA's {name} library; {_EXTRA}") from error


class CudaBackend(CupyBackend):
    def __init__(self, device: Device) -> None:
        super().__init__(device, _cupy())
        self.kernels = Kernels(self.xp, self.context)
        self._tickets: Raw | None = None

    @cached_property
    def updates(self) -> CudaUpdates:
        return CudaUpdates(self)

    @cached_property
    def _cublas(self) -> cublas.Handle:
        cublas.load(library_path("cublas"))
        return cublas.Handle(self.context)

    @cached_property
    def _cudnn(self) -> cudnn.Handle:
        cudnn.load(library_path("cudnn"))
        return cudnn.Handle(self.context)

    def copy(self, target: Raw, source: Raw) -> None:
        words = target.dtype == source.dtype != kFloat16
        if words and _in_step(target, source):
            self.kernels.copy_alike(grids.packs(target), source, target, target.size)
        elif words and len(target.dims) <= 4 and source.storage is not target.storage:
            walk = grids.walk(target.dims, target.strides, source.strides)
            self.kernels.copy(target.size, source, target, target.size, walk)
        else:
            super().copy(target, source)

    def fill(self, target: Raw, value: float) -> None:
        if not tunable(target):
            return super().fill(target, value)
        self.kernels.fill(target.size, target, target.size, value)

    def binary(
        self, name: str, left: Raw | float, right: Raw | float, dims: Shape, out: Raw | None
    ) -> Raw:
        a, b = (each if isinstance(each, Raw) else None for each in (left, right))
        first = a or b
        if name in _SYMBOLS and tunable(a, b, out) and first and first.dims == dims:
            out = out or first.empty_like()
            if _in_step(out, first) and _in_step(out, b or first):
                number = 0 if a and b else right if a else left
                self.kernels.binary(grids.packs(out), _SYMBOLS[name], a, b, number, out, out.size)
                return out
        return super().binary(name, left, right, dims, out)

    def relu(self, x: Raw) -> Raw:
        if not tunable(x):
            return super().relu(x)
        y = x.empty_like()
        self.kernels.relu(grids.packs(x), x, y, x.size)
        return y

    def relu_grad(self, dy: Raw, y: Raw) -> Raw:
        if not tunable(dy, y):
            return super().relu_grad(dy, y)
        dx = y.empty_like()
        self.kernels.relu_grad(grids.packs(y), dy.with_strides(y.strides), y, dx, y.size)
        return dx

    def matmul(self, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
        if not (len(a.dims) == len(b.dims) == 2 and tunable(a, b)):
            return super().matmul(a, b, out)
        out = self.result((a.dims[0], b.dims[1]), out=out)
        self._cublas.matmul(a, b, out)
        return out

    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        if not tunable(x, bias):
            return super().add_bias(x, bias)
        y = self.result(x.dims)
        self.kernels.add_bias(x.size, x.as_channels_last(), bias, y, x.size, bias.size)
        return y

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        if not tunable(x):
            return super().channel_sum(x, out)
        channels, x = x.dims[1], x.as_channels_last()
        while True:
            rows = -(-x.size // (channels * _FOLD))
            folded = self.result((rows * channels,), out=out)
            self.kernels.fold(folded.size, x, folded, x.size, folded.size)
            if rows == 1:
                return folded
            x = folded

    def conv2d(self, x: Raw, w: Raw, bias: Raw | None, window: Window) -> Raw:
        if not (tunable(x, w, bias) and _symmetric(window)):
            return super().conv2d(x, w, bias, window)
        y = self.result(window.output_shape(x.dims, w.dims[0]))
        self._convolve(cudnn.FORWARD, x, w, y, window)
        if bias is not None:
            self.kernels.add_bias(y.size, y, bias, y, y.size, bias.size)
        return y

    def conv2d_input_grad(self, dy: Raw, w: Raw, x_dims: Shape, window: Window) -> Raw:
        if not (tunable(dy, w) and _symmetric(window)):
            return super().conv2d_input_grad(dy, w, x_dims, window)
        dx = self.result(x_dims)
        self._convolve(cudnn.INPUT_GRAD, dx, w, dy, window)
        return dx

    def conv2d_weight_grad(
        self, dy: Raw, x: Raw, w_dims: Shape, window: Window, out: Raw | None = None
    ) -> Raw:
        if not (tunable(dy, x) and _symmetric(window)):
            return super().conv2d_weight_grad(dy, x, w_dims, window, out)
        dw = self.result(w_dims, out=out if out and _aligned(out) else None)
        self._convolve(cudnn.WEIGHT_GRAD, x, dw, dy, window)
        return dw

    def _convolve(self, direction: int, x: Raw, w: Raw, y: Raw, window: Window) -> None:
        tf32 = self.precision != "fp32"
        plan = _convolution(self._cudnn, direction, x.dims, w.dims, y.dims, window, tf32)
        x, w, y = _packed(x), _packed(w), _packed(y)
        workspace = self.allocate(plan.workspace_size)  # Whoever gets it next is queued behind.
        plan(x, w, y, workspace.ptr)

    def max_pool(self, x: Raw, window: Window) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().max_pool(x, window)
        dims = window.output_shape(x.dims, x.dims[1])
        y, winners = self.result(dims), self.result(dims, kInt)
        pooling = grids.pooling(x.dims, window)
        self.kernels.max_pool(y.size, x.as_channels_last(), y, winners, y.size, pooling)
        return y, winners

    def max_pool_grad(self, dy: Raw, winners: Raw, x_dims: Shape, window: Window) -> Raw:
        if not tunable(dy):
            return super().max_pool_grad(dy, winners, x_dims, window)
        dx, pooling = self.result(x_dims), grids.pooling(x_dims, window)
        self.kernels.max_pool_grad(dx.size, dy.as_channels_last(), winners, dx, dx.size, pooling)
        return dx

    def avg_pool(self, x: Raw, window: Window) -> Raw:
        if not tunable(x):
            return super().avg_pool(x, window)
        y = self.result(window.output_shape(x.dims, x.dims[1]))
        self.kernels.avg_pool(
            y.size, x.as_channels_last(), y, y.size, grids.pooling(x.dims, window)
        )
        return y

    def avg_pool_grad(self, dy: Raw, x_dims: Shape, window: Window) -> Raw:
        if not tunable(dy):
            return super().avg_pool_grad(dy, x_dims, window)
        dx, pooling = self.result(x_dims), grids.pooling(x_dims, window)
        self.kernels.avg_pool_grad(dx.size, dy.as_channels_last(), dx, dx.size, pooling)
        return dx

    def channel_moments(self, x: Raw) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().channel_moments(x)
        grid = grids.by_channel(x.dims, self.multiprocessors)
        mean, variance = self.result((x.dims[1],)), self.result((x.dims[1],))
        self.kernels.channel_moments(*grid.launch, _packed(x), mean, variance, *self._scratch(grid))
        return mean, variance

    def track(self, running: Raw, batch: Raw, keep: float, gain: float) -> None:
        if not tunable(running, batch):
            return super().track(running, batch, keep, gain)
        self.kernels.blend(grids.packs(running), running, batch, running.size, keep, gain)

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        if not tunable(x, mean, variance, scale, bias):
            return super().batch_norm(x, mean, variance, scale, bias, epsilon)
        grid, y = grids.by_channel(x.dims, self.multiprocessors), self.result(x.dims)
        self.kernels.batch_norm(*grid.launch, _packed(x), mean, variance, scale, bias, epsilon, y)
        return y

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float
    ) -> tuple[Raw, Raw, Raw]:
        if not tunable(dy, x, mean, variance, scale):
            return super().batch_norm_grad(dy, x, mean, variance, scale, epsilon)
        grid = grids.by_channel(x.dims, self.multiprocessors)
        inputs = *grid.launch, _packed(dy), _packed(x), mean, variance
        dx, dscale, dbias = (self.result(dims) for dims in (x.dims, x.dims[1:2], x.dims[1:2]))
        self.kernels.batch_norm_parameter_grad(
            *inputs, epsilon, dscale, dbias, *self._scratch(grid)
        )
        self.kernels.batch_norm_input_grad(*inputs, scale, epsilon, dscale, dbias, dx)
        return dx, dscale, dbias

    def _scratch(self, grid: grids.ByChannel) -> tuple[Raw, Raw]:
        """A reduction's partial sums, and its tickets, which it leaves at zero for the next."""
        if self._tickets is None or self._tickets.size < grid.tiles:
            self._tickets = self.result((grid.tiles,))
            self.fill(self._tickets, 0)
        return self.result((grid.partial_sums,)), self._tickets

    def softmax_cross_entropy(self, x: Raw, target: Raw) -> tuple[Raw, Raw]:
        if not x.size:
            return super().softmax_cross_entropy(x, target)
        if x.dtype == kFloat16:  # The plain version would wait for its check of the labels.
            loss, dx = self.softmax_cross_entropy(x.AsType(kFloat32), target)
            return loss.AsType(kFloat16), dx.AsType(kFloat16)
        self._raise_complaint()
        rows, classes = x.dims
        target = target.AsType(kFloat32) if target.dtype == kFloat16 else target
        losses, dx = self.result((rows, 1)), self.result(x.dims)
        self.kernels.softmax_cross_entropy(
            rows * _WARP, x.as_row_major(), target.as_row_major(), losses, dx,
            self._complaint_memory.ptr, rows, classes, target.size != rows, target.dtype != kInt,
        )  # fmt: skip
        return self.channel_sum(losses), dx


def _in_step(target: Raw, source: Raw) -> bool:
    """Whether a thread may write an element of `target` from the same place in `source`."""
    clear = source.storage is not target.storage or source.offset == target.offset
    return clear and source.dims == target.dims and source.has_strides(target.strides)


def _aligned(x: Raw) -> bool:
    """To 16 bytes. An allocation is, but a window on one may not be."""
    return x.offset % grids.PACK == 0


def _packed(x: Raw) -> Raw:
    """Channels-last and aligned; a copy if need be."""
    x = x.as_channels_last()
    return x if _aligned(x) else x.Clone()


def _symmetric(window: Window) -> bool:
    """Not all of cuDNN's engines take other padding."""
    return window.padding[0::2] == window.padding[1::2]
