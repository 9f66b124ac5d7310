"""Ranks whose settings or parameters differ are told so."""

import warnings

import numpy as np
import pytest
from support.exchange import loss_with, values
from support.ranks import worlds

from singa import autograd, opt, tensor
from singa.errors import DistributedError


def by_update(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)


def repeated(sgd, loss):
    sgd.scheduler.repeat() if sgd.iter else sgd(loss)


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("loop", [opt.DistOpt.backward_and_update, by_update, repeated])
def test_a_rate_that_one_rank_changes_stops_the_step(doomed_ranks, loop):
    def train(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        loop(sgd, loss_with([p], [np.float32([1])]))
        if rank.index == 0:
            sgd.lr = 0.25
        with pytest.raises(DistributedError) as error:
            loop(sgd, loss_with([p], [np.float32([1])]))
        return values([p])[0].item(), str(error.value)

    for value, said in doomed_ranks(train):
        assert value == -1
        assert "lr is 0.25 on rank 0 and 1 on rank 1" in said


@pytest.mark.parametrize(
    "change",
    [
        lambda adam, p: setattr(adam, "beta_2", 0.5),
        lambda adam, p: setattr(adam, "iter", 1),
        lambda adam, p: setattr(adam, "skip_nonfinite", True),
        lambda adam, p: setattr(adam.lr, "init_value", 2),
        lambda adam, p: adam.lr_value.set_value(2),
        lambda adam, p: adam.set_clip_norm(1),
        lambda adam, p: adam.register([p], {"weight_decay": 0.1}),
    ],
)
def test_every_setting_is_compared(change):
    p, (one, other) = tensor.ones((1,)), (opt.Adam(opt.Constant(0.1)) for _ in range(2))
    assert one.shared_settings([p]) == other.shared_settings([p])
    change(one, p)
    assert one.shared_settings([p]) != other.shared_settings([p])


@worlds(2, transports=["shm"])
@pytest.mark.parametrize(("disturbed", "partial"), [(False, False), (True, False), (True, True)])
def test_parameters_that_drift_apart_give_one_warning(ranks, disturbed, partial):
    def train(rank):
        sgd, p, q = rank.optimizer(), rank.parameter([0.0]), rank.parameter([0.0])
        step = sgd.backward_and_partial_update if partial else sgd.backward_and_update
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for number in range(201):
                step(loss_with([p, q], np.float32([[1], [rank.index]])), 0)
                if disturbed and number == 5 and rank.index == 0:
                    p.set_value(7)
        return ["drifted apart" in str(each.message) for each in said]

    assert ranks(train) == [[True] * (disturbed and not partial)] * 2
