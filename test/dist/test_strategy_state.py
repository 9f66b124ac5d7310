"""What Sharded, PowerSGD and DiLoCo must all do: resume, skip steps, and refuse bad use."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import resumable
from support.exchange import assert_identical, flat, values
from support.ranks import worlds
from support.steps import fresh, gradients, take_steps, with_a_nan

from singa import checkpoint, dist, opt
from singa.errors import ArgumentError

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
