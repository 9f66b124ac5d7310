"""The host's float16 paths against plain NumPy."""

import numpy as np
import pytest
from gpu.comparing import LAYOUTS, PLAIN, call, raw
from support.arrays import assert_close, normal

from singa import device, tensor
from singa._core.tensor import combine
from singa.backend.settings import Attending, Window
from singa.backend.updates import Rule

HOST = device.create_cpu_device()
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)[:-3]


def halves(*dims, seed=0):
    return normal(*dims, seed=seed).astype(np.float16)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_conversions_are_numpys():
    assert_identical(
        raw(EVERY_HALF, HOST).AsType(tensor.float32).to_array(), np.float32(EVERY_HALF)
    )
    floats = normal(40003) * np.float32(10) ** (np.arange(40003, dtype=np.float32) % 16 - 9)
    with np.errstate(over="ignore"):
        assert_identical(raw(floats, HOST).AsType(tensor.float16).to_array(), np.float16(floats))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic_is_exactly_the_plain(name):
    def results(dev):
        x, y = raw(EVERY_HALF, dev), raw(halves(EVERY_HALF.size), dev)
        found = combine(name, x, y), combine(name, x, 0.3), combine(name, 0.3, x)
        return [each.to_array() for each in (*found, combine(name, x, y, x))]

    assert_identical(results(HOST), results(PLAIN))


def test_relu_is_exactly_the_plain():
    for arguments in ("relu", EVERY_HALF), ("relu_grad", halves(EVERY_HALF.size), EVERY_HALF):
        assert_identical(call(HOST, *arguments), call(PLAIN, *arguments))


X, DY, W = halves(2, 4, 5, 6), halves(2, 4, 5, 6, seed=1), halves(4, 4, 3, 3)
CHANNELS, WINDOW = halves(4), Window((3, 3), (1, 1), (1, 1, 1, 1))
STATISTICS = normal(4), abs(normal(4)) + 1


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "arguments",
    [
        ("matmul", halves(3, 5), halves(5, 4), halves(3, 4)),
        ("channel_sum", X, CHANNELS),
        ("conv2d", X, W, CHANNELS, WINDOW),
        ("conv2d_weight_grad", DY, X, W.shape, WINDOW, W),
        ("channel_moments", X),
        ("batch_norm_grad", DY, X, *STATISTICS, CHANNELS, 1e-3),
        ("layer_norm", X, halves(6), halves(6, seed=1), 1e-3, True),
        ("pointwise_grad", "gelu", DY, X),
        ("softmax_cross_entropy", halves(3, 5), np.int32([4, 0, 2])),
    ],
    ids=lambda each: each[0],
)
def test_results_have_the_plain_types_and_values(arguments, layout):
    tuned, plain = (call(dev, *arguments, layout=layout) for dev in (HOST, PLAIN))
    for actual, expected in zip(tuned, plain, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, rtol=2**-10, atol=1e-5)


def test_attention_and_its_gradient():
    def results(dev):
        (q, k, dy), how = (raw(each, dev) for each in (X, DY, X[::-1].copy())), Attending(True, 0.3)
        y, statistics = dev.backend.attention(q, k, k, None, how)
        gradients = dev.backend.attention_grad(dy, q, k, k, None, y, statistics, how)[:3]
        return np.stack([each.to_array() for each in (y, *gradients)])

    assert results(HOST).dtype == np.float16
    assert_close(results(HOST), results(PLAIN), rtol=0, atol=4e-3)


@pytest.mark.parametrize("adaptive", [False, True])
def test_an_update_rounds_what_float32_gives(adaptive):
    def updated(dtype):
        value, gradient, first = (raw(halves(17500, seed=i).astype(dtype), HOST) for i in range(3))
        second = raw(abs(normal(17500)), HOST) if adaptive else None
        HOST.backend.updates.step(
            [(value, gradient, first, second)], Rule(0.1, 0.01, first_keep=0.9)
        )
        return [np.float16(each.to_array()) for each in (value, gradient, first, second) if each]

    assert_identical(updated(np.float16), updated(np.float32))
