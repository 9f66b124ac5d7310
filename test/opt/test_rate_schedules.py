"""Warm-up, step and cosine schedules."""

import pytest
from support.devices import require_module

from singa import checkpoint, layer, opt
from singa.errors import ArgumentError


def rates(optimizer, steps):
    return [(optimizer.setting("lr"), optimizer.step())[0] for _ in range(steps)]


def warm_cosine(schedulers, sgd):
    parts = schedulers.LinearLR(sgd, 1 / 4, total_iters=3), schedulers.CosineAnnealingLR(sgd, 8)
    return schedulers.SequentialLR(sgd, parts, [3])


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (opt.StepDecay(0.4, [7, 2], 0.5), lambda s, sgd: s.MultiStepLR(sgd, [2, 7], 0.5)),
        (opt.CosineDecay(0.4, 11, 0.1), lambda s, sgd: s.CosineAnnealingLR(sgd, 11, 0.1)),
        (opt.WarmUp(0.4, 4), lambda s, sgd: s.LinearLR(sgd, 1 / 5, total_iters=4)),
        (opt.WarmUp(opt.CosineDecay(0.4, 8), 3), warm_cosine),
    ],
)
def test_they_are_pytorch_s(ours, make):
    torch = require_module("torch")
    sgd = torch.optim.SGD([torch.zeros(1)], 0.4)
    theirs = make(torch.optim.lr_scheduler, sgd)
    expected = [(theirs.get_last_lr()[0], sgd.step(), theirs.step())[0] for _ in range(12)]
    assert rates(opt.SGD(ours), 12) == pytest.approx(expected, abs=1e-7)


def test_a_cosine_stays_at_its_end():
    assert rates(opt.SGD(opt.CosineDecay(1, 2, 0.5)), 5) == [1, 0.75, 0.5, 0.5, 0.5]


def test_a_checkpoint_keeps_nested_schedules_and_their_lists(tmp_path):
    model = layer.Linear(1, 1)
    saved = opt.SGD(opt.WarmUp(opt.StepDecay(1, [1, 3], 0.5), 3))
    saved.lr.init_value = 8
    assert rates(saved, 2) == [2, 4]
    checkpoint.save(tmp_path / "c", model, saved)
    resumed = opt.SGD(opt.WarmUp(opt.StepDecay(0.1, []), 100))
    checkpoint.load(tmp_path / "c", model, resumed)
    assert rates(resumed, 5) == [6, 8, 4, 4, 2]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: opt.StepDecay(1, 30), "list of steps, not 30"),
        (lambda: opt.StepDecay(1, [-1]), "a milestone must be"),
        (lambda: opt.StepDecay(1, [1], -1), "must not be negative"),
        (lambda: opt.CosineDecay(1, 0), "decay_steps must be"),
        (lambda: opt.WarmUp(1, 0.1), "steps must be"),
    ],
)
def test_bad_arguments(make, problem):
    with pytest.raises(ArgumentError, match=problem):
        make()
