"""A GPU's tuned operations: cuDNN, cuBLAS and our own kernels."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from singa._core import channels, cublas, cudnn
from singa._core.convolution import Passes
from singa._core.driver import BLOCK_THREADS
from singa._core.recipes import Flow
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kFloat16, kFloat32, kInt, result_for, tunable
from singa.backend.cuda import grids, stem
from singa.backend.cuda.channels import CudaChannels
from singa.backend.cuda.deterministic import CudaOrdered
from singa.backend.cuda.elementwise import AMPERE
from singa.backend.cuda.pooling import CudaPooling
from singa.backend.cuda.updates import CudaUpdates
from singa.backend.fusion import Fusion
from singa.backend.settings import Shape, Window
from singa.errors import DeviceError

if TYPE_CHECKING:
    from singa.device import Device

_EXTRA = "install singa's `cuda12` or `cuda13` extra"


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


class UnfusedCudaBackend(CudaChannels, CudaPooling, CudaOrdered):
    @cached_property
    def _cublas(self) -> cublas.Handle:
        cublas.load(library_path("cublas"))
        return cublas.Handle(self.context, self.allocate)

    @cached_property
    def cudnn(self) -> cudnn.Handle:
        cudnn.load(library_path("cudnn"))
        return cudnn.Handle(self.context, self.scratch)

    def matmul(self, a: Raw, b: Raw, out: Raw | None = None) -> Raw:
        if not (len(a.dims) == len(b.dims) == 2 and tunable(a, b)):
            return super().matmul(a, b, out)
        out = result_for(self, (a.dims[0], b.dims[1]), kFloat32, out)
        if self.mixed:
            a, b = a.as_bf16(), b.as_bf16()
        self._cublas.matmul(a, b, out)
        return out

    def full_precision_matmul(self, a: Raw, b: Raw) -> Raw:
        if not (len(a.dims) == len(b.dims) == 2 and tunable(a, b)):
            return super().full_precision_matmul(a, b)
        out = self.result((a.dims[0], b.dims[1]))
        self._cublas.matmul(a, b, out)  # Unlike CuPy's product, it can be captured.
        return out

    def conv2d(self, x: Raw, w: Raw, bias: Raw | None, window: Window) -> Raw:
        passes = tunable(x, w, bias) and _passes(self, x.dims, w.dims, window, self.precision)
        if not passes:
            return super().conv2d(x, w, bias, window)
        y = passes.forward(x, w)
        return y if bias is None else self.add_bias(y, bias)

    def conv2d_input_grad(self, dy: Raw, w: Raw, x_dims: Shape, window: Window) -> Raw:
        passes = tunable(dy, w) and _passes(self, x_dims, w.dims, window, self.precision)
        if not passes:
            return super().conv2d_input_grad(dy, w, x_dims, window)
        return passes.input_grad(dy, w)

    def conv2d_weight_grad(
        self, dy: Raw, x: Raw, w_dims: Shape, window: Window, out: Raw | None = None
    ) -> Raw:
        passes = tunable(dy, x) and _passes(self, x.dims, w_dims, window, self.precision)
        if not passes:
            return super().conv2d_weight_grad(dy, x, w_dims, window, out)
        return passes.weight_grad(dy, x, out)

    def softmax_cross_entropy(self, x: Raw, target: Raw) -> tuple[Raw, Raw]:
        if not x.size:
            return super().softmax_cross_entropy(x, target)
        if x.dtype == kFloat16:  # The plain version would wait for its check of the labels.
            loss, dx = self.softmax_cross_entropy(x.AsType(kFloat32), target)
            return loss.AsType(kFloat16), dx.AsType(kFloat16)
        self._raise_complaint()
        rows, classes = x.dims
        target = target.AsType(kFloat32) if target.dtype == kFloat16 else target
        loss, dx, threads = self.result((1,)), self.result(x.dims), rows * grids.WARP
        partials = self.scratch(4 * -(-threads // BLOCK_THREADS))
        self.kernels.softmax_cross_entropy(
            threads, x.as_row_major(), target.as_row_major(), loss, dx, partials.ptr,
            self._complaint_memory.ptr, rows, classes, target.size != rows, target.dtype != kInt,
        )  # fmt: skip
        return loss, dx


class CudaBackend(Fusion, UnfusedCudaBackend):
    def __init__(self, device: Device) -> None:
        super().__init__(device, _cupy())

    @cached_property
    def updates(self) -> CudaUpdates:
        return CudaUpdates(self)

    affine = staticmethod(channels.affine)
    flow_through_norm = staticmethod(channels.norm_grad)
    flow_sum = staticmethod(channels.bias_grad)

    def flow(self, recipe: Flow) -> Raw:
        bf16 = len(recipe.dims) == 4 and self.mixed
        return self.gated_sum(recipe.first, recipe.second, recipe.gate, bf16)


@lru_cache(maxsize=1024)
def _passes(
    backend: UnfusedCudaBackend, x_dims: Shape, w_dims: Shape, window: Window, precision: str
) -> Passes | None:
    """None if the padding is not symmetric, which not all of cuDNN's engines take."""
    if window.padding[0::2] != window.padding[1::2]:
        return None
    # The stem's form has more products, so it pays only on tensor cores.
    if stem.suits(x_dims, w_dims, window) and precision != "fp32" and backend.capability >= AMPERE:
        return stem.StemPasses(backend, x_dims, w_dims, window)
    return Passes(backend, x_dims, w_dims, window)
