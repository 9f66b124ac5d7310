"""DiLoCo, against its definition in NumPy."""

import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exchange import flat, groups_of, loss_with, values
from support.ranks import worlds
from support.steps import (
    SIZES,
    THRESHOLD,
    TWO_AND_THREE,
    fresh,
    gradients,
    start,
    take_steps,
)

from singa import autograd, checkpoint, dist, opt, tensor
from singa.errors import DistributedError
from singa.layer import Linear


def after_diloco(size, steps, every, delay, lr=0.7, momentum=0.9, mix=0.5, given=gradients):
    anchor = flat(start()).astype(np.float64)
    own, inner = np.tile(anchor, (size, 1)), 0
    outer, change = np.zeros_like(anchor), np.zeros_like(anchor)
    fragments = groups_of(SIZES, THRESHOLD)
    for step in range(1, steps + 1):
        inner = 0.5 * inner + np.array([flat(given(rank, step - 1)) for rank in range(size)])
        own -= 0.1 * inner
        for number, part in enumerate(fragments, 1):
            first = number * every // len(fragments) or every
            if step in range(first, steps + 1, every):
                change[part] = anchor[part] - own[:, part].mean(axis=0)
            if step - delay in range(first, steps + 1, every):
                outer[part] = momentum * outer[part] + change[part]
                anchor[part] -= lr * (change[part] + momentum * outer[part])
                kept = mix if delay else 0
                own[:, part] = kept * own[:, part] + (1 - kept) * anchor[part]
    return own


@TWO_AND_THREE
@pytest.mark.parametrize(("every", "delay"), [(6, 2), (3, 0), (2, 1)])
def test_diloco_follows_its_definition_and_sends_the_model_once_a_round(ranks, every, delay):
    def train(rank):
        sgd = rank.optimizer(opt.SGD(0.1, 0.5), strategy=dist.DiLoCo(every, delay=delay))
        found = take_steps(sgd, parameters := fresh(rank), range(12))
        sgd.average(parameters)
        return found, flat(values(parameters)), sgd.stats()["bytes_sent"]

    results, means, sent = zip(*ranks(train), strict=True)
    expected = after_diloco(ranks.size, 12, every, delay)
    assert_allclose(results, expected, atol=2e-5)
    assert_allclose(means[0], expected.mean(axis=0), atol=2e-5)
    assert set(sent) == {4 * sum(SIZES) * (12 // every + 1)}  # The last is the average.


@worlds(2, transports=["shm", "mpi"])
def test_diloco_waits_for_no_rank_until_a_round_is_due(ranks, tmp_path):
    """Rank 1 stands still while rank 0 begins a round at step 2 and goes on to step 6."""

    def train(rank):
        sgd = rank.optimizer(opt.SGD(0.1, 0.5), strategy=dist.DiLoCo(8, delay=6))
        parameters = fresh(rank)
        with checkpoint.Checkpointer(tmp_path / "saved", parameters, sgd) as saver:
            for step in range(16):
                while (rank.index, step) == (1, 1) and not (tmp_path / "ahead").exists():
                    time.sleep(0.01)
                result = take_steps(sgd, parameters, [step])
                saver.step()
                if (rank.index, step) == (0, 5):
                    (tmp_path / "ahead").touch()
        return result

    assert_allclose(ranks(train), after_diloco(2, 16, 8, 6), atol=2e-5)


@worlds(2, transports=["shm", "mpi", "nccl"])
@pytest.mark.parametrize("difference", ["lr", "steps"])
def test_diloco_ranks_that_differ_fail_before_a_round_is_applied(doomed_ranks, difference):
    def train(rank):
        strategy = dist.DiLoCo(8, lr=0.5 if difference == "lr" and rank.index else 0.7, delay=2)
        sgd, parameters = rank.optimizer(strategy=strategy), fresh(rank)
        with pytest.raises(DistributedError, match=r"disagree: .* step \d of DiLoCo"):
            take_steps(sgd, parameters, range(1 if difference == "steps" and rank.index else 8))
            sgd.average(parameters)
        assert not any(np.any(each) for each in values(strategy.moments.values()))

    doomed_ranks(train)


@worlds(2, transports=["shm", "mpi"])
def test_a_signal_stops_diloco_within_twice_its_delay_also_while_accumulating(ranks, tmp_path):
    def train(rank):
        sgd, parameters = rank.optimizer(strategy=dist.DiLoCo(8, delay=2)), fresh(rank)
        saver = checkpoint.Checkpointer(tmp_path / "saved", parameters, sgd)
        with pytest.raises(checkpoint.Stopped), saver:
            for batch in range(20):
                with sgd.accumulate(batch % 2 == 0):
                    take_steps(sgd, parameters, [batch])
                if (rank.index, batch) == (1, 4):
                    signal.raise_signal(signal.SIGTERM)
                saver.step()
        return sgd.iter

    assert ranks(train) == [6, 6]  # Sent after step 2, told with the vote of step 4.


@worlds(2, transports=["shm"])
@pytest.mark.parametrize(("every", "delay"), [(4, 1), (4, 3), (6, 0)])
def test_diloco_exchanges_layers_that_take_turns(ranks, every, delay):
    """Rank r pulls all values towards r, so only an exchange brings them near 0.5."""

    def train(rank):
        strategy = dist.DiLoCo(every, lr=1, momentum=0, delay=delay, mix=0)
        sgd = rank.optimizer(opt.SGD(0.02), strategy=strategy)
        trunk, *heads = parameters = [rank.parameter(np.zeros(size)) for size in (8, 8, 3)]
        for step in range(400):
            used = [trunk, heads[step % 2]]
            sgd(loss_with(used, [np.asarray(each) - rank.index for each in used]))
        return flat(values(parameters))

    assert_allclose(ranks(train), 0.5, atol=0.15)


def test_a_round_under_way_leaves_a_frozen_layer_alone():
    sgd, frozen, other = opt.DistOpt(strategy=dist.DiLoCo(4, delay=3)), Linear(2, 2), Linear(2, 2)
    for step in range(9):
        if step == 4:
            frozen.freeze()
            before = tensor.to_numpy(frozen.W)
        with autograd.record():
            sgd(tensor.sum(other(frozen(tensor.ones((1, 2))))))
    assert_array_equal(tensor.to_numpy(frozen.W), before)


@pytest.mark.filterwarnings("ignore:.*_strategy stays")
@pytest.mark.parametrize("by_hand", [False, True])
def test_diloco_does_not_take_loaded_weights_for_progress(tmp_path, by_hand):
    sgd, dense = opt.DistOpt(opt.SGD(0), strategy=dist.DiLoCo(4, delay=2)), Linear(2, 2)

    def train(steps):
        for _ in range(steps):
            with autograd.record():
                sgd(tensor.sum(dense(tensor.ones((1, 2)))))

    dense.W.set_value(5)
    checkpoint.save(tmp_path / "c", dense, opt.DistOpt(opt.SGD(0)))
    dense.W.set_value(0)
    train(5)
    checkpoint.load(tmp_path / "c", dense, None if by_hand else sgd)
    if by_hand:
        sgd.strategy.restart()
    train(12)
    assert_array_equal(tensor.to_numpy(dense.W), 5)


def host_means(size, batches=1, limit=np.inf):
    """The gradient that a rank applies if the odd ranks are on one host and the even on another."""

    def given(rank, step):
        steps, peers = range(batches * step, batches * (step + 1)), range(rank % 2, size, 2)
        mean = np.mean([flat(gradients(peer, each)) for peer in peers for each in steps], axis=0)
        return [mean * min(1, limit / np.linalg.norm(mean))]

    return given


def per_host(rank, **options):
    strategy = dist.DiLoCo(4, delay=2, per_host=True)
    return rank.optimizer(opt.SGD(0.1, 0.5, **options), strategy=strategy)


@worlds(transports=["hosts"])
def test_diloco_per_host_is_diloco_on_each_hosts_mean_gradient(ranks):
    def train(rank):
        found = take_steps(sgd := per_host(rank), parameters := fresh(rank), range(8))
        sgd.average(parameters)
        return found, sgd.stats()["bytes_sent"]

    results, sent = zip(*ranks(train), strict=True)
    assert_array_equal(results[2:], results[:-2])
    expected = after_diloco(ranks.size, 8, 4, 2, given=host_means(ranks.size))
    assert_allclose(results, expected, atol=2e-5)
    assert set(sent) == {3 * 4 * sum(SIZES)}  # Two rounds, and the average.


@worlds(2, transports=["mpi", "nccl"])
def test_diloco_per_host_on_one_host_is_diloco_on_the_mean_gradient(ranks):
    def mean(_, step):
        return [(flat(gradients(0, step)) + flat(gradients(1, step))) / 2]

    results = ranks(lambda rank: take_steps(per_host(rank), fresh(rank), range(5)))
    assert_array_equal(*results)
    assert_allclose(results, after_diloco(2, 5, 4, 2, given=mean), atol=2e-5)


@worlds(3, transports=["hosts"])
def test_diloco_per_host_clips_the_hosts_mean_of_accumulated_batches(ranks):
    def train(rank):
        sgd, parameters = per_host(rank, clip_norm=5.0), fresh(rank)
        for batch in range(12):
            with sgd.accumulate(batch % 2 == 0):
                found = take_steps(sgd, parameters, [batch])
        return found

    results = ranks(train)
    assert_array_equal(results[0], results[2])
    assert_allclose(results, after_diloco(3, 6, 4, 2, given=host_means(3, 2, 5.0)), atol=2e-5)


@worlds(3, transports=["hosts"])
def test_diloco_per_host_compares_the_settings_within_each_host(doomed_ranks):
    def train(rank):
        sgd, parameters = per_host(rank), fresh(rank)
        sgd.lr = 0.1 + rank.index % 2
        before = take_steps(sgd, parameters, [0])
        sgd.lr = 0.1 + rank.index
        with pytest.raises(DistributedError, match=r"lr is 0.1 on rank 0 and 2.1 on rank 2"):
            take_steps(sgd, parameters, [1])
        assert_array_equal(flat(values(parameters)), before)

    doomed_ranks(train)


def test_diloco_per_host_resumes_exactly_or_with_the_mean_if_ranks_have_moved(world, tmp_path):
    def save(rank):
        take_steps(sgd := per_host(rank), parameters := fresh(rank), range(5))
        checkpoint.save(tmp_path / "job", parameters, sgd)
        return flat(values(parameters)), take_steps(sgd, parameters, range(5, 9))

    def resume(rank):
        checkpoint.load(tmp_path / "job", parameters := fresh(rank), sgd := per_host(rank))
        return flat(values(parameters)), take_steps(sgd, parameters, range(5, 9))

    straight = np.array(world("hosts", 3)(save))
    assert_array_equal(world("hosts", 3)(resume), straight)
    for layout in ("shm", 3), ("hosts", 4):
        found = np.array(world(*layout)(resume))
        assert_allclose(found[0, 0], straight[:, 0].mean(axis=0), atol=1e-6)
        assert_array_equal(found[2:], found[:-2])
        assert_array_equal(found[1, 0], found[0, 0])
