"""The tuned CPU back end against the plain NumPy one, on drawn shapes and layouts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import assert_close, assert_equal, normal

from singa import device, tensor
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa._runtime import cores
from singa.backend.cpu import backend as cpu
from singa.backend.cpu import products
from singa.backend.cpu.backend import NumpyBackend
from singa.backend.settings import Window

TUNED, PLAIN = device.create_cpu_device(), device.Device(-1, NumpyBackend)

# On both sides of each vector width.
channel_counts = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 33, 64])
orders = st.permutations(range(4))


def raw(array, dev, order=range(4)):
    """Stored with its axes in this order."""
    order = [axis for axis in order if axis < array.ndim]
    stored = tensor.from_numpy(array.transpose(order), dev)
    return stored.transpose(np.argsort(order).tolist()).data


def call(dev, method, *arguments, order=range(4)):
    arguments = [raw(x, dev, order) if isinstance(x, np.ndarray) else x for x in arguments]
    results = getattr(dev.backend, method)(*arguments)
    return [each.to_array() for each in ([results] if isinstance(results, Raw) else results)]


def agree(method, *arguments, order=range(4)):
    tuned, plain = (call(dev, method, *arguments, order=order) for dev in (TUNED, PLAIN))
    for actual, expected in zip(tuned, plain, strict=True):
        # A sum's rounding error goes with the size of its terms, not with its own.
        assert_close(actual, expected, method, rtol=0, atol=1e-5 * max(1, abs(expected).max()))
    return plain


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def images_under(draw, window, channels):
    top, bottom, left, right = window.padding
    smallest = window.extent(0) - top - bottom, window.extent(1) - left - right
    spare = draw(pairs(0, 2) | pairs(0, 14))
    sides = (max(1, least) + more for least, more in zip(smallest, spare, strict=True))
    return draw(st.integers(1, 5)), channels, *sides


@st.composite
def convolutions(draw):
    padding = draw(st.tuples(*[st.integers(0, 3)] * 4) | st.sampled_from([(0,) * 4, (1,) * 4]))
    kernel = draw(pairs(1, 5) | st.sampled_from([(1, 1), (3, 3), (7, 7)]))
    window = Window(kernel, draw(pairs(1, 3)), padding, draw(st.just((1, 1)) | pairs(1, 3)))
    groups, inputs, outputs = draw(
        st.tuples(st.just(1), channel_counts, channel_counts)
        | st.tuples(st.integers(2, 3), channel_counts, channel_counts)
        | st.tuples(channel_counts, st.just(1), st.integers(1, 2))
    )
    return draw(images_under(window, groups * inputs)), (groups * outputs, inputs, *kernel), window


@st.composite
def poolings(draw):
    height, width = kernel = draw(pairs(1, 4))
    window = Window(
        kernel, draw(pairs(1, 4)), draw(pairs(0, height - 1)) + draw(pairs(0, width - 1))
    )
    return draw(images_under(window, draw(channel_counts))), window


batches = st.tuples(st.integers(1, 700), channel_counts) | st.tuples(
    st.integers(1, 6), channel_counts, st.integers(1, 16), st.integers(1, 16)
)


@settings(max_examples=200)
@given(convolutions(), st.booleans(), orders)
def test_convolution(case, biased, order):
    x_dims, w_dims, window = case
    x, w, bias = normal(*x_dims), normal(*w_dims, seed=1), normal(w_dims[0]) if biased else None
    (y,) = agree("conv2d", x, w, bias, window, order=order)
    dy = normal(*y.shape, seed=2)
    agree("conv2d_input_grad", dy, w, x_dims, window, order=order)
    agree("conv2d_weight_grad", dy, x, w_dims, window, order=order)


@given(poolings(), orders)
def test_pooling(case, order):
    dims, window = case
    x = normal(*dims).round(1)  # With ties, which go to the first pixel.
    y, winners = agree("max_pool", x, window, order=order)
    agree("avg_pool", x, window, order=order)
    agree("max_pool_grad", normal(*y.shape), winners, dims, window, order=(0, 2, 3, 1))
    agree("avg_pool_grad", normal(*y.shape), dims, window, order=order)


@given(batches, orders)
def test_batch_norm(dims, order):
    x, scale, bias = normal(*dims) * 2 + 3, normal(dims[1]), normal(dims[1], seed=1)
    mean, variance = agree("channel_moments", x, order=order)
    agree("batch_norm", x, mean, variance, scale, bias, 1e-5, order=order)
    agree("batch_norm_grad", normal(*dims, seed=1), x, mean, variance, scale, 1e-2, order=order)


@given(batches, orders)
def test_per_channel_and_relu(dims, order):
    x = normal(*dims)
    agree("add_bias", x, normal(dims[1]), order=order)
    agree("channel_sum", x, order=order)
    (y,) = agree("relu", x, order=order)
    agree("relu_grad", normal(*dims, seed=1), y, order=order)


@given(st.tuples(*[st.integers(1, 70)] * 3), orders, orders, st.sampled_from([0, 1 << 30]))
def test_matmul(sizes, left, right, small):
    a, b = normal(*sizes[:2]), normal(*sizes[1:], seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "SMALL_PRODUCT", small)
        product = TUNED.backend.matmul(raw(a, TUNED, left), raw(b, TUNED, right))
    assert_close(product.to_array(), a.astype(np.float64) @ b)


@given(st.integers(1, 40), st.integers(2, 40), st.sampled_from([1, 100]), orders)
def test_loss(rows, classes, spread, order):
    x = normal(rows, classes) * spread
    agree("softmax_cross_entropy", x, np.arange(rows) * 7 % classes, order=order)
    agree("softmax_cross_entropy", x, normal(rows, classes, seed=1).clip(0), order=order)


@given(batches, st.sampled_from(["add", "subtract", "multiply", "divide"]), orders, orders)
def test_arithmetic_is_exactly_numpys(dims, name, left, right):
    a, b, ufunc = normal(*dims), normal(*dims, seed=1), getattr(np, name)
    x, y = raw(a, TUNED, left), raw(b, TUNED, right)
    assert_equal(combine(name, x, y).to_array(), ufunc(a, b))
    assert_equal(combine(name, x, 0.3).to_array(), ufunc(a, 0.3))
    assert_equal(combine(name, 0.3, x).to_array(), ufunc(0.3, a))
    assert_equal(combine(name, x, y, x).to_array(), ufunc(a, b))
    x.CopyData(y)
    assert_equal(x.to_array(), b)


@pytest.mark.parametrize("shift", [-3, 3])
def test_overlapping_windows_read_the_old_values(shift):
    values = normal(106)
    whole = raw(values, TUNED)
    target = whole.window(3, (100,))
    target += whole.window(3 + shift, (100,))
    assert_equal(target.to_array(), values[3:103] + values[3 + shift : 103 + shift])


@pytest.mark.parametrize(("side", "teams"), [(64, [1, 1]), (128, [3, 3])])
def test_only_large_products_wake_other_threads(monkeypatch, side, teams):
    seen = []
    monkeypatch.setattr(cores, "_threads", 3)
    monkeypatch.setattr(cpu, "has_dnnl", lambda: True)
    for name in "matmul", "convolve_by_pixel":
        monkeypatch.setattr(cpu.dnnl, name, lambda *arguments: seen.append(arguments[-1]))
    monkeypatch.setattr(cpu.products, "multiply", lambda *arguments: seen.append(arguments[-1]))
    matrix, image = normal(side, side), normal(side, side, 1, 1)
    call(TUNED, "matmul", matrix, matrix)
    call(TUNED, "conv2d", image, image, None, Window((1, 1)))
    assert seen == teams


def test_our_loops_do_not_depend_on_the_thread_count(monkeypatch):
    dims, window = (7, 24, 19, 21), Window((3, 3), (2, 2), (1, 1, 1, 1))
    x, dy, vector = normal(*dims), normal(*dims, seed=1), np.abs(normal(24))
    pooled = normal(*window.output_shape(dims, 24))
    calls = [
        ("channel_moments", x),
        ("channel_sum", x),
        ("batch_norm", x, vector, vector, vector, vector, 1e-5),
        ("batch_norm_grad", dy, x, vector, vector, vector, 1e-5),
        ("max_pool", x, window),
        ("avg_pool", x, window),
        ("avg_pool_grad", pooled, dims, window),
        ("binary", "add", x, dy, dims, None),
        ("softmax_cross_entropy", normal(700, 100), np.arange(700) % 100),
    ]

    def results(threads):
        monkeypatch.setattr(cores, "_threads", threads)
        return [array for each in calls for array in call(TUNED, *each)]

    for alone, together in zip(results(1), results(3), strict=True):
        assert_equal(together, alone)
