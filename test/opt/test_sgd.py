import pickle
import tracemalloc

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter
from support.devices import require_module

from singa import autograd, layer, opt, tensor
from singa._core.memory import pool_statistics
from singa.errors import ArgumentError


def constant(value, dev=None):
    return tensor.from_numpy(np.array([float(value)]), dev)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.1},
        {"momentum": 0.9},
        {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
        {"momentum": 0.5, "weight_decay": 0.1, "dampening": 0.3},
    ],
    ids=str,
)
def test_against_torch(dev, settings):
    torch = require_module("torch")
    ours = [*layer.Conv2d(3, 4, 2).get_params().values(), parameter(normal(5, 7))]
    theirs = [torch.tensor(tensor.to_numpy(each)) for each in ours]
    sgd, reference = opt.SGD(0.1, **settings), torch.optim.SGD(theirs, 0.1, **settings)
    for mine, twin in zip(ours, theirs, strict=True):
        mine.to_device(dev)
        # From a zero velocity PyTorch dampens the first step too, as SINGA does.
        reference.state[twin]["momentum_buffer"] = torch.zeros_like(twin)
    for step in range(4):
        for mine, twin in zip(ours, theirs, strict=True):
            twin.grad = torch.tensor(normal(*mine.shape, seed=step))
            sgd.update(mine, tensor.from_numpy(twin.grad.numpy(), dev))
        reference.step()
    for mine, twin in zip(ours, theirs, strict=True):
        assert_close(mine, twin.numpy(), rtol=1e-6, atol=1e-6)


def test_it_writes_in_place_and_leaves_the_gradient(dev):
    weight, gradient = parameter([1.0], dev), constant(2, dev)
    alias = weight.copy()
    opt.SGD(0.1, 0.5, weight_decay=1, nesterov=True).update(weight, gradient)
    assert_close(alias, [1 - 0.1 * (3 + 0.5 * 3)])
    assert_equal(gradient, [2])


def test_it_makes_no_temporaries():
    weights = [layer.Conv2d(128, 128, 3).W, layer.Linear(400, 400).W]
    pairs = [(each, each.clone().data) for each in weights]
    sgd = opt.SGD(0.1, 0.9, weight_decay=0.1, nesterov=True)
    sgd.update_all(pairs, 0.5)
    # With the pool's blocks of these sizes taken, a temporary would have to come from the system.
    allocations, taken = pool_statistics()["allocations"], []
    for weight in weights:
        while pool_statistics()["allocations"] == allocations:
            taken.append(weight.data.empty_like())
        allocations += 1
    tracemalloc.start()  # For NumPy's arrays, which are not the pool's.
    try:
        sgd.update_all(pairs, 0.5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pool_statistics()["allocations"] == allocations
    assert peak < weights[0].memsize() / 10


def test_one_pass_serves_all_the_parameters(dev, monkeypatch):
    passes = []
    monkeypatch.setattr(dev.backend.updates, "step", lambda rows, *_: passes.append(len(rows)))
    opt.SGD(0.1, 0.9)(layer.Linear(3, 1)(layer.Linear(2, 3)(tensor.ones((1, 2), dev))))
    assert passes == [4]


def test_parameters_of_one_name_have_their_own_momentum(dev):
    sgd, weights = opt.SGD(1, 0.5), [parameter([0.0], dev), parameter([0.0], dev)]
    for weight in weights:
        weight.name = "W"
        sgd.update(weight, constant(1, dev))
        assert_equal(weight, [-1])


def test_momentum_follows_its_parameter_to_another_device_and_type(dev):
    sgd, weight = opt.SGD(1, 0.5), parameter([0.0])
    sgd.update(weight, constant(1))
    weight.to_device(dev)
    weight.to_type(tensor.float16)
    sgd.update(weight, constant(1))
    assert_equal(weight, [-2.5])


def test_settings_may_change_and_differ_between_parameters(dev):
    sgd, a, b = opt.SGD(np.float32(1)), parameter([0.0], dev), parameter([0.0], dev)
    sgd.register([b], {"lr": 8})
    sgd.backward_and_update(autograd.add(a, b))
    sgd.lr = 2
    sgd.backward_and_update(autograd.add(a, b))
    assert_equal(a, [-3])
    assert_equal(b, [-16])
    assert_equal(sgd.step_counter, [2])


@pytest.mark.parametrize(("staircase", "expected"), [(False, 0.5**1.5), (True, 0.5)])
def test_the_learning_rate_decays(staircase, expected):
    sgd = opt.SGD(opt.ExponentialDecay(1, 2, 0.5, staircase))
    for _ in range(3):
        sgd.step()
    assert_close(sgd.lr_value, [expected])


def test_a_subclass_sees_each_scaled_gradient():
    class Clipped(opt.SGD):
        def apply(self, name, value, gradient):
            super().apply(name, value, constant(min(tensor.to_numpy(gradient).item(), 3)))

    a, b = parameter([0.0]), parameter([0.0])
    Clipped(1).update_all([(a, constant(4).data), (b, constant(40).data)], 0.5)
    assert_equal(a, [-2])
    assert_equal(b, [-3])


def test_it_pickles_with_its_momentum():
    sgd, weight = opt.SGD(1, 0.5), parameter([0.0])
    sgd.update(weight, constant(1))
    sgd, weight = pickle.loads(pickle.dumps((sgd, weight)))
    sgd.update(weight, constant(1))
    assert_equal(weight, [-2.5])


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: opt.SGD(momentum=-1), "momentum must not be negative"),
        (lambda: opt.SGD(weight_decay=np.nan), "weight_decay must not be negative"),
        (lambda: opt.SGD(nesterov=True), "nesterov needs a momentum"),
        (lambda: opt.SGD(0.1, 0.9, 0.1, nesterov=True), "no dampening"),
        (lambda: opt.ExponentialDecay(0.1, 0, 0.5), "decay_steps=0 must be positive"),
        (lambda: opt.SGD().update(constant(1), tensor.ones((2,))), r"but its gradient \(2,\)"),
        (lambda: opt.SGD().update(constant(1), np.ones(1)), "not ndarray"),
        (lambda: opt.SGD().update(parameter([1]), constant(1)), "is int32"),
        (lambda: opt.SGD()(autograd.relu(parameter([1]))), "is int32"),
    ],
)
def test_bad_arguments(misuse, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        misuse()


def test_a_setting_must_be_a_number():
    with pytest.raises(TypeError, match="lr must be a number or a DecayScheduler, not str"):
        opt.SGD("0.1")
