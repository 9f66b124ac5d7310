"""Ranks that are seeded alike draw the same weights, and different noise."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.exchange import assert_identical, values
from support.ranks import worlds

from singa import autograd, layer, model, tensor

SHAPE = 20, 50


def dropout(rank):
    return autograd.dropout(tensor.ones(SHAPE, rank.device), ratio=0.5)


def recorded(rank):
    with autograd.record():
        return tensor.zeros(SHAPE, rank.device).bernoulli(0.5)


def in_a_step(rank):
    class Noisy(model.Model):
        def train_one_batch(self):
            return tensor.zeros(SHAPE, rank.device).gaussian(0, 1)

    return Noisy()()


def in_an_operator(rank):
    class Noise(autograd.Operator):
        def forward(self, x):
            return tensor.zeros(SHAPE, rank.device).uniform(-1, 1).data

    return Noise()(rank.parameter([0.0]))[0]


class Projection(layer.Layer):
    def initialize(self, x):
        self.fixed = tensor.random((3, 3), x.device)

    def forward(self, x):
        return x


@worlds(2, transports=["shm", "nccl"])
@pytest.mark.parametrize("draw", [dropout, recorded, in_a_step, in_an_operator])
def test_noise_differs_and_weights_do_not(ranks, draw):
    def drawn(rank):
        runs = []
        for _ in range(2):
            rank.device.SetRandSeed(7)
            noise = [each > 0 for each in values([draw(rank), draw(rank)])]
            autograd.dropout(x := tensor.ones((1 + rank.index, 3), rank.device))
            with autograd.record():
                dense, projection = layer.Linear(3), Projection()
                projection(dense(x))
            data = tensor.random((4,), rank.device)
            runs.append((noise, values([dense.W, projection.fixed, data])))
        return runs

    results = ranks(drawn)
    assert_identical([weights for runs in results for _, weights in runs])
    for (first, _), (again, _) in results:
        assert_array_equal(first, again)
    masks = [mask for runs in results for mask in runs[0][0]]
    for index, mask in enumerate(masks):
        assert all(0.42 < (mask != other).mean() < 0.58 for other in masks[:index])


@worlds(2, transports=["shm", "nccl"])
def test_a_recurrent_stack_drops_differently(ranks):
    def outputs(rank):
        rank.device.SetRandSeed(7)
        stack = layer.CudnnRNN(4, num_layers=2, dropout=0.5)
        return values([stack(tensor.ones((2, 3, 4), rank.device)), stack.W])

    (first, weights), (second, same_weights) = ranks(outputs)
    assert_array_equal(weights, same_weights)
    assert not np.array_equal(first, second)
