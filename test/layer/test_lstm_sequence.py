"""The CPU runs `layer.LSTM` as one operator, which must mean what its steps mean."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter

from singa import autograd, layer, tensor
from singa._core import products
from singa.autograd.lstm import LstmSequence
from singa.backend.cpu import lstm

pytestmark = pytest.mark.skipif(not products.VECTOR_WIDTHS, reason="this CPU takes the steps")


class Stepwise(layer.LSTM):
    def step_forward(self, *arguments):
        return super().step_forward(*arguments)


def run(kind, steps, batch, width, dtype=np.float32, learning=slice(None)):
    """Two calls in a row, whose loss uses only some outputs. The values and then the gradients."""
    network = kind(5, width)
    for seed, each in enumerate(network.params):
        each.copy_from_numpy(normal(*each.shape, seed=seed) / np.sqrt(width))
    xs = [parameter(normal(5, batch, seed=seed).astype(dtype)) for seed in range(steps)]
    h, c = state = [parameter(normal(batch, width, seed=seed).astype(dtype)) for seed in (1, 2)]
    leaves = [*xs, *state, *network.params]
    for each in leaves:
        each.stores_grad = any(each is other for other in leaves[learning])
    with autograd.record():
        for _ in range(2):
            ys, h, c = network([x.transpose() for x in xs], (h, c))
        found = dict(autograd.backward(autograd.reduce_sum(ys[0] * h + c * c, keepdims=0)))
    assert isinstance(h.creator, LstmSequence) == (kind is layer.LSTM)
    results = *ys, c, *(found[each] for each in leaves[learning])
    return [tensor.to_numpy(each) for each in results]


def assert_same(actual, expected, error=1e-5):
    for ours, due in zip(actual, expected, strict=True):
        assert ours.dtype == due.dtype
        assert_close(ours, due, rtol=0, atol=error * max(1, abs(due).max()))


@pytest.mark.parametrize("lanes", products.VECTOR_WIDTHS)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 7, 5), (4, 13, 32), (5, 2, 83)])
def test_values_and_gradients_are_those_of_the_steps(monkeypatch, sizes, lanes):
    expected = run(Stepwise, *sizes)
    monkeypatch.setattr(products, "VECTOR_WIDTHS", (lanes,))
    assert_same(run(layer.LSTM, *sizes), expected)


@pytest.mark.parametrize("learning", [slice(1), slice(3, 5), slice(-1, None)])
def test_only_some_inputs_learn(learning):
    assert_same(*(run(kind, 3, 2, 4, learning=learning) for kind in (layer.LSTM, Stepwise)))


def test_float16():
    assert_same(*(run(kind, 3, 2, 6, np.float16) for kind in (layer.LSTM, Stepwise)), error=1e-2)


def test_no_result_depends_on_the_threads(monkeypatch):
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(lstm, "team", lambda _, threads=threads: threads)
        results.append(run(layer.LSTM, 3, 7, 20))
    for one, three in zip(*results, strict=True):
        assert_equal(three, one)


def test_each_output_has_memory_of_its_own():
    zeros = tensor.zeros((1, 3))
    ys, h, _ = layer.LSTM(2, 3)([tensor.ones((1, 2))] * 3, (zeros, zeros))
    assert h is ys[-1]
    assert all(y.data.is_whole() for y in ys)
