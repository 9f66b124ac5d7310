import math
from functools import partial

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal

from singa import initializer, tensor
from singa.errors import ArgumentError

MATRIX, FILTERS, VECTOR = (100, 400), (40, 10, 10, 10), (40000,)


@pytest.mark.parametrize(
    ("fill", "shape", "variance", "bounded"),
    [
        (initializer.lecun_normal, MATRIX, 1 / 100, False),
        (initializer.lecun_uniform, FILTERS, 1 / 1000, True),
        (initializer.he_normal, FILTERS, 2 / 1000, False),
        (initializer.he_uniform, VECTOR, 2 / 200, True),
        (initializer.glorot_normal, FILTERS, 2 / 5000, False),
        (initializer.glorot_uniform, MATRIX, 2 / 500, True),
        (partial(initializer.gaussian, fan_in=10, fan_out=30), VECTOR, 2 / 20, False),
        (partial(initializer.gaussian, fan_out=30), VECTOR, 2 / 30, False),
        (partial(initializer.uniform, fan_in=10), VECTOR, 1 / 10, True),
        (initializer.xavier, FILTERS, 2 / 50, True),
        (initializer.glorot, FILTERS, 2 / 50, False),
        (initializer.msra, FILTERS, 2 / 40, False),
    ],
)
def test_the_distribution(dev, fill, shape, variance, bounded):
    dev.SetRandSeed(0)
    t = tensor.Tensor(shape, dev)
    assert fill(t) is None
    standard = tensor.to_numpy(t) / math.sqrt(variance)
    assert abs(standard.mean()) < 0.02
    assert standard.var() == pytest.approx(1, abs=0.03)
    widest = np.abs(standard).max()
    assert widest == pytest.approx(math.sqrt(3), abs=0.001) if bounded else widest > 3


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 4)])
def test_eye_and_orthogonal(dev, shape):
    t = tensor.Tensor(shape, dev)
    initializer.eye(t)
    assert_equal(t, np.eye(*shape))
    initializer.orthogonal(t, gain=2)
    q = tensor.to_numpy(t)
    assert_close(q @ q.T if shape[0] < shape[1] else q.T @ q, 4 * np.eye(min(shape)))
    assert q.all()


def test_orthogonal_favours_no_sign():
    t, corners = tensor.Tensor((3, 3)), []
    t.device.SetRandSeed(0)
    for _ in range(100):
        initializer.orthogonal(t)
        corners.append(tensor.to_numpy(t)[0, 0])
    assert 0.35 < np.mean(np.array(corners) > 0) < 0.65


@pytest.mark.parametrize(
    ("fill", "t", "complaint"),
    [
        (initializer.eye, tensor.Tensor((2, 2, 2)), r"eye: .*matrix, not of shape \(2, 2, 2\)"),
        (initializer.orthogonal, tensor.Tensor((2,)), "orthogonal: .*matrix"),
        (initializer.gaussian, tensor.Tensor((2,)), "give a positive fan_in or fan_out"),
        (initializer.xavier, tensor.Tensor((2,)), "xavier: the tensor needs 2 axes"),
        (initializer.msra, tensor.Tensor((0, 2)), "is empty"),
        (initializer.he_normal, tensor.Tensor((2,), dtype=tensor.int32), "not int32"),
        (initializer.he_normal, np.zeros(2), "expected a Tensor, not ndarray"),
    ],
)
def test_bad_arguments_are_named(fill, t, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        fill(t)
