"""States, schedules and subclasses, for all optimizers. Golden data checks their arithmetic."""

import pickle

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter
from support.devices import require_module
from support.exchange import loss_with

from singa import opt, singa_wrap, tensor
from singa.errors import ArgumentError

KINDS = {
    "moments": lambda: opt.SGD(opt.ExponentialDecay(0.1, 2, 0.5), 0.9),
    "running_average": opt.RMSProp,
    "history": opt.AdaGrad,
    "v": opt.Adam,
}


def namesakes(dev, arrays):
    parameters = [parameter(each, dev) for each in arrays]
    for each in parameters:
        each.name = "W"
    return parameters


def train(optimizer, parameters, steps):
    for step in steps:
        gradients = [normal(*each.shape, seed=step) for each in parameters]
        optimizer(loss_with(parameters, gradients))
    return [tensor.to_numpy(each) for each in parameters]


@pytest.mark.parametrize("state", KINDS)
def test_states_carry_a_run_on_though_names_collide(dev, state):
    first, parameters = KINDS[state](), namesakes(dev, [normal(2, 3), normal(4)])
    halfway, states = train(first, parameters, range(3)), first.get_states()
    assert (states["step_counter"], list(states[state])) == (3, ["W", "W#2"])
    second = KINDS[state]()
    second.set_states(pickle.loads(pickle.dumps(states)))
    resumed = train(second, namesakes(dev, halfway), range(3, 6))
    for ours, expected in zip(resumed, train(first, parameters, range(3, 6)), strict=True):
        assert_equal(ours, expected)


def test_adam_against_torch(dev):
    torch = require_module("torch")
    twin = torch.tensor(normal(5, 3), requires_grad=True)
    adam = torch.optim.Adam([twin], 0.1, (0.8, 0.9), 1e-3, 0.05)
    for step in range(6):
        twin.grad = torch.tensor(normal(5, 3, seed=step))
        adam.step()
    (ours,) = train(opt.Adam(0.1, 0.8, 0.9, 1e-3, 0.05), [parameter(normal(5, 3), dev)], range(6))
    assert_close(ours, twin.detach().numpy())


@pytest.mark.parametrize("kind", [opt.RMSProp, opt.AdaGrad, opt.Adam])
def test_float16_takes_small_and_zero_gradients_and_they_stay(dev, kind):
    values = np.float16([1e-4, 0, 300])
    bf16, wide = (parameter(np.ones(3), dev).to_type(d) for d in (tensor.float16, tensor.float32))
    for each in bf16, wide:
        gradient = tensor.from_numpy(values, dev)
        kind(0.1, weight_decay=1e-6).apply("p", each, gradient)
        assert_equal(gradient, values)
    assert_close(bf16, tensor.to_numpy(wide), rtol=2**-10)


def test_the_counter_and_rate_as_tensors():
    optimizer = opt.Optimizer(opt.ExponentialDecay(0.1, 2, 0.5))
    optimizer.step()
    optimizer.step()
    assert optimizer.get_states() == {"step_counter": 2}
    assert_close([optimizer.step_counter.l1(), optimizer.lr_value.l1()], [2, 0.05])
    optimizer.set_states({"step_counter": 4})
    assert_close([optimizer.step_counter.l1(), optimizer.lr_value.l1()], [4, 0.025])


@pytest.mark.parametrize(
    ("change", "total"),
    [
        (lambda sgd: setattr(sgd, "lr", opt.Constant(3)), 6),
        (lambda sgd: setattr(sgd, "lr", np.float32(3)), 6),
        (lambda sgd: setattr(sgd.lr, "init_value", 3), 6),
        (lambda sgd: sgd.default_config.update(lr=3), 6),
        (lambda sgd: setattr(sgd, "lr_value", tensor.ones((1,)) * 3), 4),
        (lambda sgd: sgd.lr_value.set_value(3), 4),
        (lambda sgd: setattr(sgd, "momentum", opt.Constant(0.5)), 2.5),
    ],
)
def test_every_way_to_change_a_setting(change, total):
    sgd, p = opt.SGD(1), parameter(np.zeros(1), None)
    change(sgd)
    for _ in range(2):
        sgd(loss_with([p], [np.float32([1])]))
    assert_close(p, [-total])


def test_those_tensors_are_float32_and_stay_current():
    optimizer = opt.SGD(opt.ExponentialDecay(1e-8, 1, 0.5), dtype=tensor.float16)
    counter, rate = optimizer.step_counter, optimizer.lr_value
    counter.set_value(2)
    optimizer.step()
    assert (counter.l1(), rate.l1()) == (3, np.float32(1e-8 / 8))


def test_a_subclass_may_count_its_steps_in_place(dev):
    class Counting(opt.SGD):
        def __init__(self):
            self.lr = opt.ExponentialDecay(1, 1, 0.5)
            super().__init__(self.lr)

        def step(self):
            self.step_counter.data += 1
            self.lr_value.copy_from(self.lr(self.step_counter))

    sgd, p = Counting(), parameter(np.zeros(1), dev)
    for _ in range(3):
        sgd(loss_with([p], [np.float32([1])]))
    assert_close(p, [-1.75])
    assert sgd.get_states()["step_counter"] == 3


class Momentum(opt.Optimizer):
    """As the subclasses in SINGA's examples are written."""

    def __init__(self, lr):
        super().__init__(lr, tensor.float32)
        self.momentum = opt.Constant(0.9)
        self.mom_value = self.momentum(self.step_counter).as_type(self.dtype)
        self.moments = {}

    def apply(self, param_name, param_value, param_grad):
        self.device_check(param_value, self.step_counter, self.lr_value, self.mom_value)
        moment = self.moments.setdefault(param_name, tensor.zeros_like(param_value))
        moment *= self.mom_value
        moment += param_grad
        singa_wrap.Axpy((0.0 - self.lr_value).data, moment.data, param_value.data)

    def step(self):
        super().step()
        self.mom_value.copy_from(self.momentum(self.step_counter))


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
def test_a_users_subclass_equals_the_built_in(dev, wrap):
    results = [
        train(each, namesakes(dev, [normal(2, 3), normal(4)]), range(4))
        for each in (wrap(Momentum(opt.ExponentialDecay(0.1, 2, 0.5))), KINDS["moments"]())
    ]
    for ours, expected in zip(*results, strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: opt.Adam(beta_1=1), ArgumentError),
        (lambda: opt.RMSProp(weight_decay=-1), ArgumentError),
        (lambda: opt.AdaGrad(epsilon="small"), TypeError),
        (lambda: opt.ExponentialDecay("fast", 1, 0.5), ArgumentError),
        (lambda: opt.Optimizer("fast"), TypeError),
        (lambda: opt.Adam().apply("p", tensor.ones((2,)), tensor.ones((3,))), ArgumentError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error):
        make()


def test_a_state_of_another_shape_is_refused():
    adam, (p,) = opt.Adam(), namesakes(None, [np.ones(2)])
    adam.set_states({"step_counter": 1, "m": {"W": np.zeros(3)}})
    with pytest.raises(ArgumentError, match=r"W is \(2,\), but its state is \(3,\)"):
        adam.update(p, p)
    assert_equal(p, [1, 1])
