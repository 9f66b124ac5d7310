"""PowerSGD, against its definition in NumPy."""

import numpy as np
from numpy.testing import assert_allclose
from support.exchange import assert_identical, flat, loss_with, normal, values
from support.ranks import worlds
from support.steps import TWO_AND_THREE, fresh, gradients, start, take_steps

from singa import autograd, dist, opt, tensor


def after_powersgd(batches, rank=2, given=gradients):
    """Algorithms 1 and 2 of the paper, with Gram-Schmidt. `batches` has each rank's steps."""
    results = []
    for position, weights in enumerate(start()):
        rows, columns = len(weights), weights.size // len(weights)
        q = np.random.default_rng(0).standard_normal((columns, rank), np.float32)
        errors, weights = np.zeros((len(batches), rows, columns)), weights.reshape(rows, columns)
        for step in range(max(batches)):
            active = [index for index, count in enumerate(batches) if step < count]
            m = errors[active] + [given(each, step)[position].reshape(rows, -1) for each in active]
            if position not in (0, 2, 4):  # The others are vectors, or too small.
                weights = weights - m.mean(axis=0)
                continue
            p = (m @ q).mean(axis=0)
            for i in range(rank):
                p[:, i] -= p[:, :i] @ (p[:, :i].T @ p[:, i])
                p[:, i] /= np.linalg.norm(p[:, i])
            errors[active] = m - p @ p.T @ m
            q = m.mean(axis=0).T @ p
            weights = weights - p @ q.T
        results.append(weights)
    return flat(results)


@TWO_AND_THREE
def test_powersgd_follows_its_definition_and_sends_only_factors(ranks):
    def train(rank):
        sgd = rank.optimizer(strategy=dist.PowerSGD(2))
        return take_steps(sgd, fresh(rank), range(4)), sgd.stats()["bytes_sent"]

    results, sent = zip(*ranks(train), strict=True)
    assert_identical([[each] for each in results])
    assert_allclose(results[0], after_powersgd([4] * ranks.size), atol=1e-4)
    assert set(sent) == {4 * 4 * (2 * (24 + 20 + 17 + 20 + 19 + 23) + 7 + 9 + 2 + 40)}


@worlds(3, transports=["shm"])
def test_powersgd_within_join(ranks):
    def train(rank):
        sgd, parameters = rank.optimizer(strategy=dist.PowerSGD(2)), fresh(rank)
        with sgd.join():
            take_steps(sgd, parameters, range([1, 4, 2][rank.index]))
        return flat(values(parameters)), flat(
            values(map(sgd.strategy.factors.get, parameters[:5:2]))
        )

    results = ranks(train)
    assert_identical(results)
    assert_allclose(results[0][0], after_powersgd([1, 4, 2]), atol=1e-4)


def test_powersgd_is_exact_for_gradients_of_low_rank_even_after_zeros():
    """As those of an embedding are, whose first rows no batch uses."""
    low = np.outer(*normal([(24,), (20,)], 0)) * (np.arange(24) > 9)[:, None].astype(np.float32)
    sgd = opt.DistOpt(opt.SGD(1.0), strategy="powersgd")
    parameter = tensor.Tensor(low.shape, stores_grad=True)
    for factor in 0, 0, 1, 0, 2:
        with autograd.record():
            sgd(loss_with([parameter], [factor * low]))
    assert len(sgd.strategy.factors) == 1
    assert_allclose(np.asarray(parameter), -3 * low, atol=1e-5)


def test_powersgd_stays_finite_after_a_huge_gradient():
    sgd = opt.DistOpt(opt.SGD(1.0, clip_norm=1.0), strategy="powersgd")
    parameter = tensor.Tensor((24, 20), stores_grad=True)
    for step, factor in enumerate([1, 1e21, 1, 1]):
        with autograd.record():
            sgd(loss_with([parameter], [factor * normal([(24, 20)], step)[0]]))
    assert 0 < np.linalg.norm(np.asarray(parameter)) <= 4
