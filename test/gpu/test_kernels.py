"""The GPU's tuned operations against the plain NumPy ones, at the edges of their grids."""

import numpy as np
import pytest
from gpu.comparing import LAYOUTS, PLAIN, agree, call, raw
from support.arrays import assert_close, assert_equal, normal

from singa import tensor
from singa._core.tensor import combine
from singa.backend.settings import Window

pytestmark = pytest.mark.gpu


def check_batch_norm(gpu, dims, layout="channels-last"):
    x, scale, bias = normal(*dims) * 2 + 3, normal(dims[1]), normal(dims[1], seed=1)
    mean, variance = agree(gpu, "channel_moments", x, layout=layout)
    agree(gpu, "batch_norm", x, mean, variance, scale, bias, 1e-2, layout=layout)
    dy = normal(*dims, seed=1)
    agree(gpu, "batch_norm_grad", dy, x, mean, variance, scale, 1e-2, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "dims", [(1, 4), (2, 1), (129, 36), (3, 7, 5, 5), (5, 20, 9, 9), (4, 50, 8, 9), (2, 260, 3, 3)]
)
def test_batch_norm(gpu, dims, layout):
    check_batch_norm(gpu, dims, layout)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("dims", [(5, 40, 31, 31), (5000, 3)])
def test_batch_norm_on_small_and_large_gpus(gpu, monkeypatch, dims, multiprocessors):
    monkeypatch.setattr(gpu.backend, "multiprocessors", multiprocessors)
    check_batch_norm(gpu, dims)


def test_variance_survives_a_large_mean_an_outlier_and_a_constant(gpu):
    x = normal(20000, 4)
    x[:, 0] += 1e4
    x[0, 1], x[:, 2], x[7, 3] = 1e3, 0.1, np.nan
    mean, variance = call(gpu, "channel_moments", x)
    assert_close(mean[:3], x.mean(0, np.float64)[:3], rtol=1e-6, atol=1e-6)
    assert_close(variance[:2], x.var(0, np.float64)[:2], rtol=1e-5, atol=0)
    assert variance[2] == 0
    assert np.isnan([mean[3], variance[3]]).all()


def test_reductions_repeat_exactly(gpu):
    x = normal(6, 64, 20, 20)
    first, *others = (call(gpu, "channel_moments", x) for _ in range(3))
    assert_equal(others, [first, first])


@pytest.mark.parametrize("dims", [(1, 3), (300, 5), (3, 36, 7, 7)])
def test_the_statistics_launch_moves_the_running_ones(gpu, dims):
    x, results = normal(*dims) + 2, []
    for dev in gpu, PLAIN:
        running = [raw(normal(dims[1], seed=seed), dev) for seed in (1, 2)]
        moments = dev.backend.tracked_moments(raw(x, dev), *running, 0.3)
        results.append([each.to_array() for each in (*moments, *running)])
    assert_close(*results, rtol=1e-5, atol=1e-6)


def test_running_statistics(gpu):
    old, new = normal(1, 7), normal(7, seed=1)
    gpu.backend.track(running := raw(old, gpu), raw(new, gpu), 0.9, 0.2)
    assert_close(running.to_array(), 0.9 * old + 0.2 * new, rtol=1e-6, atol=1e-6)


def check_max_pool(gpu, x, window, layout="channels-last"):
    """Each backend has winners of its own kind."""
    results = []
    for dev in gpu, PLAIN:
        y, winners = dev.backend.max_pool(raw(x, dev, layout), window)
        dy = raw(normal(*y.dims).astype(x.dtype), dev, layout)
        dx = dev.backend.max_pool_grad(dy, winners, x.shape, window)
        results.append((y.to_array(), dx.to_array()))
    (y, dx), (expected_y, expected_dx) = results
    np.testing.assert_array_equal(y, expected_y, strict=True)
    assert_close(dx, expected_dx, rtol=0, atol=1e-6)
    return y


@pytest.mark.parametrize("kernel", [(16, 16), (16, 17)])
def test_every_cell_of_a_large_window_may_win(gpu, kernel):
    """A byte numbers 256 cells."""
    x = normal(1, 4, 17, 18)
    x[0, 0, 15, kernel[1] - 1], x[0, 1, 0, 0], x[0, 2], x[0, 3, 9, 9] = 9, 9, -np.inf, np.nan
    check_max_pool(gpu, x, Window(kernel))


def test_max_pooling_of_float16(gpu):
    check_max_pool(gpu, normal(2, 4, 5, 5).astype(np.float16), Window((3, 3), (2, 2)))


@pytest.mark.parametrize(
    ("channels", "layout"), [(5, LAYOUTS[0]), *((8, each) for each in LAYOUTS)]
)
@pytest.mark.parametrize(
    "window",
    [
        Window((2, 2), (2, 2)),
        Window((3, 3), (2, 2), (1, 1, 1, 1)),
        Window((3, 2), (1, 3), (2, 0, 0, 1)),
        Window((1, 1), (3, 2)),
        Window((7, 9)),
    ],
)
def test_pooling(gpu, window, channels, layout):
    x = normal(3, channels, 7, 9).round(1)  # With ties, which go to the first pixel.
    y = check_max_pool(gpu, x, window, layout)
    agree(gpu, "avg_pool", x, window, layout=layout)
    agree(gpu, "avg_pool_grad", normal(*y.shape), x.shape, window, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("w_dims", "window"),
    [
        ((5, 6, 3, 2), Window((3, 2), (2, 1), (1, 1, 0, 0))),
        ((4, 3, 3, 3), Window((3, 3), (1, 1), (1, 1, 2, 2), (1, 2))),
        ((12, 1, 3, 3), Window((3, 3), (2, 2), (1, 1, 1, 1))),
        ((5, 6, 2, 2), Window((2, 2), (1, 1), (0, 1, 0, 1))),
    ],
)
def test_convolution(gpu, w_dims, window, layout):
    x, w = normal(2, 6, 7, 8), normal(*w_dims)
    (y,) = agree(gpu, "conv2d", x, w, normal(w_dims[0]), window, layout=layout)
    dy = normal(*y.shape, seed=1)
    agree(gpu, "conv2d_input_grad", dy, w, x.shape, window, layout=layout)
    agree(gpu, "conv2d_weight_grad", dy, x, w_dims, window, np.zeros_like(w), layout=layout)


@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("left", LAYOUTS[1:])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic_is_exactly_numpys(gpu, name, left, right):
    a, b, ufunc = normal(3, 7, 9, 7), normal(3, 7, 9, 7, seed=1), getattr(np, name)
    x, y = raw(a, gpu, left), raw(b, gpu, right)
    assert_equal(combine(name, x, y).to_array(), ufunc(a, b))
    assert_equal(combine(name, x, 0.3).to_array(), ufunc(a, 0.3))
    assert_equal(combine(name, 0.3, x).to_array(), ufunc(0.3, a))
    assert_equal(combine(name, x, y, x).to_array(), ufunc(a, b))


@pytest.mark.parametrize("shift", [-3, 3])
def test_overlapping_windows_read_the_old_values(gpu, shift):
    values = normal(3006)
    whole = raw(values, gpu)
    target = whole.window(3, (3000,))
    target += whole.window(3 + shift, (3000,))
    assert_equal(target.to_array(), values[3:3003] + values[3 + shift : 3003 + shift])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_keeps_the_bits_of_integers(gpu, layout):
    """As floats these would be denormals, which a GPU flushes, and NaNs."""
    values = np.arange(-60, 45, dtype=np.int32).reshape(1, 3, 5, 7)
    target = raw(np.zeros_like(values), gpu)
    target.CopyData(raw(values, gpu, layout))
    assert_equal(target.to_array(), values)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [(1, 1), (65, 3), (5, 3, 31, 29)])
def test_per_channel_and_relu(gpu, dims, layout):
    x = normal(*dims)
    agree(gpu, "add_bias", x, normal(dims[1]), layout=layout)
    agree(gpu, "channel_sum", x, layout=layout)
    (y,) = agree(gpu, "relu", x, layout=layout)
    agree(gpu, "relu_grad", normal(*dims, seed=1), y, layout=layout)


@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (9, 32), (70, 33), (3, 1000), (2060, 2)])
def test_loss(gpu, rows, classes):
    x = normal(rows, classes) * 10
    agree(gpu, "softmax_cross_entropy", x, np.arange(rows, dtype=np.int32) * 7 % classes)
    agree(gpu, "softmax_cross_entropy", x, normal(rows, classes, seed=1).clip(0))


def test_dropout_is_philox(gpu):
    from singa.backend.cuda.random import Key, dropout

    # Philox4x32-10's published answer for a key and a counter of zeros.
    bits, ones = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], tensor.ones((4,), gpu).data
    for place, value in enumerate(bits):
        kept = [dropout(ones, Key(0), (value + d) / 2**32).to_array()[place] > 0 for d in (0, 1)]
        assert kept == [True, False]
    mask = dropout(tensor.ones((40001,), gpu).data, gpu.random_key(), 0.25).to_array()
    assert_close([mask.mean(), (mask[1:] * mask[:-1]).mean()], [1, 1], rtol=0.02)
