"""Optimizers that update only some of the parameters."""

import copy
import pickle

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter
from support.devices import require_module
from support.exchange import loss_with

from singa import autograd, layer, model, opt, tensor
from singa.errors import ArgumentError

KINDS = opt.SGD, opt.RMSProp, opt.AdaGrad, opt.Adam, opt.AdamW


class Plain(opt.Optimizer):
    def apply(self, name, value, gradient):
        value -= gradient * self.setting("lr")


class ByUpdate(opt.SGD):
    def update(self, param, grad):
        self.name_of(param)
        param -= grad


class Pair(model.Model):
    def __init__(self):
        self.first, self.second = layer.Linear(3), layer.Linear(2)
        self.first.whole = self

    def forward(self, x):
        return self.second(self.first(x))


class Holder:
    def __init__(self, held):
        self.held = [held]


def moved_by(step, net):
    """The names of the parameters that a step changes."""
    autograd.training = True
    loss = autograd.mse_loss(net.forward(tensor.ones((2, 4))), tensor.ones((2, 2)))
    before = {name: tensor.to_numpy(each) for name, each in net.get_params().items()}
    step(loss)
    after = net.get_params()
    return {name for name, old in before.items() if (tensor.to_numpy(after[name]) != old).any()}


def by_update(optimizer):
    return lambda loss: [optimizer.update(*pair) for pair in autograd.backward(loss)]


@pytest.mark.parametrize("kind", [*KINDS, Plain, ByUpdate])
@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
@pytest.mark.parametrize("loop", [lambda optimizer: optimizer, by_update])
def test_only_the_params_change(kind, wrap, loop):
    net = Pair()
    optimizer = wrap(kind(0.1, params=net.first))  # Its parameters do not exist yet.
    assert moved_by(loop(optimizer), net) == {"first.W", "first.b"}
    assert set(optimizer.params) == set(optimizer.names) == {net.first.W, net.first.b}


@pytest.mark.parametrize(
    "given",
    [
        lambda dense: dense.get_params(),
        lambda dense: (each for each in dense.get_params().values()),
        lambda dense: [dense.W, {"bias": dense.b}, dense.W],
        lambda dense: [layer.Sequential(dense)],
        Holder,
    ],
)
def test_every_form_of_params(given):
    net = Pair()
    net.compile([tensor.ones((2, 4))])
    assert moved_by(opt.SGD(params=given(net.second)), net) == {"second.W", "second.b"}


def test_params_follow_a_layer_that_is_replaced_and_may_be_assigned():
    net = Pair()
    sgd = opt.SGD(params=net)
    assert len(moved_by(sgd, net)) == 4
    net.second = layer.Linear(2)
    assert len(moved_by(sgd, net)) == 4
    sgd.params = [net.second.b]
    assert moved_by(sgd, net) == {"second.b"}
    sgd.params = None
    assert len(moved_by(sgd, net)) == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_the_copied_params(clone):
    net = Pair()
    net.sgd = opt.SGD(params=net.first)
    twin = clone(net)
    assert moved_by(twin.sgd, twin) == {"first.W", "first.b"}


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
def test_the_norm_is_that_of_the_params_alone(dev, wrap):
    torch = require_module("torch")
    own, other = parameter(normal(3), dev), parameter(np.zeros(2), dev)
    twin = torch.tensor(normal(3), requires_grad=True)
    twin.grad = torch.tensor(normal(3, seed=1) * 5)
    gradients = [twin.grad.numpy().copy(), np.float32([100, np.nan])]
    sgd = wrap(opt.SGD(0.1, clip_norm=1, params=[own], skip_nonfinite=True))
    sgd(loss_with([own, other], gradients))
    torch.nn.utils.clip_grad_norm_([twin], 1)
    torch.optim.SGD([twin], 0.1).step()
    assert_close(own, twin.detach().numpy())
    assert_equal(other, [0, 0])


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (lambda: layer.Linear(2).get_params(), "params is empty. Lazy layers"),
        (lambda: layer.Linear(2, 2).get_params().keys(), "not str"),
        (lambda: layer.Linear(2, 2).get_params, "the method get_params; call it"),
        (lambda: [np.ones(2)], "not float64"),
    ],
)
def test_bad_params(given, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        opt.Adam(params=given())


@pytest.mark.parametrize("wrap", [lambda inner: inner, opt.DistOpt])
def test_a_loss_that_reaches_none_of_them_is_refused(wrap):
    other = layer.Linear(2, 2)
    sgd = wrap(opt.SGD(params=other))
    with pytest.raises(ArgumentError, match="depends on none of the params"):
        moved_by(sgd, Pair())
    assert sgd.iter == 0
