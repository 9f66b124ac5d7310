"""Each exchange mode against a few lines of NumPy that define it."""

import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.exchange import assert_identical, flat, groups_of, loss_with, normal, selected, values
from support.ranks import worlds

from singa import autograd, opt
from singa.errors import ArgumentError, DistributedError

LR, MOMENTUM, STEPS = 0.5, 0.75, 5
SHAPES = [(7,), (4, 3, 2, 2), (300,), (9, 2), (1,), (20, 11), (5,)]
MODES = {
    "dense": ("backward_and_update", {}),
    "half": ("backward_and_update_half", {}),
    "clipped": ("backward_and_update_half", {"clipping": True, "clip_Value": 0.7}),
    "partial": ("backward_and_partial_update", {}),
    "top": ("backward_and_sparse_update", {"spars": 0.1, "topK": True}),
    "top, forgetting": ("backward_and_spars_update", {"spars": 0.1, "topK": True, "corr": False}),
    "threshold": ("backward_and_spars_update", {"spars": 2.0}),
    "threshold, forgetting": ("backward_and_sparse_update", {"spars": 0.3, "corr": False}),
}


def definition(mode, size, shapes, thresholds):
    """Every rank's parameters, as a flat vector."""
    options = MODES[mode][1]
    p = np.tile(flat(normal(shapes, 99)), (size, 1)).astype("d")
    velocity, rest = np.zeros_like(p), np.zeros(p.shape, "f")
    for step, threshold in enumerate(thresholds):
        groups = groups_of([np.prod(shape) for shape in shapes], threshold)
        g = np.array([flat(normal(shapes, step, index)) for index in range(size)])
        if "clip_Value" in options:
            g = g.clip(-options["clip_Value"], options["clip_Value"])
        if "spars" in options:
            rest = g + rest * options.get("corr", True)
            for index, group in ((i, group) for i in range(size) for group in groups):
                g[index, group] = selected(rest[index, group], options["spars"], "topK" in options)
            rest -= g
        velocity = MOMENTUM * velocity + (g if mode == "partial" else g.mean(0))
        p -= LR * velocity
        if mode == "partial":
            turn = groups[step % len(groups)]
            p[:, turn] = p[:, turn].mean(0)
    return p


def new_parameter(rank, array):
    if array.ndim != 4:
        return rank.parameter(array)
    weights = autograd.Conv2d(array.shape[1], len(array), array.shape[2:]).W  # Channels-last.
    weights.to_device(rank.device)
    weights.copy_from_numpy(array)
    return weights


def check(ranks, mode, shapes, thresholds):
    def train(rank):
        sgd, (method, options) = rank.optimizer(opt.SGD(LR, MOMENTUM), buffSize=8), MODES[mode]
        parameters = [new_parameter(rank, each) for each in normal(shapes, 99)]
        for step, threshold in enumerate(thresholds):
            loss = loss_with(parameters, normal(shapes, step, rank.index))
            getattr(sgd, method)(loss, threshold, **options)
        assert sgd.opt.iter == len(thresholds)
        return flat(values(parameters))

    results = ranks(train)
    if mode != "partial":
        assert_identical(results)
    # Gradients below 4 are off by 2^-10 at each rounding; the steps' weights add up to 5.4.
    tolerance = 2 * 2**-10 * 5.4 if mode in ("half", "clipped") else 1e-5
    assert_allclose(results, definition(mode, ranks.size, shapes, thresholds), 0, tolerance)


@worlds()
@pytest.mark.parametrize("mode", MODES)
def test_mode_matches_its_definition(ranks, mode):
    check(ranks, mode, SHAPES, [60] * STEPS)


@worlds(2, 3)
def test_any_sizes_and_thresholds(ranks):
    """The threshold may change from step to step, and residuals then change their groups."""

    @settings(max_examples=25)
    @given(
        st.sampled_from(list(MODES)),
        st.lists(st.integers(1, 700), min_size=1, max_size=7),
        st.lists(st.integers(0, 1500), min_size=1, max_size=STEPS),
    )
    def holds(mode, sizes, thresholds):
        check(ranks, mode, sizes, thresholds)

    holds()


@worlds(4)
@pytest.mark.parametrize("value", [40000, 1e-6, 1e30, 1e-30, 0])
def test_half_is_right_to_rounding_at_any_scale(ranks, value):
    def step(rank):
        parameters = [rank.parameter(np.zeros(3)) for _ in range(2)]
        gradients = [np.float32([value, -value, value * rank.index / 3]), np.full(3, 40000, "f")]
        rank.optimizer().backward_and_update_half(loss_with(parameters, gradients), 100)
        return flat(values(parameters))

    results = ranks(step)
    assert_identical(results)
    assert_allclose(-results[0], [value, -value, value / 2, *[40000] * 3], rtol=2**-10)


@worlds(2, 3)
@pytest.mark.parametrize("mode", ["dense", "half", "top", "threshold"])
def test_one_ranks_inf_and_nan_reach_all_and_spoil_nothing_else(ranks, mode):
    def step(rank):
        (method, options), p = MODES[mode], rank.parameter(np.zeros(40))
        gradient = np.zeros(40, "f")
        gradient[:4] = [np.inf, -np.inf, np.nan, 3] if rank.index == 1 else [0, 0, 0, 3]
        getattr(rank.optimizer(), method)(loss_with([p], [gradient]), **options)
        return values([p])[0]

    expected = [-np.inf, np.inf, np.nan, -3] + [0] * 36
    assert_allclose(ranks(step), [expected] * ranks.size, rtol=1e-6)


@worlds(2)
def test_partial_update_begins_from_the_first_ranks_parameters(ranks):
    def step(rank):
        parameters = [rank.parameter([10.0 * rank.index]) for _ in range(2)]
        loss = loss_with(parameters, [np.float32([2 * rank.index])] * 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rank.optimizer().backward_and_partial_update(loss, 0)
        return flat(values(parameters)).tolist()

    assert ranks(step) == [[-1, 0], [-1, -2]]


@worlds(2)
def test_stats_count_bytes_exchanges_and_waiting(ranks):
    def measure(rank):
        stats = {}
        for mode in "dense", "half", "partial", "top":
            sgd, (method, options) = rank.optimizer(), MODES[mode]
            parameters = [rank.parameter(np.zeros(1280)) for _ in range(2)]
            start = time.perf_counter()
            for step in range(3):
                loss = loss_with(parameters, normal([1280] * 2, step, rank.index))
                getattr(sgd, method)(loss, 0, **options)
            counts = sgd.stats()
            assert 0 < counts.pop("wait_seconds") < time.perf_counter() - start
            stats[mode] = counts["bytes_sent"], counts["exchanges"]
        return stats

    expected = {
        "dense": (6 * 1280 * 4, 6),
        "half": (6 * (1280 * 2 + 10 * 4), 6),
        "partial": (3 * 1280 * 4, 3),
        "top": (6 * 128 * 8, 6),
    }
    assert ranks(measure) == [expected] * 2


@worlds(2, transports=["shm", "nccl"])
@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        *[
            (MODES[m][0], {"threshold": -1}, "threshold")
            for m in ("dense", "half", "partial", "top")
        ],
        ("backward_and_update", {"threshold": "50"}, "threshold"),
        ("backward_and_update_half", {"clipping": True, "clip_Value": 0}, "clip_Value"),
        ("backward_and_sparse_update", {"spars": 5, "topK": True}, "at most 1, not 5"),
        ("backward_and_sparse_update", {"spars": -0.1}, "0 or more, not -0.1"),
    ],
)
def test_bad_arguments_leave_the_step_to_be_retried(ranks, method, options, message):
    def retry(rank):
        sgd, p = rank.optimizer(), rank.parameter([0.0])
        loss = loss_with([p], [np.float32([2 * rank.index])])
        with pytest.raises(ArgumentError, match=f"{method}: .*{message}"):
            getattr(sgd, method)(loss, **options)
        sgd(loss)
        return values([p])[0].item()

    assert ranks(retry) == [-1, -1]


def refusal(ranks, steps, size=lambda index: 100):
    """What each rank raises when rank 0 takes the first of these steps and the rest the second."""

    def attempt(rank):
        parameters = [rank.parameter(np.ones(size(rank.index))) for _ in range(2)]
        loss = loss_with(parameters, normal([size(rank.index)] * 2, rank.index))
        method, options = steps[rank.index > 0]
        with pytest.raises((ArgumentError, DistributedError)) as caught:
            getattr(rank.optimizer(), method)(loss, **{"threshold": 0} | options)
        assert_array_equal(values(parameters), 1)
        return str(caught.value)

    return ranks(attempt)


@worlds(3)
def test_ranks_that_choose_different_modes_all_raise(doomed_ranks):
    for message in refusal(doomed_ranks, [MODES["partial"], MODES["half"]]):
        assert "rank 0 began backward_and_partial_update" in message
        assert "ranks 1, 2 began backward_and_update_half" in message


@worlds(2, transports=["shm"])
@pytest.mark.parametrize(
    ("options", "sign"),
    [
        ({"spars": 0.2}, "(top 20)"),
        ({"topK": False}, "(by threshold)"),
        ({"threshold": 1000}, "in 1 buckets"),
        ({"spars": 7}, "at most 1, not 7"),
    ],
)
def test_one_ranks_own_settings_raise_on_all(doomed_ranks, options, sign):
    method, usual = MODES["top"]
    for message in refusal(doomed_ranks, [(method, usual), (method, usual | options)]):
        assert sign in message


@worlds(2, transports=["shm", "mpi"])
def test_ranks_with_different_networks_all_raise(doomed_ranks):
    for message in refusal(doomed_ranks, [MODES["dense"]] * 2, lambda index: 100 + index):
        assert "200 elements" in message
        assert "202 elements" in message
