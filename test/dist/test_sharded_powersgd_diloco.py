"""Sharded, PowerSGD and DiLoCo, each against its definition in NumPy."""

import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import resumable
from support.exchange import assert_identical, flat, groups_of, loss_with, normal, values
from support.ranks import worlds

from singa import autograd, checkpoint, dist, opt, tensor
from singa.errors import ArgumentError, DataError, DistributedError
from singa.layer import Linear

# Sizes that 2 or 3 divide, that neither does, and one that leaves a third rank no element.
SHAPES = [(24, 20), (7,), (17, 5, 2, 2), (3, 3), (19, 23), (2,), (40,)]
SIZES, THRESHOLD = [int(np.prod(shape)) for shape in SHAPES], 100
TWO_AND_THREE = worlds(2, 3, transports=["shm", "nccl"])
OPTIMIZERS = {
    "sgd": lambda **options: opt.SGD(0.1, 0.9, 0, 0.01, True, **options),
    "rmsprop": lambda **options: opt.RMSProp(0.01, **options),
    "adagrad": lambda **options: opt.AdaGrad(0.1, **options),
    "adam": lambda **options: opt.Adam(0.01, **options),
    "adamw": lambda **options: opt.AdamW(opt.CosineDecay(0.01, 5), **options),
}


def start():
    return normal(SHAPES, 99)


def fresh(rank):
    parameters = [rank.parameter(each) for each in start()]
    parameters[2].data = parameters[2].data.as_channels_last()
    return parameters


def gradients(rank, step):
    return normal(SHAPES, rank, step)


def take_steps(sgd, parameters, steps, given=gradients):
    for step in steps:
        sgd.backward_and_update(loss_with(parameters, given(sgd.global_rank, step)), THRESHOLD)
    return flat(values(parameters))


def with_a_nan(rank, step):
    """In one rank's shard of one gradient, at step 1."""
    given = gradients(rank, step)
    if (rank, step) == (1, 1):
        given[0][0, 0] = np.nan
    return given


# Sharded.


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


# PowerSGD.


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


# DiLoCo.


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


# All three.

STRATEGIES = {
    "sharded": lambda: dist.Sharded(10),
    "powersgd": lambda: dist.PowerSGD(1),
    "diloco": lambda: dist.DiLoCo(4, delay=2),  # The checkpoint falls within a round.
}


@worlds(2, 3, transports=["shm"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_job_resumes_bit_for_bit(ranks, name, tmp_path):
    def train(rank):
        def begin(seed):
            sgd = rank.optimizer(opt.Adam(0.01), strategy=STRATEGIES[name]())
            return resumable.fresh(rank.device, seed, rank.index), sgd

        model, sgd = begin(1)
        resumable.train(model, sgd, rank.device, 5)
        checkpoint.save(tmp_path / "job", model, sgd)
        straight = resumable.train(model, sgd, rank.device, 6)
        checkpoint.load(tmp_path / "job", model, sgd)
        again = resumable.train(model, sgd, rank.device, 6)
        model, sgd = begin(2)
        checkpoint.load(tmp_path / "job", model, sgd)
        return straight, again, resumable.train(model, sgd, rank.device, 6)

    for results in ranks(train):
        assert_identical([[each] for each in results])


@pytest.mark.parametrize("name", ["powersgd", "diloco"])
def test_a_job_goes_on_with_another_number_of_ranks(world, name, tmp_path):
    def train(rank, steps, resumes=False):
        sgd, parameters = rank.optimizer(opt.SGD(0.1), strategy=STRATEGIES[name]()), fresh(rank)
        if resumes:
            checkpoint.load(tmp_path / "job", parameters, sgd)
        found = take_steps(sgd, parameters, steps, lambda _, step: gradients(0, step))
        if steps.stop == 5:
            checkpoint.save(tmp_path / "job", parameters, sgd)
        return found

    expected = world("shm", 2)(lambda rank: train(rank, range(10)))[0]
    world("shm", 2)(lambda rank: train(rank, range(5)))
    for found in world("shm", 3)(lambda rank: train(rank, range(5, 10), resumes=True)):
        assert_allclose(found, expected, atol=1e-4)


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("name", ["powersgd", "diloco"])
def test_a_skipped_step_leaves_no_trace(ranks, name):
    def train(rank):
        def after(steps):
            inner = opt.SGD(0.1, 0.9, skip_nonfinite=True, clip_norm=5.0)
            sgd = rank.optimizer(inner, strategy=STRATEGIES[name]())
            return take_steps(sgd, fresh(rank), steps, with_a_nan)

        return after(range(8)), after([0, *range(2, 8)])

    for found, expected in ranks(train):
        assert_array_equal(found, expected)


@worlds(2, transports=["shm"])
@pytest.mark.parametrize("name", ["dense", "sharded", "powersgd"])
def test_ranks_that_diloco_left_apart_go_on_alike_with_another_strategy(ranks, name, tmp_path):
    def train(rank):
        sgd = rank.optimizer(opt.Adam(0.01), strategy=STRATEGIES["diloco"]())
        saved = take_steps(sgd, parameters := fresh(rank), range(5))
        checkpoint.save(tmp_path / "job", parameters, sgd)
        sgd, parameters = rank.optimizer(opt.Adam(0.01), strategy=name), fresh(rank)
        with pytest.warns(RuntimeWarning, match="_strategy stays"):
            checkpoint.load(tmp_path / "job", parameters, sgd)
        return saved, flat(values(parameters)), take_steps(sgd, parameters, range(5, 8))

    saved, loaded, later = zip(*ranks(train), strict=True)
    assert_allclose(loaded, [np.mean(saved, axis=0)] * 2, atol=1e-6)
    assert_array_equal(*later)


@pytest.mark.parametrize("name", ["powersgd", "diloco"])
def test_a_strategy_with_state_serves_one_optimizer(name):
    opt.DistOpt(strategy=(strategy := STRATEGIES[name]()))
    with pytest.raises(ArgumentError, match="make one for each"):
        opt.DistOpt(strategy=strategy)


@pytest.mark.parametrize("name", ["sharded", "diloco"])
def test_join_is_refused(name):
    with pytest.raises(ArgumentError, match=f"(?i){name} cannot be used within join"):
        opt.DistOpt(strategy=name).join().__enter__()


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (dist.Sharded, "threshold", [-1, 0.5, None]),
        (dist.PowerSGD, "rank", [0, 1.5, True, "4"]),
        (dist.DiLoCo, "every", [0, 2.0, None]),
        (dist.DiLoCo, "delay", [-1, 50]),
        (dist.DiLoCo, "lr", [-1, np.nan, np.inf]),
        (dist.DiLoCo, "momentum", [1]),
        (dist.DiLoCo, "mix", [1, "half"]),
        (dist.DiLoCo, "per_host", [2, "no"]),
    ],
)
def test_bad_settings_are_refused(kind, name, values):
    for value in values:
        with pytest.raises(ArgumentError, match=f"{kind.__name__}: {name}"):
            kind(**{name: value})
