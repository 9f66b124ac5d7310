"""Optimizers with `params`, and batches with weights, against one process of PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.devices import require_module
from support.exchange import assert_identical, flat, loss_with, normal, values
from support.ranks import worlds

from singa import autograd, opt, tensor
from singa.errors import ArgumentError

SHAPES = [(4, 3), (3, 2)]


def loss_of(first, second, x, y):
    return autograd.mse_loss(autograd.matmul(autograd.tanh(autograd.matmul(x, first)), second), y)


def batch(step, size):
    return normal([(size, 4), (size, 2)], 1, step)


def trained_by_torch(steps, size):
    """Each layer has an optimizer and a limit of its own, and they take turns."""
    torch = require_module("torch")
    first, second = weights = [torch.tensor(each, requires_grad=True) for each in normal(SHAPES, 0)]
    optimizers = torch.optim.SGD([first], 0.1, 0.9), torch.optim.Adam([second], 0.01)
    for step in range(steps):
        x, y = map(torch.tensor, batch(step, size))
        for weight, optimizer in zip(weights, optimizers, strict=True):
            optimizer.zero_grad()
            ((torch.tanh(x @ first) @ second - y) ** 2).mean().backward(inputs=[weight])
            torch.nn.utils.clip_grad_norm_([weight], 0.9)
            optimizer.step()
    return flat([each.detach().numpy() for each in weights])


def optimizers_of(rank, first, second):
    inner = (
        opt.SGD(0.1, 0.9, params=[first], clip_norm=0.9),
        opt.Adam(0.01, params=[second], clip_norm=0.9),
    )
    return [rank.optimizer(each) for each in inner]


@worlds(2, transports=["shm", "nccl"])
def test_each_optimizer_exchanges_only_its_own(ranks):
    def train(rank):
        weights = [rank.parameter(each) for each in normal(SHAPES, 0)]
        optimizers = optimizers_of(rank, *weights)
        for step in range(4):
            x, y = (rank.tensor(each[rank.index :: 2]) for each in batch(step, 8))
            for each in optimizers:
                each(loss_of(*weights, x, y))
        return values(weights), [each.stats()["bytes_sent"] for each in optimizers]

    results = ranks(train)
    assert_identical([weights for weights, _ in results])
    assert_allclose(flat(results[0][0]), trained_by_torch(4, 8), atol=1e-6)
    assert results[0][1] == [4 * 4 * 12, 4 * 4 * 6]


@worlds(1, 2, transports=["shm", "nccl"])
def test_batches_weighted_by_their_sizes_equal_one_large_batch(ranks):
    def train(rank):
        weights = [rank.parameter(each) for each in normal(SHAPES, 0)]
        optimizers = optimizers_of(rank, *weights)
        cuts = [[0, 1, 6, 8, 11]] if rank.size == 1 else [[0, 1, 6, 8], [8, 11]]
        own = cuts[rank.index]
        for step in range(4):
            for each in optimizers:
                for start, stop in zip(own, own[1:], strict=False):  # noqa: RUF007
                    x, y = (rank.tensor(rows[start:stop]) for rows in batch(step, 11))
                    with each.accumulate(stop != own[-1], weight=len(x)):
                        each(loss_of(*weights, x, y))
        return values(weights)

    results = ranks(train)
    assert_identical(results)
    assert_allclose(flat(results[0]), trained_by_torch(4, 11), atol=1e-6)


@worlds(2, transports=["shm"])
def test_weights_count_only_the_ranks_that_have_a_batch(ranks):
    def train(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        batches = [[(4, 1), (np.nan, 0), (7, 5)], [(8, 3), (2, 9)]][rank.index]
        with sgd.join():
            for gradient, weight in batches:
                with sgd.accumulate(False, weight):
                    sgd(loss_with([p], [np.float32([gradient])]))
        return tensor.to_numpy(p).item()

    assert ranks(train) == pytest.approx([-(4 + 3 * 8) / 4 - 2 - 7] * 2)


def test_bad_weights_lose_nothing():
    sgd, p = opt.DistOpt(opt.SGD(1)), tensor.Tensor((1,), stores_grad=True)

    def train(gradient, *settings):
        with sgd.accumulate(*settings):
            sgd(loss_with([p], [np.float32([gradient])]))

    with pytest.raises(ArgumentError, match="have a weight of 0"):
        train(100, False, 0)
    train(4, True, 3)
    for bad in -1, np.nan, np.inf, "2":
        with pytest.raises(ArgumentError, match="weight must be a number"):
            train(100, True, bad)
    with pytest.raises(ArgumentError, match="some batches of this step have a weight"):
        train(100, False)
    train(8, False, 1)
    assert values([p]) == [-5]


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("both", [False, True])
def test_join_serves_every_optimizer_with_its_settings_and_own_state(ranks, both):
    def train(rank):
        class Own(opt.Optimizer):
            def __init__(self, **options):
                super().__init__(1, **options)
                self.velocity, self.updates, self.rank = {}, 0, rank.index

            def apply(self, name, value, gradient):
                self.updates += 1
                self.velocity[value] = self.velocity.get(value, 0) + tensor.to_numpy(gradient)
                value -= rank.tensor(self.velocity[value] * self.updates)

        p, q = rank.parameter([0.0]), rank.parameter([0.0])
        sgd, own = rank.optimizer(opt.SGD(1, params=p)), rank.optimizer(Own(params=q))
        for _ in range(2):
            with sgd.join(), own.join() if both else own.accumulate(False):
                for _ in range(1 + rank.index):
                    for each in sgd, own:
                        each(loss_with([p, q], np.float32([[1], [1]])))
                    sgd.lr = sgd.lr.init_value / 2
        return flat(values([p, q])).tolist(), own.opt.rank

    assert ranks(train) == [([-1.875, -(1 + 4 + 9 + 16)], index) for index in range(2)]
