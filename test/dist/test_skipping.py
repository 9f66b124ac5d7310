"""One rank's NaN makes all ranks skip the step, as if that batch had never come."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.exchange import flat, loss_with, normal, values
from support.ranks import worlds

from singa import opt

SHAPES = [(5, 3), (7,), (2, 2)]
MODES = {
    "dense": lambda sgd, loss: sgd.backward_and_update(loss, 0),
    "half": lambda sgd, loss: sgd.backward_and_update_half(loss, 100),
    "partial": lambda sgd, loss: sgd.backward_and_partial_update(loss, 0),
    "top": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 0, 0.2, True),
    "threshold": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 0, 1.0),
}


def train(rank, mode, bad):
    adam = rank.optimizer(opt.Adam(opt.CosineDecay(0.1, 5), skip_nonfinite=bad is not None))
    parameters = [rank.parameter(np.zeros(shape)) for shape in SHAPES]
    for step in range(5):
        gradients = normal(SHAPES, step, rank.index)
        if step == 2 and bad is None:
            continue
        if step == 2 and rank.index == 1:
            gradients[1][-1] = bad
        MODES[mode](adam, loss_with(parameters, gradients))
    return flat(values(parameters)), adam.iter, adam.skipped_steps


@worlds(2, transports=["shm", "nccl"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_skipped_step_leaves_no_trace(ranks, mode, bad):
    def both(rank):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            return train(rank, mode, bad), train(rank, mode, None), [str(w.message) for w in said]

    for (skipping, *counts), (without, *_), said in ranks(both):
        assert_array_equal(skipping, without)
        assert counts == [4, 1]
        assert len(said) == 1
        assert "skipped a step at iter 2" in said[0]


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("mode", ["dense", "top"])
def test_an_idle_rank_learns_of_the_skipped_steps(ranks, mode):
    def uneven(rank):
        sgd, p = rank.optimizer(opt.SGD(1, skip_nonfinite=True)), rank.parameter([0.0])
        with sgd.join(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for gradient in [[2], [4, np.nan, 5]][rank.index]:
                MODES[mode](sgd, loss_with([p], [np.float32([gradient])]))
        return values([p])[0].item(), sgd.iter, sgd.skipped_steps

    assert ranks(uneven) == [(-8, 2, 1)] * 2
