"""Ranks that have different numbers of batches, or take different branches."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exchange import assert_identical, flat, loss_with, normal, values
from support.ranks import worlds

from singa import autograd, layer, opt
from singa.errors import DistributedError

SHAPES = [(5,), (200,)]


def by_update(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)


def by_all_reduce(sgd, loss):
    pairs = list(autograd.backward(loss))
    sgd.fused_all_reduce([g for _, g in pairs])
    for p, g in pairs:
        sgd.update(p, g)


STEPS = {
    "dense": lambda sgd, loss: sgd.backward_and_update(loss, 0),
    "update": by_update,
    "all_reduce": by_all_reduce,
    "half": lambda sgd, loss: sgd.backward_and_update_half(loss, 0),
    "partial": lambda sgd, loss: sgd.backward_and_partial_update(loss, 0),
    "top": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 0, 0.1, True),
    "threshold": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 0, 2.0),
}


@worlds(2, 3)
@pytest.mark.parametrize("kind", STEPS)
def test_join_lets_ranks_with_fewer_batches_finish(ranks, kind):
    batches = [(2, 4, 1), (3, 2, 3), (2, 2, 2)]

    def epochs(rank):
        sgd = rank.optimizer(opt.SGD(1.0, 0.5))
        parameters = [rank.parameter(np.zeros(shape)) for shape in SHAPES]
        for epoch, counts in enumerate(batches):
            with sgd.join():
                for step in range(counts[rank.index]):
                    gradients = normal(SHAPES, epoch, step, rank.index)
                    STEPS[kind](sgd, loss_with(parameters, gradients))
            sgd.all_reduce(metric := rank.tensor([1.0]))
            assert float(metric) == rank.size
        if kind == "partial":
            sgd.average(parameters)
        return flat(values(parameters)), sgd.opt.iter

    results, steps = zip(*ranks(epochs), strict=True)
    assert_identical(results)
    assert set(steps) == {0 if kind in ("update", "all_reduce") else 9}
    if kind in ("dense", "update", "all_reduce", "half"):
        expected = velocity = 0
        for epoch, counts in enumerate(batches):
            for step in range(max(counts)):
                active = [index for index in range(ranks.size) if step < counts[index]]
                mean = np.mean([flat(normal(SHAPES, epoch, step, index)) for index in active], 0)
                velocity = 0.5 * velocity + mean
                expected -= velocity
        assert_allclose(results[0], expected, rtol=0, atol=18 * 2**-9 if kind == "half" else 1e-5)


def error_of(train):
    def attempt(rank):
        with pytest.raises(DistributedError) as caught:
            train(rank, rank.optimizer())
        return str(caught.value)

    return attempt


@worlds(2, transports=["shm", "mpi", "nccl"])
def test_without_join_the_error_suggests_it_and_says_who_did_what(doomed_ranks):
    def train(rank, sgd):
        p = rank.parameter([0.0])
        for _ in range(10 - rank.index):
            sgd(loss_with([p], normal([1], 0)))
        sgd.all_reduce(rank.tensor([1.0]))
        sgd.wait()

    for message in doomed_ranks(error_of(train)):
        assert "same number of batches? If they cannot, use `with sgd.join():`" in message
        report = message[message.index("  rank 1 on ") :].splitlines()
        assert [line.split()[0] for line in report[1:]] == [
            "backward_and_update",
            "all_reduce",  # Of that step's bucket.
            "all_reduce",
        ]


@worlds(2, transports=["shm"])
def test_a_rank_that_never_has_a_batch_is_an_error(doomed_ranks):
    def train(rank, sgd):
        p = rank.parameter([0.0])
        with sgd.join():
            for _ in range(rank.index):
                sgd(loss_with([p], normal([1], 0)))

    for message in doomed_ranks(error_of(train)):
        assert "only for steps like those they have taken" in message


def classify(rank, dense):
    return autograd.softmax_cross_entropy(dense(rank.tensor([[1.0, 2.0]])), rank.tensor([0]))


@worlds(2)
def test_a_layer_that_no_rank_uses_is_no_problem(ranks):
    def train(rank):
        sgd, layers = rank.optimizer(sync_params=False), [layer.Linear(2, 2) for _ in range(3)]
        for step in range(4):
            sgd(classify(rank, layers[step % 2]))
        return [each.b.l1() > 0 for each in layers]

    assert ranks(train) == [[True, True, False]] * 2


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_one_rank_may_build_a_model_of_its_own(ranks, when):
    def train(rank):
        sgd = rank.optimizer(sync_params=False)
        own = [layer.Linear(2, 2) for _ in range(rank.index * (when == "before"))]
        dense = layer.Linear(2, 2)
        own += [layer.Linear(2, 2) for _ in range(rank.index * (when == "after"))]
        sgd(classify(rank, dense))
        return dense.b.l1() > 0

    assert ranks(train) == [True, True]


def bare(rank):
    weights = rank.parameter(np.zeros((2, 2)))
    return lambda x: autograd.matmul(x, weights)


TEMPLATE = layer.Linear(2, 2)


@worlds(2, transports=["shm"])
@pytest.mark.parametrize(
    ("make", "kind", "steps_together"),
    [
        (bare, "dense", 0),
        (lambda rank: layer.Linear(2), "update", 0),
        (lambda rank: copy.deepcopy(TEMPLATE), "all_reduce", 0),
        *[(bare, kind, 2) for kind in ("dense", "update", "all_reduce")],
    ],
)
def test_unrelated_gradients_are_never_applied(doomed_ranks, make, kind, steps_together):
    def diverge(rank):
        sgd, branches = rank.optimizer(), [make(rank), make(rank)]
        for step in range(steps_together):
            STEPS[kind](sgd, classify(rank, branches[step]))
        before = values([branches[rank.index](rank.tensor([[1.0, 2.0]]))])
        with pytest.raises(DistributedError, match=r"disagree|different parameters"):
            STEPS[kind](sgd, classify(rank, branches[rank.index]))
        assert_array_equal(values([branches[rank.index](rank.tensor([[1.0, 2.0]]))]), before)
        return True

    assert doomed_ranks(diverge) == [True, True]


@worlds(2, transports=["shm"])
def test_an_idle_rank_takes_the_steps_that_it_missed_before_it_copies_the_state(ranks):
    class Counting(opt.SGD):
        calls = 0

        def step(self):
            super().step()
            self.calls += 1
            if self.iter == 3:
                self.phase = "late"  # No copy of numbers and tensors brings this.

    def uneven(rank):
        sgd, p = rank.optimizer(Counting(1.0)), rank.parameter([0.0])
        with sgd.join():
            for _ in range(4 if rank.index else 1):
                sgd(loss_with([p], [np.float32([1])]))
        return sgd.iter, sgd.opt.calls, sgd.opt.phase, sgd.scheduler.consistency.steps

    assert ranks(uneven) == [(4, 4, "late", 4)] * 2
