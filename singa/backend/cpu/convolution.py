"""The three passes of a convolution on the host, each by the way that suits its shape.

The choice follows from the shapes and the CPU, never from timings, so a run can be repeated.
"""

import math
from functools import lru_cache

from singa._core import dnnl, loops, pooling, winograd
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import channels_last, empty, kFloat32
from singa._runtime.cores import threads
from singa.backend.settings import Shape, Window

_plan = lru_cache(maxsize=1024)(dnnl.Convolution)

_PATCHES_AT_ONCE = 1 << 18  # Floats, which then stay in the cache.


def team(multiplications: int) -> int:
    """oneDNN wakes every thread for any work, and on a busy host each wait is a time slice."""
    return threads() if multiplications > 1 << 20 else 1


def convolve(
    direction: int, x: Raw, w: Raw, y: Raw, window: Window, precision: str, bias: Raw | None = None
) -> None:
    """Compute the one of x, w and y that this pass gives. It must be channels-last."""
    x, w, y = x.as_channels_last(), w.as_channels_last(), y.as_channels_last()
    workers = team(y.size * w.size // w.dims[0])
    if window.dilation != (1, 1):
        window = _without_idle_dilation(window)
    shapes = x.dims, w.dims, y.dims, window
    dense = x.dims[1] == w.dims[1] and window.dilation == (1, 1)
    bf16 = precision == "bf16" and dnnl.has_bfloat16() and _suits_bfloat16(direction, *shapes)
    if bf16 or not dense:
        _by_dnnl(direction, x, w, y, window, bias, workers, bf16)
        return
    if y.dims[2] * y.dims[3] <= 4:  # oneDNN would spend its time on padding and on the weights.
        dnnl.convolve_by_pixel(direction, x, w, y, window, workers)
    elif precision != "fp32" and _suits_winograd(*shapes):
        _by_winograd(direction, x, w, y, window)
    elif direction == dnnl.INPUT_GRAD and _fills_vectors_badly(*shapes):
        _by_patches(x, w, y, window, workers)
    else:
        _by_dnnl(direction, x, w, y, window, bias, workers, bf16)
        return
    if bias is not None:
        loops.add_bias(y, bias, y, threads())


def _without_idle_dilation(window: Window) -> Window:
    """It means nothing along an axis of one cell, where oneDNN's gradients go wrong with it."""
    (height, width), (down, across) = window.kernel, window.dilation
    return window._replace(dilation=(down if height > 1 else 1, across if width > 1 else 1))


def _suits_bfloat16(direction: int, x: Shape, w: Shape, y: Shape, window: Window) -> bool:
    """For other shapes oneDNN's bfloat16 kernels read memory that they have not written."""
    if direction == dnnl.WEIGHT_GRAD:
        return (
            window.dilation == (1, 1)
            and x[2] >= max(window.padding[:2])
            and x[3] >= window.stride[1]
        )
    summed = w[1] if direction == dnnl.FORWARD else y[1] // (x[1] // w[1])
    return summed % 2 == 0 or summed < 16  # They multiply channels in pairs, and in blocks.


def _by_dnnl(
    direction: int, x: Raw, w: Raw, y: Raw, window: Window, bias: Raw | None, workers: int,
    bf16: bool,
) -> None:  # fmt: skip
    skips_pixels = window.kernel == (1, 1) != window.stride and not any(window.padding)
    if direction == dnnl.WEIGHT_GRAD and skips_pixels and w.dims[1] % 16:
        # oneDNN gathers these pixels too, but overruns its buffer with part of a vector.
        gathered = x.backend.result((*x.dims[:2], *y.dims[2:]))
        gathered.write()[...] = x.read()[:, :, :: window.stride[0], :: window.stride[1]]
        x, window = gathered, Window((1, 1))
    plan = _plan(direction, x.dims, w.dims, y.dims, window, bias is not None, workers, bf16)
    if bf16:  # The plan rounds the weights as it lays them out, and its results are float32.
        x = x if direction == dnnl.INPUT_GRAD else x.as_bf16()
        y = y if direction == dnnl.FORWARD else y.as_bf16()
    plan(x, w, y, bias)


@lru_cache(maxsize=1024)
def _suits_winograd(x: Shape, w: Shape, y: Shape, window: Window) -> bool:
    tiles = y[0] * math.ceil(y[2] / 4) * math.ceil(y[3] / 4)
    return (
        bool(winograd.VECTOR_WIDTHS)
        and (window.kernel, window.stride) == ((3, 3), (1, 1))
        and w[0] % winograd.PANEL == w[1] % winograd.PANEL == 0
        and w[0] * w[1] <= 512 * 1024  # The filters take four times their room.
        and tiles >= 32  # They must repay the transform of the filters.
        and y[0] * y[2] * y[3] >= 8 * tiles  # And be at least half full.
    )


def _by_winograd(direction: int, x: Raw, w: Raw, y: Raw, window: Window) -> None:
    lanes = winograd.VECTOR_WIDTHS[0]
    if direction == dnnl.WEIGHT_GRAD:
        winograd.weight_grad(x, w, y, window, lanes, threads())
    elif direction == dnnl.INPUT_GRAD:
        winograd.convolve(y, w, x, window, True, lanes, threads())
    else:
        winograd.convolve(x, w, y, window, False, lanes, threads())


def _fills_vectors_badly(x: Shape, w: Shape, y: Shape, window: Window) -> bool:
    """oneDNN computes dx in vectors of 16 channels, however few of them there are."""
    patches = y[2] * y[3] * math.prod(w[1:])
    return x[1] / (16 * math.ceil(x[1] / 16)) < 0.7 and patches <= _PATCHES_AT_ONCE


def _by_patches(dx: Raw, w: Raw, dy: Raw, window: Window, workers: int) -> None:
    """The gradient of each output's patch is one product. They are added where they overlap."""
    (batch, outputs, height, width), patch = dy.dims, w.size // w.dims[0]
    filters = w.window(0, (outputs, patch))
    at_once = max(workers, _PATCHES_AT_ONCE // (height * width * patch))
    for first in range(0, batch, at_once):
        count = min(at_once, batch - first)
        rows, dims = count * height * width, (count, *dx.dims[1:])
        patches = empty(dx.backend, (rows, patch), kFloat32)
        gradient = dy.window(first * (dy.size // batch), (rows, outputs))
        dnnl.matmul(gradient, filters, patches, workers)
        images = dx.window(first * (dx.size // batch), dims, channels_last(dims))
        pooling.add_patches(patches, window, dy, images, workers)
