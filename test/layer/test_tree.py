"""Initialisation, names, and the layers that programs write themselves."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import autograd, layer, opt, tensor
from singa.errors import ArgumentError
from singa.layer.discovery import held_states

X = normal(2, 4)


class Scale(layer.Layer):
    """As SINGA's users write one."""

    def __init__(self):
        self.starts = 0
        super().__init__()

    def initialize(self, x, gain=1):
        self.starts += 1
        self.s = tensor.Tensor((1,), x.device, stores_grad=True)
        self.s.set_value(gain)

    def forward(self, x, gain=1):
        return autograd.mul(x, self.s)

    def get_params(self):
        return {self.s.name: self.s}

    def set_params(self, parameters):
        self.s.copy_from(parameters[self.s.name])


class Chain(layer.Layer):
    def __init__(self, **layers):
        super().__init__()
        self.order = list(layers)
        for name, each in layers.items():
            setattr(self, name, each)

    def forward(self, x):
        for name in self.order:
            x = getattr(self, name)(x)
        return x


def used(net):
    net(tensor.from_numpy(X))
    return net


@pytest.mark.parametrize("first", ["__call__", "forward", "initialize"])
def test_initialize_runs_once_with_the_first_arguments(first):
    scale, x = Scale(), tensor.from_numpy(X)
    assert scale._initialized is False
    getattr(scale, first)(x, gain=3)
    assert_close(scale(x, gain=5), 3 * X)
    assert (scale.starts, scale._initialized) == (1, True)


def test_a_failed_first_call_initializes_nothing():
    dense = layer.Linear(3)
    with pytest.raises(ArgumentError):
        dense(tensor.ones((2,)))
    assert dense(tensor.ones((2, 5))).shape == (2, 3)


@pytest.mark.parametrize("sizes", [(4,), (4, 4), (9, 4)], ids=["lazy", "early", "re-created"])
def test_names_are_paths_below_the_root(sizes):
    net = used(Chain(block=Chain(l1=layer.Linear(*sizes), own=Scale()), bn=layer.BatchNorm2d(4)))
    assert (net.name, net.block.name, net.block.l1.name) == (None, "block", "block.l1")
    names = ["block.l1.W", "block.l1.b", "block.own.s", "bn.scale", "bn.bias"]
    assert list(net.get_params()) == [each.name for each in net.get_params().values()] == names
    assert list(net.get_states()) == [*names, "bn.running_mean", "bn.running_var"]
    assert list(net.block.l1.get_params()) == names[:2]


def test_a_moved_layer_keeps_its_tensors_names():
    net = used(Chain(dense=layer.Linear(4)))
    net.dense = Chain(old=net.dense, extra=Scale())
    assert net.dense.old.name == "dense.old"
    assert list(used(net).get_params()) == ["dense.W", "dense.b", "dense.extra.s"]


def test_namesakes_are_told_apart_and_a_shared_layer_counts_once():
    first, second, shared = used(layer.Linear(4)), used(layer.Linear(4)), layer.BatchNorm2d(4)
    net = Chain(a=first, b=second, c=shared, d=shared)
    assert list(net.get_params()) == ["a.W", "a.b", "b.W", "b.b", "d.scale", "d.bias"]


def test_registering_replacing_and_deleting():
    net = Chain(gone=layer.Linear(4, 4), replaced=layer.Linear(4, 4))
    net.hidden = [layer.Linear(4, 4, False) for _ in range(4)]
    net.register_layers(autograd.relu, net.hidden[0])
    net.register_layers(net.hidden[1])
    net.register_layers(OrderedDict(last=net.hidden[2]))
    net.hidden[0].owner = net
    del net.gone
    net.replaced = None
    assert list(net.get_params()) == ["Linear_1.W", "Linear_2.W", "last.W", "hidden.3.W"]
    assert (net.Linear_1, net.last) == (net.hidden[0], net.hidden[2])
    with pytest.raises(ArgumentError, match="takes layers, not list"):
        net.register_layers(net.hidden)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [(layer.Dropout, "ratio"), (layer.BatchNorm2d, "momentum"), (layer.CudnnRNN, "dropout")],
)
def test_a_fraction_that_is_no_number_is_named(kind, setting):
    sizes = (2,) if kind is layer.CudnnRNN else ()
    with pytest.raises(ArgumentError, match=f"{kind.__name__}.*{setting}.*'half'"):
        kind(*sizes, **{setting: "half"})


def test_layers_that_have_not_run_are_passed_over():
    net = Chain(own=Scale(), dense=layer.Linear(3))
    net.set_states({"own.s": np.ones(1)})
    assert net.get_states() == {}


@pytest.mark.parametrize("method", ["set_params", "set_states"])
def test_setting_reaches_own_layers_and_skips_uncovered_ones(method):
    net = used(Chain(inner=Chain(own=Scale(), other=Scale()), dense=layer.Linear(4)))
    before = tensor.to_numpy(net.dense.W)
    getattr(net, method)({"inner.own.s": np.float32([7]), "unknown": None})
    assert_equal([net.inner.own.s.l1(), net.inner.other.s.l1()], [7, 1])
    with pytest.raises(KeyError, match=r"dense\.b"):
        getattr(net, method)({"dense.W": np.zeros((4, 4))})
    assert_equal(net.dense.W, before)


def test_a_subclass_adds_to_its_bases_parameters():
    class Scaled(layer.Linear):
        def initialize(self, x):
            super().initialize(x)
            self.s = tensor.Tensor((1,), stores_grad=True)

        def get_params(self):
            return super().get_params() | {self.s.name: self.s}

        def set_params(self, parameters):
            super().set_params(parameters)
            self.s.copy_from(parameters[self.s.name])

    net = used(Chain(x=Scaled(1)))
    net.set_states({"x.W": np.ones((4, 1)), "x.b": np.ones(1), "x.s": np.ones(1)})
    assert {name: each.l1() for name, each in net.get_states().items()} == dict.fromkeys(
        ["x.W", "x.b", "x.s"], 1
    )


def test_classic_networks():
    class Net(autograd.Layer):
        def __init__(self):
            self.separable = autograd.SeparableConv2d(2, 3, 1)
            self.dense = autograd.Linear(2, 1)

    net = Net()
    assert isinstance(net.dense, autograd.Layer)
    assert [name for name, _ in net.find_sublayers()] == ["separable", "dense"]
    assert list(net.dense.get_params()) == ["W", "b"]
    assert list(net.get_params()["separable"]["point_conv"]) == ["W"]
    net.set_params(dense={"b": np.float32([5])})
    net.dense.set_params(W=tensor.ones((2, 1)))
    assert_equal(net.dense(tensor.ones((1, 2))), [[7]])
    with pytest.raises(ArgumentError, match="Linear has no parameter 'w'"):
        net.set_one_param("dense", {"w": np.ones(2)})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_a_tree_of_its_own(duplicate):
    net = used(Chain(dense=layer.Linear(4), own=Scale()))
    twin = duplicate(net)
    assert twin.get_params()["dense.W"] is twin.dense.W is not net.dense.W
    assert_equal(twin(tensor.from_numpy(X)), tensor.to_numpy(net(tensor.from_numpy(X))))


def test_states_are_found_wherever_an_object_holds_them():
    class Plain:
        def __init__(self):
            norm = layer.BatchNorm2d(2)
            self.parts = [{"head": layer.Linear(2, 2, False)}, lambda x: norm(x)]
            self.raw, self.constant = tensor.Tensor((1,), stores_grad=True), tensor.ones((1,))
            self.again, self.sgd = self, opt.SGD()
            self.sgd.stray = tensor.Tensor((1,), stores_grad=True)

    norm = {f"parts.1.norm.{name}" for name in ("scale", "bias", "running_mean", "running_var")}
    assert held_states(Plain()).keys() == {"raw", "parts.0.head.W", *norm}
