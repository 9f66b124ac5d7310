"""Each of the host's ways to convolve, against PyTorch in float64."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal
from support.devices import require_module

from singa import device, tensor
from singa._core import dnnl, pooling, winograd
from singa._core.memory import HostBlock
from singa._runtime import cores
from singa.backend.cpu import convolution
from singa.backend.cpu.backend import has_dnnl
from singa.backend.settings import Window

torch = require_module("torch")
pytestmark = pytest.mark.skipif(not has_dnnl(), reason="no oneDNN")
BACKEND = device.create_cpu_device().backend


def case(x_dims, w_dims, window):
    dy = normal(*window.output_shape(x_dims, w_dims[0]), seed=2)
    return normal(*x_dims), normal(*w_dims, seed=1), normal(w_dims[0]), dy


def ours(arrays, window):
    x, w, bias, dy = (tensor.from_numpy(each).data for each in arrays)
    return [
        BACKEND.conv2d(x, w, bias, window).to_array(),
        BACKEND.conv2d_input_grad(dy, w, x.dims, window).to_array(),
        BACKEND.conv2d_weight_grad(dy, x, w.dims, window).to_array(),
    ]


def check(found, arrays, window):
    x, w, bias, dy = (torch.tensor(each, dtype=float, requires_grad=True) for each in arrays)
    padded = torch.nn.functional.pad(x, window.padding[2:] + window.padding[:2])
    y = torch.conv2d(padded, w, bias, window.stride, 0, window.dilation, x.shape[1] // w.shape[1])
    y.backward(dy)
    for actual, expected in zip(found, (y.detach(), x.grad, w.grad), strict=True):
        assert_close(actual, expected.numpy(), rtol=0, atol=1e-5 * float(expected.abs().max()))


def count_calls(monkeypatch, module, *names):
    calls = []
    for name in names:
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=function: calls.append(f(*a)))
    return calls


@pytest.mark.parametrize("lanes", winograd.VECTOR_WIDTHS)
@pytest.mark.parametrize(
    ("x_dims", "outputs", "padding"),
    [
        ((2, 64, 16, 16), 64, (1, 1, 1, 1)),
        ((37, 64, 4, 3), 128, (1, 1, 1, 1)),
        ((3, 128, 23, 13), 64, (0, 0, 0, 0)),
        ((5, 64, 9, 14), 192, (3, 0, 1, 2)),
    ],
)
def test_winograd(monkeypatch, lanes, x_dims, outputs, padding):
    monkeypatch.setattr(BACKEND, "precision", "tf32")
    monkeypatch.setattr(winograd, "VECTOR_WIDTHS", (lanes,))
    calls = count_calls(monkeypatch, winograd, "convolve", "weight_grad")
    window = Window((3, 3), padding=padding)
    arrays = case(x_dims, (outputs, x_dims[1], 3, 3), window)
    monkeypatch.setattr(cores, "_threads", 1)
    check(alone := ours(arrays, window), arrays, window)
    assert len(calls) == 3
    monkeypatch.setattr(cores, "_threads", 3)
    for together, expected in zip(ours(arrays, window), alone, strict=True):
        assert_equal(together, expected)


def test_fp32_forbids_winograd(monkeypatch):
    monkeypatch.setattr(BACKEND, "precision", "fp32")
    calls = count_calls(monkeypatch, winograd, "convolve", "weight_grad")
    window = Window((3, 3), padding=(1, 1, 1, 1))
    ours(case((2, 64, 16, 16), (64, 64, 3, 3), window), window)
    assert not calls


@pytest.mark.parametrize("window", [Window((5, 5)), Window((2, 3), (3, 2), (4, 0, 1, 5))])
def test_the_input_gradient_by_patches_in_several_pieces(monkeypatch, window):
    monkeypatch.setattr(convolution, "_PATCHES_AT_ONCE", 1 << 15)
    monkeypatch.setattr(cores, "_threads", 2)
    calls = count_calls(monkeypatch, pooling, "add_patches")
    arrays = case((13, 20, 12, 12), (50, 20, *window.kernel), window)
    check(ours(arrays, window), arrays, window)
    assert len(calls) > 1


def rounded(array):
    return torch.tensor(array).bfloat16().float().numpy()


def test_rounding_to_bfloat16(dev):
    edges = [0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, np.inf, -np.inf, 1e-40]
    values = np.concatenate([np.float32(edges), normal(100)])
    x = tensor.from_numpy(values, dev).data
    wide = x.empty_like()
    dev.backend.convert(wide, x.as_bf16())
    assert_equal(wide.to_array(), rounded(values))

    x.copy_from_array(np.full(108, 0x7F800001, np.uint32).view(np.float32))  # The least NaN.
    dev.backend.convert(wide, x.as_bf16())
    assert np.isnan(wide.to_array()).all()


@pytest.mark.parametrize(
    ("x_dims", "w_dims", "window"),
    [
        ((2, 3, 15, 15), (16, 3, 7, 7), Window((7, 7), (2, 2), (3, 3, 3, 3))),
        ((3, 20, 8, 9), (50, 20, 3, 3), Window((3, 3), padding=(1, 1, 1, 1))),
        ((2, 32, 6, 6), (64, 32, 1, 1), Window((1, 1), (2, 2))),
        ((2, 8, 6, 6), (8, 1, 3, 3), Window((3, 3))),
    ],
)
def test_bfloat16_multiplies_rounded_factors_exactly(monkeypatch, x_dims, w_dims, window):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("oneDNN emulates bfloat16 only with AVX-512")
    monkeypatch.setattr(BACKEND, "precision", "bf16")
    monkeypatch.setattr(dnnl, "has_bfloat16", lambda: True)
    x, w, bias, dy = arrays = case(x_dims, w_dims, window)
    check(ours(arrays, window), (rounded(x), rounded(w), bias, rounded(dy)), window)


def test_a_cpu_without_bfloat16_stays_in_float32(monkeypatch):
    monkeypatch.setattr(BACKEND, "precision", "bf16")
    monkeypatch.setattr(dnnl, "has_bfloat16", lambda: False)
    window = Window((3, 3))
    arrays = case((2, 16, 8, 8), (16, 16, 3, 3), window)
    check(ours(arrays, window), arrays, window)


def fill_the_pool_with_nan():
    sizes = [int(64 * 1.12**power) for power in range(68)] * 4 + [32 << 20]
    for block in [HostBlock(size) for size in sizes]:
        np.frombuffer(block, np.uint8)[:] = 0xFF


@pytest.mark.parametrize(
    ("x_dims", "w_dims", "window"),
    [
        ((3, 64, 4, 1), (64, 64, 3, 3), Window((3, 3), (2, 2), (1, 1, 1, 1))),
        ((2, 8, 2, 3), (8, 4, 5, 7), Window((5, 7), (1, 4), (2, 2, 3, 3))),
        ((2, 130, 1, 15), (16, 130, 5, 5), Window((5, 5), padding=(2, 2, 2, 2))),
        ((1, 24, 47, 54), (16, 3, 3, 5), Window((3, 5), dilation=(3, 3))),
        ((1, 3, 12, 10), (1, 3, 1, 1), Window((1, 1), (2, 2), dilation=(2, 3))),
        ((2, 513, 4, 30), (33, 513, 5, 5), Window((5, 5), padding=(2, 2, 2, 2))),
        ((2, 64, 5, 24), (1025, 64, 3, 3), Window((3, 3), padding=(1, 1, 1, 1))),
    ],
    ids=["bf16", "bf16 groups", "low", "dilated", "one dilated cell", "odd in", "odd out"],
)
def test_bfloat16_where_onednn_has_faults(monkeypatch, x_dims, w_dims, window):
    monkeypatch.setattr(BACKEND, "precision", "bf16")
    monkeypatch.setattr(cores, "_threads", 3)
    convolve = convolution._by_dnnl
    monkeypatch.setattr(
        convolution, "_by_dnnl", lambda *a: fill_the_pool_with_nan() or convolve(*a)
    )
    arrays = [rounded(each) for each in case(x_dims, w_dims, window)]  # Exact in either type.
    check(ours(arrays, window), arrays, window)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("x_dims", [(3, 2, 8, 16), (2, 8, 21, 16), (2, 20, 7, 5)])
def test_onednn_never_gathers_pixels_of_few_channels(monkeypatch, precision, x_dims):
    """For the weights' gradient it would write past its scratch memory, which no value shows."""
    monkeypatch.setattr(BACKEND, "precision", precision)
    strides, plan = {}, convolution._plan
    monkeypatch.setattr(
        convolution, "_plan", lambda *a: strides.update({a[0]: a[4].stride}) or plan(*a)
    )
    window = Window((1, 1), (3, 2))
    arrays = [rounded(each) for each in case(x_dims, (7, x_dims[1], 1, 1), window)]
    check(ours(arrays, window), arrays, window)
    assert strides[dnnl.WEIGHT_GRAD] == (1, 1)
