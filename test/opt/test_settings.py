"""A setting takes effect or is refused."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, parameter
from support.exchange import loss_with

from singa import layer, opt, optimizer, tensor
from singa.errors import ArgumentError, DivergenceError


def step(sgd, p, gradient=4):
    sgd(loss_with([p], [np.float32([gradient])]))


class Logging(opt.SGD):
    def __init__(self, lr, clip_norm=None):
        super().__init__(lr, clip_norm=clip_norm)


class Wrapper(opt.DistOpt):
    pass


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt, Wrapper])
@pytest.mark.parametrize("kind", [opt.SGD, Logging])
@pytest.mark.parametrize(
    ("name", "value", "result"),
    [
        ("lr", 0.5, -3),
        ("lr", opt.StepDecay(1, [1], 0.25), -4),
        ("momentum", 0.5, -9),
        ("weight_decay", 0.5, -5.75),
        ("clip_norm", 1, -1),
        ("lr_value", tensor.ones((1,)) * 2, -11),
    ],
)
def test_an_assigned_setting_takes_effect(wrap, kind, name, value, result):
    sgd, p = wrap(kind(1)), parameter([1.0])
    setattr(sgd, name, value)
    assert getattr(sgd, name) is not None
    for _ in range(2):
        step(sgd, p)
    assert_close(p, [result])


def test_distopt_shows_the_counters_but_not_the_methods_that_skip_the_exchange():
    sgd, p = opt.DistOpt(opt.SGD(1)), parameter([0.0])
    sgd.register([p], {"lr": 2})
    step(sgd, p)
    assert (sgd.iter, sgd.lr.init_value, float(p)) == (1, 1, -8)
    assert not any(hasattr(sgd, name) for name in ("apply", "call", "update_all"))


@pytest.mark.parametrize(
    ("make", "name", "complaint"),
    [
        (opt.SGD, "learning_rate", "did you mean lr"),
        (opt.SGD, "weightdecay", "did you mean weight_decay"),
        (opt.Adam, "momentum", "Adam has no setting momentum$"),
        (opt.Adam, "beta1", "did you mean beta_1"),
        (opt.RMSProp, "eps", "did you mean epsilon"),
        (lambda: Logging(1), "LR", "did you mean lr"),
        (opt.DistOpt, "learning_rate", "did you mean lr"),
        (opt.DistOpt, "sync_params", "DistOpt has no setting sync_params"),
        (Wrapper, "beta_1", "Wrapper has no setting beta_1"),
        (lambda: opt.SGD().lr, "decay_rate", "no setting decay_rate"),
        (lambda: opt.CosineDecay(1, 5), "lr", "no setting lr"),
        (lambda: opt.WarmUp(1, 5), "warmup_steps", "did you mean steps"),
        (optimizer.SGD, "nesterov", "no setting nesterov"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(make, name, complaint):
    with pytest.raises(AttributeError, match=complaint):
        setattr(make(), name, 1)


def test_programs_keep_attributes_of_their_own():
    class Own(opt.DistOpt):
        def __init__(self, **options):
            super().__init__(opt.SGD(1))
            self.momentum = 0.5
            for name, value in options.items():
                setattr(self, name, value)

    own, plain = Own(gamma=2), opt.SGD()
    own.epoch, plain.losses = 3, []
    with pytest.warns(RuntimeWarning, match="no setting epoch, so it does not affect") as said:
        plain.epoch = 3
    assert said[0].filename == __file__
    assert (own.momentum, own.gamma, own.epoch, plain.epoch, plain.losses) == (0.5, 2, 3, 3, [])
    assert own.opt.momentum.init_value == 0


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda p: opt.SGD().register([p], {"learning_rate": 1}), "no setting learning_rate"),
        (lambda p: opt.SGD(clip_norm=1).register([p], {"clip_norm": 2}), "no setting clip_norm"),
        (lambda p: opt.SGD().register([p], {"momentum": -1}), "must not be negative"),
        (lambda p: opt.SGD().register(["W"], {"lr": 1}), "not str"),
        (lambda p: opt.SGD().register(layer.Linear(2), {"lr": 1}), "has not run yet"),
        (lambda p: opt.SGD(clip_norm=1).apply("W", p, p), "cannot serve clip_norm"),
        (lambda p: opt.SGD(skip_nonfinite=True).update(p, p), "cannot serve skip_nonfinite"),
        (lambda p: opt.DistOpt(local_rank=0, gpu_num=1), "name one argument, but they differ"),
        (lambda p: optimizer.SGD(1, regularizer=1), "no regularizer; use weight_decay"),
        (lambda p: optimizer.SGD().apply(0, p, p), "apply needs an lr"),
    ],
)
def test_a_keyword_that_would_do_nothing_is_refused(misuse, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        misuse(parameter([1.0]))


@pytest.mark.parametrize("name", ["learning_rate", "clip_norm"])
def test_a_wrong_key_of_the_config_is_refused_at_the_next_step(name):
    sgd, p = opt.SGD(), parameter([1.0])
    sgd.default_config[name] = 1
    with pytest.raises(ArgumentError, match="default_config"):
        step(sgd, p)
    assert_equal(p, [1])


def test_the_state_of_another_optimizer_is_not_dropped_in_silence():
    with pytest.warns(RuntimeWarning, match="m is another optimizer's state"):
        opt.SGD().set_states(opt.Adam().get_states())


def test_register_takes_the_dict_of_get_params():
    sgd, dense = opt.SGD(1), layer.Linear(1, 1)
    sgd.register(dense.get_params(), {"lr": 2})
    step(sgd, dense.b)
    assert_equal(dense.b, [-8])


def test_the_classic_sgd_keeps_the_rate_in_its_history(dev):
    sgd, p, rates = optimizer.SGD(0.01, 0.9, 0.1), parameter([1.0, 2.0], dev), [0.01, 0.3, 0.05]
    gradient, expected, history = tensor.ones((2,), dev), np.float32([1, 2]), 0
    sgd.apply(0, gradient, p, "w")
    sgd.apply_with_lr(0, rates[1], gradient, p, "w")
    sgd.lr = rates[2]
    assert sgd.apply(0, gradient, p, "w", 2) is p
    for rate in rates:
        history = 0.9 * history + rate * (1 + 0.1 * expected)
        expected -= history
    assert_close(p, expected)


def test_a_subclass_that_skips_by_itself_keeps_its_attributes():
    class Own(opt.SGD):
        def __init__(self):
            super().__init__(1)
            self.skip_nonfinite, self.skipped_steps, self.params = True, 0, []

        def apply(self, name, value, gradient):
            self.skipped_steps += 1

    sgd, p = Own(), parameter([0.0])
    step(sgd, p, np.nan)
    sgd.update(p, p)
    assert (sgd.skipped_steps, sgd.iter, sgd.params) == (2, 1, [])


class CallsAndSteps(opt.Optimizer):
    def __call__(self, loss):
        self.call(loss)
        self.step()

    def apply(self, name, value, gradient):
        value -= gradient


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
@pytest.mark.parametrize("kind", [opt.SGD, CallsAndSteps])
def test_skipping_is_counted_and_never_silent_for_ever(wrap, kind):
    sgd, p = wrap(kind(1, skip_nonfinite=True)), parameter([0.0])
    with pytest.warns(RuntimeWarning, match="skipped_steps is now 10{0,2}$") as said:
        for gradient in [np.nan] * 99 + [1] + [np.inf] * 99:
            step(sgd, p, gradient)
    with pytest.raises(DivergenceError, match="skipped 100 steps in a row"):
        step(sgd, p, np.nan)
    step(sgd, p, 2)
    assert (len(said), sgd.skipped_steps, sgd.iter, float(p)) == (3, 199, 2, -3)
    resumed = kind(1)
    resumed.set_states(sgd.get_states())
    assert resumed.skipped_steps == 199


@pytest.mark.parametrize(("name", "value"), [("base_lr", 0.1), ("steps", 0), ("scheduler", min)])
def test_a_program_may_keep_its_own_schedule_on_an_optimizer(name, value):
    sgd = opt.SGD(0.1)
    with pytest.warns(RuntimeWarning, match="does not affect training"):
        setattr(sgd, name, value)
    assert getattr(sgd, name) == value
