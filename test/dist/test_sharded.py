"""Sharded, against Adam in NumPy and against dense training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import resumable
from support.exchange import assert_identical, flat, loss_with, normal, values
from support.ranks import worlds
from support.steps import (
    OPTIMIZERS,
    SIZES,
    THRESHOLD,
    fresh,
    gradients,
    start,
    take_steps,
    with_a_nan,
)

from singa import autograd, checkpoint, dist, opt, tensor
from singa.errors import ArgumentError, DataError


@worlds(2, 3)
def test_sharded_is_adam_on_the_mean_gradient_with_a_share_of_the_state(ranks):
    def train(rank):
        sgd = rank.optimizer(opt.Adam(0.01), strategy=dist.Sharded(1))
        found = take_steps(sgd, parameters := fresh(rank), range(3))
        held = [sgd.opt.m[sgd.opt.name_of(each)] for each in parameters]
        return found, [getattr(each, "values", each).size() for each in held]

    expected, m, v = flat(start()).astype(np.float64), 0, 0
    for step in range(3):
        g = np.mean([flat(gradients(rank, step)) for rank in range(ranks.size)], axis=0)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        unbiased = m / (1 - 0.9 ** (step + 1)), v / (1 - 0.999 ** (step + 1))
        expected -= 0.01 * unbiased[0] / (np.sqrt(unbiased[1]) + 1e-8)
    results, held = zip(*ranks(train), strict=True)
    assert_identical([[each] for each in results])
    assert_allclose(results[0], expected, atol=1e-5)
    assert np.sum(held, axis=0).tolist() == SIZES
    assert np.max(held, axis=0).tolist() == [-(-size // ranks.size) for size in SIZES]


@worlds(1, 2, 3, transports=["shm"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sharded_gives_dense_trainings_result(ranks, name):
    def train(rank, strategy, options):
        sgd, parameters = (
            rank.optimizer(OPTIMIZERS[name](**options), strategy=strategy),
            fresh(rank),
        )
        sgd.register([parameters[4]], {"lr": 0.05})
        for step in range(6):
            with sgd.accumulate(step in (2, 3)):
                # Step 5 trains other layers, and so has other buckets.
                some = slice(2, None) if step == 5 else slice(None)
                given = (with_a_nan if "skip_nonfinite" in options else gradients)(rank.index, step)
                sgd(loss_with(parameters[some], given[some]))
        return flat(values(parameters))

    def both(rank):
        return [
            [train(rank, strategy, options) for strategy in (dist.Sharded(THRESHOLD), "dense")]
            for options in ({}, {"clip_norm": 2.0}, {"clip_norm": 2.0, "skip_nonfinite": True})
        ]

    for found, expected in zip(*np.transpose(ranks(both), (2, 1, 0, 3)), strict=True):
        assert_identical([[each] for each in found])
        assert np.isfinite(found).all()
        assert_allclose(found, expected, atol=2e-6)


@worlds(2, transports=["shm"])
def test_sharded_trains_float16_parameters(ranks):
    def train(rank):
        sgd = rank.optimizer(opt.SGD(0.1, 0.9), strategy=dist.Sharded(THRESHOLD))
        parameters = [rank.parameter(each.astype(np.float16)) for each in start()]
        return take_steps(sgd, parameters, range(2))

    first, second = (flat(gradients(0, step)) / 2 + flat(gradients(1, step)) / 2 for step in (0, 1))
    assert_identical([[each] for each in ranks(train)])
    assert_allclose(ranks(train)[0], flat(start()) - 0.19 * first - 0.1 * second, atol=5e-3)


class Scaling(opt.SGD):
    def update_all(self, pairs, grad_scale=1.0):
        super().update_all(pairs, grad_scale / sum(each.l2() for each, _ in pairs))


@pytest.mark.parametrize("kind", [resumable.Own, Scaling])
def test_sharded_refuses_an_optimizer_that_may_need_whole_parameters(kind):
    sgd, parameter = opt.DistOpt(kind(), strategy=dist.Sharded(1)), tensor.ones((4,))
    parameter.stores_grad = True
    with autograd.record(), pytest.raises(ArgumentError, match=f"{kind.__name__} .* sharded"):
        sgd(loss_with([parameter], normal([(4,)], 0)))
    assert_array_equal(np.asarray(parameter), 1)


@worlds(2, transports=["shm"])
def test_one_ranks_shards_do_not_pass_for_the_whole_state(ranks, tmp_path):
    def rescue(rank):
        sgd, path = rank.optimizer(opt.Adam(), strategy=dist.Sharded(1)), tmp_path / str(rank.index)
        take_steps(sgd, parameters := fresh(rank), range(1))
        checkpoint.save(path, parameters, sgd.opt)
        with pytest.raises(DataError, match="shard"):
            checkpoint.load(path, fresh(rank), opt.Adam())
        checkpoint.load(path, loaded := fresh(rank), None)
        return flat(values(loaded)), flat(values(parameters))

    for found, expected in ranks(rescue):
        assert_array_equal(found, expected)


def test_sharded_state_loads_on_any_number_of_ranks_and_without_sharding(world, tmp_path):
    def alike(rank, step):  # So that the number of ranks does not change the mean.
        return gradients(0, step)

    def leg(number, strategy):
        def train(rank):
            sgd, parameters = rank.optimizer(opt.AdamW(0.01), strategy=strategy), fresh(rank)
            if number:
                checkpoint.load(tmp_path / str(number - 1), parameters, sgd)
            found = take_steps(sgd, parameters, [2 * number, 2 * number + 1], alike)
            checkpoint.save(tmp_path / str(number), parameters, sgd)
            return found

        return train

    sharded = dist.Sharded(1)
    legs = (2, sharded), (3, sharded), (1, sharded), (2, sharded), (2, "dense"), (3, sharded)
    legs += (3, dist.Sharded(400)), (3, sharded)
    for number, (size, strategy) in enumerate(legs):
        found = world("shm", size)(leg(number, strategy))[0]
    (expected,) = world("shm", 1)(
        lambda rank: take_steps(rank.optimizer(opt.AdamW(0.01)), fresh(rank), range(16), alike)
    )
    assert_allclose(found, expected, atol=2e-6)
