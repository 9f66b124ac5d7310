"""Seeded inputs, and gradients through the public interface."""

import math

import numpy as np

from singa import autograd, tensor


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def spaced(*shape, seed=0):
    """Shuffled values in (-2, 2), each at least 2 / size from the others and from zero."""
    size = math.prod(shape)
    values = (np.arange(size) - size // 2 + 0.5) * 4 / (size + 1)
    return np.random.default_rng([seed, *shape]).permutation(values).reshape(shape).astype("f")


def parameter(array, dev=None):
    result = tensor.from_numpy(np.asarray(array), dev)
    result.stores_grad = True
    return result


def gradients(y, dy, *parameters):
    """Of sum(y * dy), as arrays."""
    column = tensor.from_numpy(np.reshape(dy, (-1, 1)), y.device).as_type(y.dtype)
    found = autograd.gradients(autograd.matmul(autograd.reshape(y, (1, -1)), column))
    return [tensor.to_numpy(found[each]) for each in parameters]


def assert_close(actual, expected, name="", rtol=1e-4, atol=1e-5):
    """Shapes must agree too. `actual` may be a Tensor."""
    if isinstance(actual, tensor.Tensor):
        actual = tensor.to_numpy(actual)
    assert np.shape(actual) == np.shape(expected), name
    np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False, err_msg=name)


def assert_equal(actual, expected, name=""):
    assert_close(actual, expected, name, rtol=0, atol=0)


def computed(values):
    """As an array, for a test that compares a device with itself: zeros agree with zeros."""
    array = tensor.to_numpy(values) if isinstance(values, tensor.Tensor) else values
    assert np.any(array), "every value is zero, as from a device that does nothing"
    return array


def assert_same(ours, expected):
    for each, theirs in zip(ours, expected, strict=True):
        assert_equal(each, theirs)
