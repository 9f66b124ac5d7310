"""One backend call on a GPU and in plain NumPy, with the same arrays."""

import numpy as np
from support.arrays import assert_close

from singa import device, tensor
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import channels_last
from singa.backend.cpu.backend import NumpyBackend

PLAIN = device.Device(-1, NumpyBackend)
LAYOUTS = ["row-major", "channels-last", "misaligned"]


def raw(array, dev, layout="channels-last"):
    """With the layout "whole", it is channels-last and has its storage to itself."""
    strides = None if layout == "row-major" else channels_last(array.shape)
    if layout == "whole":
        return tensor.from_numpy(array, dev).data.with_strides(strides)
    whole = tensor.from_numpy(np.zeros(array.size + 1, array.dtype), dev).data
    result = whole.window(int(layout == "misaligned"), array.shape, strides)
    result.copy_from_array(array)
    return result


def call(dev, method, *arguments, layout="channels-last"):
    arguments = [raw(x, dev, layout) if isinstance(x, np.ndarray) else x for x in arguments]
    results = getattr(dev.backend, method)(*arguments)
    return [each.to_array() for each in ([results] if isinstance(results, Raw) else results)]


def assert_sums_close(actual, expected, name="", rtol=0):
    """A sum's rounding error goes with the size of its terms, not with its own."""
    assert_close(actual, expected, name, rtol=rtol, atol=1e-5 * max(1, abs(expected).max()))


def agree(gpu, method, *arguments, layout="channels-last", rtol=0):
    tuned, plain = (call(dev, method, *arguments, layout=layout) for dev in (gpu, PLAIN))
    for actual, expected in zip(tuned, plain, strict=True):
        assert_sums_close(actual, expected, method, rtol)
    return plain


BFLOAT16_ERROR = 2.0**-8
"""The relative error of one rounding: bfloat16 has 8 significant bits."""


def rounded(array):
    """To bfloat16's values, by arithmetic rather than by the bits that the kernels use."""
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)


def assert_within(error, actual, expected, name):
    """On average, which finds too low a precision, and at worst, which finds one wrong tile."""
    actual = actual if isinstance(actual, np.ndarray) else actual.to_array()
    assert actual.shape == expected.shape, name
    misses, scale = np.abs(actual - expected), np.sqrt(np.mean(expected**2))
    assert np.sqrt(np.mean(misses**2)) <= error * scale, name
    assert (misses <= error * (8 * scale + np.abs(expected))).all(), name
