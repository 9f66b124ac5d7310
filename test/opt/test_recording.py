"""An optimizer's arithmetic has no history, wherever the program takes its step."""

from contextlib import nullcontext

import pytest
from support.arrays import assert_close, parameter

from singa import autograd, opt, tensor


class Applies:
    def apply(self, name, value, gradient):
        self.held = getattr(self, "held", 0) * 0.5 + gradient + autograd.mul(value, self.lr_value)
        value -= self.held * self.lr_value


class ByApply(Applies, opt.Optimizer):
    pass


class ByUpdate(opt.Optimizer):
    def update(self, param, grad):
        Applies.apply(self, "", param, grad)


class ByStep(opt.SGD):
    def __init__(self, lr):
        super().__init__(lr, 0.5, weight_decay=0.1)

    def step(self):
        (weight,) = self.names
        self.held = weight * 0.5
        super().step()


class Rate(opt.DecayScheduler):
    def call(self, step):
        self.held = step * 0 + self.init_value
        return self.held


def by_update(sgd, loss):
    for p, g in autograd.backward(loss):
        sgd.update(p, g)
    sgd.step()


@pytest.mark.parametrize("kind", [ByApply, ByUpdate, ByStep])
@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
@pytest.mark.parametrize("step", [lambda sgd, loss: sgd(loss), by_update])
@pytest.mark.parametrize("block", [autograd.record, nullcontext])
def test_a_step_is_never_recorded(kind, wrap, step, block):
    autograd.training = False
    rate = Rate(0.1)
    inner, weight, expected, velocity = kind(rate), parameter([1.0]), 1, 0
    sgd = wrap(inner)
    for _ in range(3):
        with autograd.record():
            loss = weight * weight
        with block():
            step(sgd, loss)
        velocity = 0.5 * velocity + 2.1 * expected
        expected -= 0.1 * velocity
    assert_close(weight, [expected])
    assert all(each.origin is None for each in (weight, inner.held, rate.held))
    with autograd.record():  # Nor do they count as having lost a history, which would warn.
        assert list(autograd.gradients(inner.held * weight + tensor.ones((1,)))) == [weight]
