"""Dense data-parallel training equals training on the whole batch."""

import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exchange import assert_identical, flat, loss_with, normal, values
from support.ranks import worlds

from singa import autograd, device, opt, tensor
from singa._core.memory import pool_statistics
from singa.dist.control.group import Group
from singa.dist.step.buckets import BucketPlan, default_split
from singa.errors import ArgumentError, DistributedError

BATCH, STEPS = 4, 3

LONG = 20_480  # A shorter sum may travel with its signature, and not over the wire.


def plain_loop(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)


def summing_loop(sgd, loss):
    pairs = []
    for p, g in autograd.backward(loss):
        sgd.all_reduce(g.data)
        pairs.append((p, g))
    sgd.wait()
    for p, g in pairs:
        sgd.update(p, g)


LOOPS = {
    "update": plain_loop,
    "all_reduce": summing_loop,
    "default": lambda sgd, loss: sgd(loss),
    "unfused": lambda sgd, loss: sgd.backward_and_update(loss, 0),
    "fused": lambda sgd, loss: sgd.backward_and_update(loss, threshold=10**9),
}


def momentum_sgd():
    return opt.SGD(0.1, 0.9, weight_decay=0.01, nesterov=True)


def train(sgd, dev, loop, ranks, rows=slice(None)):
    device.get_default_device().SetRandSeed(0)
    conv, pool, dense = autograd.Conv2d(2, 3, 3), autograd.MaxPool2d(2), autograd.Linear(12, 5)
    for step in range(STEPS):
        (images,) = normal([(ranks * BATCH, 2, 6, 6)], step)
        labels = np.random.default_rng(step).integers(5, size=len(images))
        x, y = tensor.from_numpy(images[rows], dev), tensor.from_numpy(labels[rows], dev)
        logits = dense(autograd.flatten(pool(autograd.relu(conv(x)))))
        loop(sgd, autograd.softmax_cross_entropy(logits, y))
    return flat(values([conv.W, conv.b, dense.W, dense.b]))


@worlds()
def test_every_loop_equals_one_rank_on_the_whole_batch(ranks):
    def all_loops(rank):
        rows = slice(rank.index * BATCH, (rank.index + 1) * BATCH)
        return {
            name: train(rank.optimizer(momentum_sgd()), rank.device, loop, rank.size, rows)
            for name, loop in LOOPS.items()
        }

    results = ranks(all_loops)
    whole = train(momentum_sgd(), device.create_cpu_device(), LOOPS["default"], ranks.size)
    for name in LOOPS:
        assert_identical([result[name] for result in results])
        assert_allclose(results[0][name], whole, rtol=1e-4, atol=1e-5, err_msg=name)
    # MPI and NCCL choose the order of three terms by their position in the message.
    exact = ranks.size < 3 or ranks.transport in ("shm", "hosts")
    assert_allclose(results[0]["fused"], results[0]["unfused"], rtol=0, atol=0 if exact else 1e-6)


@worlds(2)
def test_small_gradients_share_exchanges(ranks):
    def count(rank):
        counts = []
        for threshold in 0, 25, 10**9, None:
            sgd, parameters = rank.optimizer(), [rank.parameter(np.zeros(10)) for _ in range(12)]
            sgd.backward_and_update(loss_with(parameters, normal([10] * 12, 0)), threshold)
            counts.append(sgd.stats()["exchanges"])
        return counts

    assert ranks(count) == [[12, 4, 1, 3]] * 2


@worlds(2, 3, transports=["shm", "mpi", "hosts"])
@pytest.mark.parametrize("mode", ["update", "update_half", "partial_update", "sparse_update"])
def test_backward_ends_while_the_first_exchange_is_held_open(ranks, mode):
    def held(rank):
        sgd = rank.optimizer()
        transport = sgd.communicator.job.transport(rank.device)
        wire, began, release = transport.wire, threading.Event(), threading.Event()

        class HeldWire:
            def __getattr__(self, name):
                began.set()
                assert release.wait(30), "backward waits for the exchange"
                return getattr(wire, name)

        def last_gradient():
            assert began.wait(30), "the exchange waits for backward"
            release.set()
            return gradient

        gradient = np.full(LONG, rank.index + 1, np.float32)
        parameters = [rank.parameter(np.zeros(LONG)) for _ in range(5)]
        # With state, a first step waits for rank 0's values. Five give each bucket one turn.
        for _ in range(0 if mode.startswith("update") else 5):
            getattr(sgd, f"backward_and_{mode}")(loss_with(parameters, [0 * gradient] * 5), 0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transport, "wire", HeldWire())
            loss = loss_with(parameters, [gradient] * 4 + [last_gradient])
            getattr(sgd, f"backward_and_{mode}")(loss, 0)
        return tensor.to_numpy(parameters[0])

    assert_allclose(ranks(held), -(ranks.size + 1) / 2, rtol=1e-6)


@worlds(2, transports=["shm", "mpi"])
def test_a_bucket_is_updated_while_a_later_one_travels(ranks):
    def held(rank):
        class Telling(opt.SGD):
            def update_all(self, pairs, grad_scale=1.0):
                super().update_all(pairs, grad_scale)
                updated.set()

        class HeldWire:
            def sum(self, values, check):
                assert values.size == LONG or updated.wait(30), "the update waits for all of them"
                wire.sum(values, check)

        sgd, updated, sizes = rank.optimizer(Telling(1.0)), threading.Event(), (LONG, LONG + 1)
        transport = sgd.communicator.job.transport(rank.device)
        wire, parameters = transport.wire, [rank.parameter(np.zeros(n)) for n in sizes]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transport, "wire", HeldWire())
            gradients = [np.full(n, rank.index, np.float32) for n in sizes]
            sgd.backward_and_update(loss_with(parameters, gradients), 0)
        return flat(values(parameters))

    assert_array_equal(ranks(held), -0.5)


@pytest.mark.parametrize(
    "sizes", [[5000, 10, 400000, 500, 25000, 50, 500, 20], [1, 1], [1, 10**4], [3] * 100]
)
def test_even_a_small_network_has_two_buckets(sizes):
    parameters = [tensor.zeros((size,)) for size in sizes]
    assert 2 <= len(BucketPlan(parameters, list(range(len(sizes))), None).buckets) <= 4


def test_the_last_bucket_is_short():
    sizes = [9_000_000, *[100_000] * 15]
    assert default_split(sizes) == [[0], list(range(1, 14)), [14, 15]]
    assert default_split([]) == []


@worlds(2, transports=["shm", "nccl"])
def test_a_repeated_step_is_agreed_on_and_counted(ranks):
    def repeated(rank):
        sgd, p = rank.optimizer(), rank.parameter(np.zeros(10))

        def step(method=sgd):
            method(loss_with([p], [np.ones(10, np.float32)]))

        step()
        step()
        before, passes = sgd.stats(), Group.step
        sgd.scheduler.repeat()
        counted = [sgd.stats()[key] - before[key] for key in ("exchanges", "bytes_sent")]
        outcome = counted, Group.step - passes, tensor.to_numpy(p)[0]
        step(sgd.backward_and_partial_update)
        with pytest.raises(ArgumentError, match="only a step of a capturable strategy"):
            sgd.scheduler.repeat()
        return outcome

    assert ranks(repeated) == [([1, 40], 1, -2)] * 2


@worlds(2, transports=["shm"])
def test_a_repeated_step_is_refused_if_another_rank_does_otherwise(doomed_ranks):
    def differing(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        sgd(loss_with([p], [np.float32([1])]))
        with pytest.raises(DistributedError, match="rank 0 began backward_and_update of 1"):
            sgd.average([p]) if rank.index else sgd.scheduler.repeat()

    doomed_ranks(differing)


@worlds(2, 3)
@pytest.mark.parametrize("loop", ["update", "all_reduce", "default"])
def test_ranks_adopt_the_first_ones_parameters(ranks, loop):
    def step(rank, start, **settings):
        sgd = rank.optimizer(**settings)
        parameters = [rank.parameter([start, 1.0]) for _ in range(2)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            LOOPS[loop](sgd, loss_with(parameters, [np.float32([1, 1])] * 2))
        return flat(values(parameters)).tolist(), len(caught)

    def three_starts(rank):
        own = 5.0 + rank.index
        return step(rank, own), step(rank, 5.0), step(rank, own, sync_params=False)

    for index, (different, equal, unsynced) in enumerate(ranks(three_starts)):
        assert different == ([4, 0] * 2, index == 0)
        assert equal == ([4, 0] * 2, 0)
        assert unsynced == ([4 + index, 0] * 2, 0)


@worlds(2)
def test_update_takes_a_gradient_derived_by_the_program(ranks):
    def halved(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        for program_sums in True, False, True:
            for _, g in autograd.backward(loss_with([p], [np.float32([4 * rank.index + 2])])):
                if program_sums:
                    sgd.all_reduce(g)
                sgd.update(p, g * 0.5)
        return tensor.to_numpy(p).item()

    assert ranks(halved) == [-6, -6]


@worlds(2)
def test_a_users_optimizer_gets_the_mean(ranks):
    def custom(rank):
        class Squaring(opt.Optimizer):
            def apply(self, name, value, gradient):
                value -= gradient * gradient

        sgd, p = rank.optimizer(Squaring(0.1)), rank.parameter([0.0])
        sgd(loss_with([p], [np.float32([2 + 2 * rank.index])]))
        return tensor.to_numpy(p).item(), sgd.opt.iter

    assert ranks(custom) == [(-9, 1)] * 2


@worlds(2)
@pytest.mark.parametrize("other", ["float16", "float32"])
@pytest.mark.parametrize("loop", ["update", "fused"])
def test_float16_parameters_get_a_mean_whose_sum_overflows(ranks, other, loop):
    def step(rank):
        parameters = [rank.parameter(np.zeros(2, dtype)) for dtype in ("float16", other)]
        LOOPS[loop](rank.optimizer(), loss_with(parameters, [np.float16([40000, rank.index])] * 2))
        return values(parameters)

    assert_array_equal(ranks(step), [[[-40000, -0.5]] * 2] * 2)


@worlds(2, transports=["shm", "mpi"])
def test_a_steady_step_takes_no_new_memory(ranks):
    def allocations(rank):
        sgd, p, counts = rank.optimizer(), rank.parameter(np.zeros(10**5)), []
        for step in range(6):
            sgd(loss_with([p], normal([10**5], step)))
            counts.append(pool_statistics()["allocations"])
        return counts[-1] - counts[2]

    assert ranks(allocations) == [0, 0]
