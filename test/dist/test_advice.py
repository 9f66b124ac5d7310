"""The share of the time that goes to waiting, and the mode that is named for it."""

import time

import numpy as np
import pytest
from support.exchange import loss_with
from support.ranks import worlds

from singa import dist
from singa.dist.advice import advise


@pytest.mark.parametrize(
    ("share", "hosts", "strategy", "named"),
    [
        (0, 2, "Dense", "no other mode"),
        (0.09, 2, "Sparse", "no other mode"),
        (0.6, 1, "Dense", "slowest rank"),
        (0.15, 2, "Dense", "Half"),  # 15 s of waiting in 100 become 7.5 in 92.5.
        (0.2, 2, "Sharded", "PowerSGD"),  # 20 would become 10 in 90, which is too much.
        (0.11, 2, "Half", "PowerSGD"),
        (0.8, 2, "Dense", "PowerSGD"),
        (0.8, 2, "Half", "DiLoCo"),
        (1, 2, "Dense", "DiLoCo"),
        (0.97, 2, "Dense", "(every=291)"),  # 97 s of waiting beside 3 of work become 0.33.
        (0.2, 2, "Sharded", "whole state"),
        (0.2, 2, "PowerSGD", "DiLoCo"),
        (0.2, 2, "DiLoCo", "larger `every`"),
    ],
)
def test_the_mildest_mode_that_is_enough_is_named(share, hosts, strategy, named):
    assert named in advise(share, hosts, strategy)


@worlds(3, transports=["hosts"])
def test_the_share_is_that_of_the_rank_that_waits(ranks):
    def step(rank):
        sgd = rank.optimizer()
        time.sleep(0.2)  # Setting up does not count.
        start = time.perf_counter()
        time.sleep(0.5 * (rank.index == 1))
        sgd.backward_and_update_half(loss_with([rank.parameter(np.zeros(4))], [np.ones(4, "f")]))
        stats = sgd.stats()
        return stats, time.perf_counter() - start

    (early, seconds), (late, _), _ = ranks(step)
    assert early["wait_seconds"] / seconds <= early["wait_share"] <= 1
    assert early["wait_share"] > late["wait_share"]
    assert early.advice == advise(early["wait_share"], 2, "Half")


@worlds(3, transports=["hosts"])
def test_a_wait_within_a_host_is_not_blamed_on_the_link(ranks):
    def wait(rank):
        dist.all_reduce_local(t := rank.tensor([1.0]))
        sgd = rank.optimizer(strategy=dist.DiLoCo(per_host=True))
        time.sleep(0.3 * (rank.index == 2))
        dist.all_reduce_local(t)
        np.asarray(t)
        return sgd.stats().advice

    assert "slowest rank" in ranks(wait)[0]
