"""Batch norm across ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.exchange import assert_identical, flat, normal, values
from support.ranks import worlds

from singa import autograd, layer, tensor


def run(norm, x, weights, dev):
    """The output, the gradients of its weighted sum, and the running statistics."""
    x = tensor.from_numpy(x, dev)
    x.stores_grad = True
    norm.set_params(scale=np.float32([1, -2, 0.5]), bias=np.float32([0, 1, 2]))
    y = norm(x)
    loss = autograd.reduce_sum(autograd.mul(y, tensor.from_numpy(weights, dev)), keepdims=0)
    found = autograd.gradients(loss)
    gradients = found[x], found[norm.scale], found[norm.bias]
    return values([y, *gradients, norm.running_mean, norm.running_var])


@worlds(2, 3)
@pytest.mark.parametrize("shape", [(8, 3), (8, 3, 4, 5)])
def test_it_equals_one_rank_on_all_samples(ranks, shape):
    x, weights = normal([shape] * 2, 0)
    x += np.arange(8, dtype="f").reshape(-1, *[1] * (len(shape) - 1))  # Each rank has its own mean.

    def share(rank):
        rank.optimizer()
        mine = (np.array_split(each, rank.size)[rank.index] for each in (x, weights))
        return run(layer.SyncBatchNorm2d(3), *mine, rank.device)

    y, dx, dscale, dbias, mean, variance = zip(*ranks(share), strict=True)
    assert_identical(list(zip(mean, variance, strict=True)))
    ours = np.vstack(y), np.vstack(dx), sum(dscale), sum(dbias), mean[0], variance[0]
    for found, expected in zip(ours, run(layer.BatchNorm2d(3), x, weights, None), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@worlds(2)
def test_evaluation_needs_no_other_rank_and_idle_ranks_count_for_nothing(ranks):
    def train(rank):
        sgd, norm = rank.optimizer(), layer.SyncBatchNorm2d(2, momentum=1)
        with sgd.join():
            for step in range(1 + rank.index):
                x = rank.tensor([[0.0, 1.0], [4.0 * step, 3.0]])
                sgd(autograd.softmax_cross_entropy(norm(x), rank.tensor([0, 1])))
        autograd.training = False
        if rank.index == 1:
            norm(x)
        return flat(values([norm.running_mean, norm.running_var]))

    assert_allclose(ranks(train)[1], [2, 2, 8, 2])


@worlds(1, 3)
def test_average_reaches_parameters_and_statistics_in_closures(ranks):
    def average(rank):
        norm = layer.BatchNorm2d(2)
        for each in norm.get_states().values():
            each.to_device(rank.device)
            each.set_value(rank.index)
        rank.optimizer().average([lambda x: norm(x)])
        return flat(values(norm.get_states().values()))

    assert_allclose(ranks(average), (ranks.size - 1) / 2)
