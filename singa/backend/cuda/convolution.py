"""Convolutions on a GPU, by cuDNN."""

from functools import lru_cache

from singa._core.convolution import Passes
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda import stem
from singa.backend.cuda.memory import AMPERE, CupyBackend
from singa.backend.settings import Shape, Window


def conv2d(gpu: CupyBackend, x: Raw, w: Raw, bias: Raw | None, window: Window) -> Raw:
    passes = tunable(x, w, bias) and _passes(gpu, x.dims, w.dims, window, gpu.precision)
    if not passes:
        return ArrayBackend.conv2d(gpu, x, w, bias, window)
    y = passes.forward(x, w)
    return y if bias is None else gpu.add_bias(y, bias)


def conv2d_input_grad(gpu: CupyBackend, dy: Raw, w: Raw, x_dims: Shape, window: Window) -> Raw:
    passes = tunable(dy, w) and _passes(gpu, x_dims, w.dims, window, gpu.precision)
    if not passes:
        return ArrayBackend.conv2d_input_grad(gpu, dy, w, x_dims, window)
    return passes.input_grad(dy, w)


def conv2d_weight_grad(
    gpu: CupyBackend, dy: Raw, x: Raw, w_dims: Shape, window: Window, out: Raw | None = None
) -> Raw:
    passes = tunable(dy, x) and _passes(gpu, x.dims, w_dims, window, gpu.precision)
    if not passes:
        return ArrayBackend.conv2d_weight_grad(gpu, dy, x, w_dims, window, out)
    return passes.weight_grad(dy, x, out)


@lru_cache(maxsize=1024)
def _passes(
    gpu: CupyBackend, x_dims: Shape, w_dims: Shape, window: Window, precision: str
) -> Passes | None:
    """None if the padding is not symmetric, which not all of cuDNN's engines take."""
    if window.padding[0::2] != window.padding[1::2]:
        return None
    # The stem's form has more products, so it pays only on tensor cores.
    if stem.suits(x_dims, w_dims, window) and precision != "fp32" and gpu.capability >= AMPERE:
        return stem.StemPasses(gpu, x_dims, w_dims, window)
    return Passes(gpu, x_dims, w_dims, window)
