"""TF32 and bfloat16 at each of ResNet-50's shapes, against NumPy in float64.

cuDNN picks its engines by shape, and our reductions their grids, so small tensors do not try what
a real step runs. Every case also has a tiny twin, which the simulator can afford.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pytest
from gpu.comparing import BFLOAT16_ERROR, assert_within, raw, rounded
from support.arrays import normal

from singa import autograd, tensor, zoo
from singa._core.tensor import combine
from singa.backend.cpu.backend import NumpyBackend
from singa.backend.settings import Window
from singa.device import Device

EPSILON = 1e-5
FLOAT32_ERROR = 2.0**-16  # Of long sums, with room for any order.
# Tensor cores may cut both factors to TF32's 11 bits, and those errors have one sign. The three
# roundings to bfloat16, of both factors and the result, are independent.
PRODUCT_ERROR = {"tf32": 2 * 2.0**-10, "bf16": 3**0.5 * BFLOAT16_ERROR}
IMAGE_ERROR = {"tf32": FLOAT32_ERROR, "bf16": BFLOAT16_ERROR}


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    side: int


def convolutions():
    yield Convolution(3, 64, 7, 2, 224)
    channels, side = 64, 56
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        yield Convolution(channels, width, 1, 1, side)
        yield Convolution(width, width, 3, stride, side)
        yield Convolution(channels, 4 * width, 1, stride, side)
        channels, side = 4 * width, side // stride
        yield Convolution(width, channels, 1, 1, side)
        yield Convolution(channels, width, 1, 1, side)
        yield Convolution(width, width, 3, 1, side)


CONVOLUTIONS = sorted(set(convolutions()))
IMAGES = sorted({(each.outputs, each.side // each.stride) for each in CONVOLUTIONS})


class Size(NamedTuple):
    batch: int
    thinning: int
    shrinking: int

    def images(self, channels, side):
        side = max(side // self.shrinking, 2)
        return self.batch, self.channels(channels), side, side

    def channels(self, count):
        return count if count == 3 else max(count // self.thinning, 8)


# The precision varies fastest, so that both share a reference.
both_precisions = pytest.mark.parametrize("precision", PRODUCT_ERROR)
both_sizes = pytest.mark.parametrize(
    "size",
    [
        pytest.param(Size(32, 1, 1), id="real", marks=[pytest.mark.gpu, pytest.mark.real_gpu]),
        pytest.param(Size(2, 64, 14), id="tiny", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture
def backend(gpu, monkeypatch, precision):
    if gpu.backend.capability < 80:
        pytest.skip("this GPU lacks TF32 and bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", precision)
    return gpu.backend


def padded(x, by, value=0):
    return np.pad(x.astype(np.float64), [(0, 0), (0, 0), (by, by), (by, by)], constant_values=value)


def taps(kernel, stride, side):
    """For each cell of a window, the pixels that it visits in a padded image of this side."""
    for row, column in itertools.product(range(kernel), repeat=2):
        rows, columns = (slice(at, at + side, stride) for at in (row, column))
        yield (..., row, column), (..., rows, columns)


def convolved(x, w, dy, stride):
    """y, dx and dw."""
    kernel, side, w, dy = w.shape[-1], x.shape[-1], w.astype(np.float64), dy.astype(np.float64)
    x = padded(x, by := kernel // 2)
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for cell, pixels in taps(kernel, stride, side):
        y += np.einsum("nchw,kc->nkhw", x[pixels], w[cell], optimize=True)
        dx[pixels] += np.einsum("nkhw,kc->nchw", dy, w[cell], optimize=True)
        dw[cell] = np.einsum("nkhw,nchw->kc", dy, x[pixels], optimize=True)
    return y, dx[..., by : by + side, by : by + side], dw


@lru_cache(maxsize=1)
def convolution_case(conv, size):
    x = normal(*size.images(conv.inputs, conv.side))
    w = normal(size.channels(conv.outputs), x.shape[1], conv.kernel, conv.kernel, seed=1)
    side = -(-x.shape[-1] // conv.stride)
    dy = normal(size.batch, len(w), side, side, seed=2)
    return (x, w, dy), convolved(x, w, dy, conv.stride)


@both_precisions
@both_sizes
@pytest.mark.parametrize("conv", CONVOLUTIONS, ids=lambda conv: "-".join(map(str, conv)))
def test_convolution(gpu, backend, conv, size, precision):
    arrays, expected = convolution_case(conv, size)
    x, w, dy = (raw(each, gpu, "whole") for each in arrays)
    window = Window((conv.kernel,) * 2, (conv.stride,) * 2, (conv.kernel // 2,) * 4)
    results = (
        backend.conv2d(x, w, None, window),
        backend.conv2d_input_grad(dy, w, x.dims, window),
        backend.conv2d_weight_grad(dy, x, w.dims, window),
    )
    for name, ours, truth in zip(("y", "dx", "dw"), results, expected, strict=True):
        # A stride may skip pixels, whose gradient is then zero: the others carry all the error.
        used = truth != 0
        assert_within(PRODUCT_ERROR[precision], ours.to_array()[used], truth[used], name)
        assert np.abs(ours.to_array()[~used]).max(initial=0) <= PRODUCT_ERROR[precision], name


@both_precisions
@both_sizes
@pytest.mark.parametrize(("channels", "side"), IMAGES)
def test_batch_norm_add_and_relu(gpu, backend, channels, side, size, precision):
    dims, axes = size.images(channels, side), (0, 2, 3)
    x, residual, dy = (rounded(normal(*dims, seed=seed) + 0.5) for seed in range(3))
    scale, bias = 1 + normal(dims[1]) / 8, normal(dims[1], seed=1) / 8
    our_x, our_residual, our_dy, our_scale, our_bias = (
        raw(each, gpu, "whole") for each in (x, residual, dy, scale, bias)
    )
    moments = backend.channel_moments(our_x)
    y = backend.batch_norm(our_x, *moments, our_scale, our_bias, EPSILON)
    y = backend.relu(combine("add", y, our_residual))
    gated = backend.relu_grad(our_dy, y)
    dx, dscale, dbias = backend.batch_norm_grad(gated, our_x, *moments, our_scale, EPSILON)

    x, scale, bias = x.astype(np.float64), scale[:, None, None], bias[:, None, None]
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    normalised = (x - mean) / np.sqrt(variance + EPSILON)
    assert_within(IMAGE_ERROR[precision], y, (normalised * scale + bias + residual).clip(0), "y")
    dy = dy.astype(np.float64) * (y.to_array() > 0)  # Our side of the kink, which y has checked.
    along, total = (dy * normalised).mean(axes, keepdims=True), dy.mean(axes, keepdims=True)
    expected = (dy - total - normalised * along) * scale / np.sqrt(variance + EPSILON)
    assert_within(IMAGE_ERROR[precision], dx, expected, "dx")
    count = x.size // dims[1]
    sums = {"mean": mean, "variance": variance, "dscale": along * count, "dbias": total * count}
    for name, ours in zip(sums, (*moments, dscale, dbias), strict=True):
        assert_within(FLOAT32_ERROR, ours, sums[name].ravel(), name)


@both_precisions
@both_sizes
def test_max_pooling(gpu, backend, size, precision):
    x, window = rounded(normal(*size.images(64, 112))), Window((3, 3), (2, 2), (1, 1, 1, 1))
    y, winners = backend.max_pool(raw(x, gpu, "whole"), window)
    dy = rounded(normal(*y.dims, seed=1))
    dx = backend.max_pool_grad(raw(dy, gpu, "whole"), winners, x.shape, window)

    whole, cells = padded(x, 1, -np.inf), [pixels for _, pixels in taps(3, 2, x.shape[-1])]
    candidates, expected = np.stack([whole[each] for each in cells]), np.zeros_like(whole)
    first = candidates.argmax(0)
    for index, pixels in enumerate(cells):
        expected[pixels] += dy * (first == index)
    np.testing.assert_array_equal(y.to_array(), candidates.max(0))
    assert_within(IMAGE_ERROR[precision], dx, expected[..., 1:-1, 1:-1], "dx")


@both_precisions
@both_sizes
def test_the_head(gpu, backend, size, precision):
    x = rounded(normal(*size.images(2048, 7)))
    pooled = backend.avg_pool(raw(x, gpu, "whole"), Window(x.shape[2:]))
    assert_within(IMAGE_ERROR[precision], pooled, x.mean((2, 3), np.float64, keepdims=True), "pool")

    features, classes = x.shape[1], size.channels(1000)
    arrays = normal(size.batch, features), normal(features, classes), normal(size.batch, classes)
    x, w, dy = (raw(each, gpu, "whole") for each in arrays)
    results = (
        backend.matmul(x, w),
        backend.matmul(dy, w.permuted()),
        backend.matmul(x.permuted(), dy),
    )
    x, w, dy = (each.astype(np.float64) for each in arrays)
    error = PRODUCT_ERROR["bf16"] if precision == "bf16" else FLOAT32_ERROR
    for name, ours, truth in zip(
        ("y", "dx", "dw"), results, (x @ w, dy @ w.T, x.T @ dy), strict=True
    ):
        assert_within(error, ours, truth, name)


def test_these_are_the_networks_shapes():
    seen = set()

    class Noting(NumpyBackend):
        def conv2d(self, x, w, bias, window):
            seen.add((x.dims[1], w.dims[0], window.kernel[0], window.stride[0], x.dims[2]))
            return self.result(window.output_shape(x.dims, w.dims[0]))

        def batch_norm(self, x, *_):
            return tensor.Tensor(x.dims, self.device).data

    autograd.training = False
    zoo.resnet50()(tensor.Tensor((1, 3, 224, 224), Device(-1, Noting)))
    assert seen == set(CONVOLUTIONS)


def test_the_tolerances_admit_their_precision_and_no_mistake():
    def cut_to_tf32(array):
        return (array.view(np.uint32) & 0xFFFFE000).view(np.float32)

    arrays, (y, *_) = convolution_case(Convolution(64, 64, 3, 1, 14), Size(2, 1, 1))
    tf32, bf16 = (convolved(*map(bf16, arrays), 1)[0] for bf16 in (cut_to_tf32, rounded))
    assert_within(PRODUCT_ERROR["tf32"], tf32, y, "tf32")
    assert_within(PRODUCT_ERROR["bf16"], bf16 := rounded(bf16), y, "bf16")
    with pytest.raises(AssertionError, match="too coarse"):
        assert_within(PRODUCT_ERROR["tf32"], bf16, y, "too coarse")
    bf16[0, 0, 0, 0] += y.std() / 4
    with pytest.raises(AssertionError, match="one element"):
        assert_within(PRODUCT_ERROR["bf16"], bf16, y, "one element")
