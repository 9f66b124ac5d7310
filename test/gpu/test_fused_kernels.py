"""The fused kernels and the stem against the plain operations, in float32 and in bfloat16.

Inputs are bfloat16 values, so a kernel's only error beyond float32's is to round its result.
"""

import numpy as np
import pytest
from gpu.comparing import (
    BFLOAT16_ERROR,
    LAYOUTS,
    PLAIN,
    agree,
    assert_sums_close,
    call,
    raw,
    rounded,
)
from support.arrays import assert_equal, normal

from singa import tensor
from singa._core.tensor import combine, widened
from singa.backend.cuda.backend import UnfusedCudaBackend
from singa.backend.settings import Window
from singa.errors import DeviceError

pytestmark = pytest.mark.gpu

EPSILON = 1e-3


@pytest.fixture(params=["fp32", "bf16"])
def rtol(request):
    """Sets the GPU's precision."""
    if request.param == "bf16":
        request.getfixturevalue("mixed")
    return BFLOAT16_ERROR if request.param == "bf16" else 0


@pytest.fixture
def mixed(gpu, monkeypatch):
    if gpu.backend.capability < 80:
        pytest.skip("this GPU lacks bfloat16")
    monkeypatch.setattr(gpu.backend, "precision", "bf16")


def values(*dims, seed=0):
    return rounded(normal(*dims, seed=seed))


def eighths(*dims, seed):
    """Any sum of two is a bfloat16 too."""
    return np.rint(normal(*dims, seed=seed) * 8) / 8


def block(dev, dims, norm, residual, gradients, layout="whole", meddle=lambda y: None):
    """relu(norm(x) + bias + residual) and back: the results, and dy's storage as they leave it."""
    backend, channels = dev.backend, dims[1]
    x, scale, bias = (raw(values(*each), dev, layout) for each in (dims, [channels], [1, channels]))
    bias = bias.reshaped((channels,))
    moments = backend.channel_moments(x)
    y = backend.batch_norm(x, *moments, scale, bias, EPSILON) if norm else backend.add_bias(x, bias)
    y = backend.relu(combine("add", y, raw(values(*dims, seed=1), dev, layout)) if residual else y)
    meddle(y)
    dy, *more = (raw(eighths(*dims, seed=2 + i), dev, layout) for i in range(gradients))
    dy = backend.relu_grad(backend.add_gradients(dy, *more) if more else dy, y)
    if norm:
        results = backend.batch_norm_grad(dy, x, *moments, scale, EPSILON)
    else:
        results = (backend.channel_sum(dy),)
    stored = dy.storage.recipe is None
    return [each.to_array() for each in (y, dy, *results)], stored


def check_block(gpu, rtol, *arguments, **options):
    (results, stored), (expected, _) = (block(dev, *arguments, **options) for dev in (gpu, PLAIN))
    for actual, plain in zip(results, expected, strict=True):
        assert_sums_close(actual, plain, rtol=rtol if plain.ndim == 4 else 0)
    return stored


@pytest.mark.parametrize(
    ("norm", "residual", "gradients", "stores"),
    [
        (True, False, 1, False),
        (True, False, 2, True),
        (True, True, 1, True),
        (True, True, 2, True),
        (False, False, 1, True),
        (False, True, 2, True),
    ],
)
@pytest.mark.parametrize("dims", [(3, 72, 7, 7), (2, 9, 9, 9), (5, 12)])
def test_a_block(gpu, rtol, dims, norm, residual, gradients, stores):
    assert check_block(gpu, rtol, dims, norm, residual, gradients) == stores


def test_a_block_of_misaligned_tensors(gpu, rtol):
    check_block(gpu, rtol, (2, 8, 3, 3), True, True, 2, layout="misaligned")


def test_a_write_replaces_the_mask(gpu, rtol):
    def overwrite(y):
        y.copy_from_array(values(*y.dims, seed=9))

    check_block(gpu, rtol, (2, 8, 3, 3), True, False, 1, meddle=overwrite)


def test_the_mask_does_not_serve_another_shape(gpu):
    x, dy, backend = normal(6, 40), normal(30, 8), gpu.backend
    y = backend.relu(backend.add_bias(raw(x, gpu), raw(np.zeros(40, "f"), gpu)))
    total = backend.channel_sum(backend.relu_grad(raw(dy, gpu), y.reshaped(dy.shape)))
    assert_sums_close(total.to_array(), (dy * (x.reshape(dy.shape) > 0)).sum(0))


def test_the_mask_does_not_serve_another_precision(gpu, mixed):
    x, dy, backend = values(2, 72, 3, 3), values(2, 72, 3, 3, seed=1), gpu.backend
    y = backend.relu(backend.add_bias(raw(x, gpu), raw(np.zeros(72, "f"), gpu)))
    backend.precision = "fp32"
    total = backend.channel_sum(backend.relu_grad(raw(dy, gpu), y))
    assert_sums_close(total.to_array(), (dy * (x > 0)).sum((0, 2, 3)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("x_dims", "w_dims", "window"),
    [
        ((2, 3, 12, 12), (8, 3, 7, 7), Window((7, 7), (2, 2), (3, 3, 3, 3))),
        ((1, 4, 11, 9), (3, 4, 6, 5), Window((6, 5), (2, 2), (0, 0, 1, 1))),
        ((2, 8, 5, 5), (6, 4, 3, 3), Window((3, 3), (2, 1), (1, 1, 1, 1))),
    ],
    ids=["stem", "odd stem", "groups"],
)
def test_convolution(gpu, rtol, x_dims, w_dims, window, layout, monkeypatch):
    if not rtol:  # TF32 holds every bfloat16, and only with tensor cores is the stem rearranged.
        monkeypatch.setattr(gpu.backend, "precision", "tf32")
    x, w, options = values(*x_dims), values(*w_dims), {"layout": layout, "rtol": rtol}
    (y,) = agree(gpu, "conv2d", x, w, None, window, **options)
    dy = values(*y.shape, seed=1)
    agree(gpu, "conv2d_input_grad", dy, w, x_dims, window, **options)
    agree(gpu, "conv2d_weight_grad", dy, x, w_dims, window, np.zeros_like(w), **options)


@pytest.mark.parametrize("channels", [3, 16])
def test_pooling_in_bfloat16(gpu, mixed, channels):
    x, window = values(2, channels, 7, 6), Window((3, 3), (2, 2), (1, 1, 1, 1))
    (y,) = agree(gpu, "avg_pool", x, window, rtol=BFLOAT16_ERROR)
    dy, results = values(*y.shape), []
    agree(gpu, "avg_pool_grad", dy, x.shape, window, rtol=BFLOAT16_ERROR)
    for dev in gpu, PLAIN:
        y, winners = dev.backend.max_pool(raw(x, dev), window)
        results.append((y, dev.backend.max_pool_grad(raw(dy, dev), winners, x.shape, window)))
    (y, dx), (plain_y, plain_dx) = results
    assert_equal(y.to_array(), plain_y.to_array())
    assert_sums_close(dx.to_array(), plain_dx.to_array(), rtol=BFLOAT16_ERROR)


def test_a_product_rounds_its_factors_and_not_its_result(gpu, mixed):
    a, b = normal(5, 19), normal(7, 19)
    product = gpu.backend.matmul(raw(a, gpu), raw(b, gpu, "misaligned").permuted())
    assert_sums_close(product.to_array(), rounded(a) @ rounded(b).T)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("size", [1000, 1001])
def test_conversion_rounds_to_the_nearest_and_ties_to_even(gpu, size, layout):
    x = normal(size) * np.float32(10) ** np.linspace(-30, 30, size, dtype="f")
    x[:7] = 1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-9, np.inf, -np.inf, np.nan
    expected = rounded(x)
    x[7:9] = np.finfo("f").max, np.uint32(0x7FFFFFFF).view("f")
    expected[7:9] = np.inf, np.nan
    np.testing.assert_array_equal(widened(raw(x, gpu, layout).as_bf16()).to_array(), expected)


def test_copies_and_relu_leave_a_tensor_in_bf16(gpu):
    x, dy = values(2, 8, 3, 5), values(2, 8, 3, 5, seed=1)
    source, gradient = (widened(raw(each, gpu).as_bf16()) for each in (x, dy))
    y = gpu.backend.relu(source)
    dx = UnfusedCudaBackend.relu_grad(gpu.backend, gradient, y)
    for copy in source.Clone(), source.as_row_major():
        assert_equal(copy.to_array(), x)
    assert_equal(y.Clone().to_array(), x.clip(0))
    assert_equal(dx.Clone().to_array(), dy * (x > 0))
    assert [each.storage.owner for each in (source, gradient, y, dx)] == [None] * 4


def test_matrices_and_arithmetic_stay_in_float32(gpu, mixed):
    agree(gpu, "add_bias", normal(5, 8), normal(8))
    x = normal(2, 8, 3, 3)
    assert_equal(call(gpu, "binary", "add", x, x, x.shape, None)[0], x + x)


def test_an_old_gpu_refuses_bfloat16(gpu, monkeypatch):
    monkeypatch.setattr(gpu.backend, "capability", 75)
    monkeypatch.setattr(gpu.backend, "precision", "bf16")
    with pytest.raises(DeviceError, match=r"capability 8\.0 or more, but .* has 7\.5; use tf32"):
        call(gpu, "matmul", normal(2, 2), normal(2, 2))


def test_mult_stays_in_float32(gpu, mixed):
    a, b = normal(5, 40), normal(3, 40)
    product = tensor.mult(tensor.from_numpy(a, gpu), tensor.from_numpy(b, gpu).transpose())
    assert_sums_close(tensor.to_numpy(product), a.astype(np.float64) @ b.T)
