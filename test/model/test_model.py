"""Model and the classic Module, used as loosely as SINGA's programs use them."""

import pickle

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal

from singa import autograd, layer, model, module, opt, tensor
from singa.errors import ArgumentError


class Net(model.Model):
    def __init__(self, dtype=tensor.float32):
        self.optimizer = opt.SGD(0.1, 0.9, dtype=dtype)
        super().__init__()
        self.conv = layer.Conv2d(1, 3, 3, 1, 1, bias=False)
        self.bn, self.flatten = layer.BatchNorm2d(3), layer.Flatten()
        self.linear = layer.Linear(48, 2)

    def forward(self, x):
        return self.linear(self.flatten(self.bn(self.conv(x))))

    def train_one_batch(self, x, y, dist_option="plain", spars=None):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        if dist_option == "plain":
            self.optimizer(loss)
        return out, loss, spars


def batch(dev, rows=4, dtype=tensor.float32):
    x = tensor.from_numpy(normal(rows, 1, 4, 4), dev).as_type(dtype)
    return x, tensor.from_numpy(np.arange(rows) % 2, dev)


def test_any_truthy_graph_flag_and_a_silent_profile(dev, capsys):
    net, (x, y) = Net(), batch(dev)
    dev.SetVerbosity(0)
    dev.SetSkipIteration(5)
    dev.SetRandSeed(0)
    net.compile([x], is_train=True, use_graph="True", sequential=True)
    losses = [tensor.to_numpy(net(x, y)[1])[0] for _ in range(8)]
    dev.PrintTimeProfiling()
    assert losses[-1] < losses[0] / 2
    assert (net.graph_mode, net.sequential, capsys.readouterr().out) == ("True", True, "")


def test_compile_creates_parameters_and_changes_no_state(dev):
    net = Net()
    net.compile([tensor.Tensor((4, 1, 4, 4), dev)])
    assert_equal(net.bn.running_mean, [0] * 3)
    assert_equal(net.bn.running_var, [1] * 3)
    assert {each.device for each in net.get_states().values()} == {dev}


def test_the_modes_go_together():
    net = Net()
    assert (net.training, net.graph_mode, net.sequential) == (True, True, False)
    net.compile(batch(None)[:1], is_train=False)
    assert (net.training, autograd.training, net.graph_mode) == (False, False, False)
    assert net(batch(None)[0]).shape == (4, 2)
    net.train()
    assert (net.training, autograd.training) == (True, True)
    net.eval()
    assert (net.training, autograd.training) == (False, False)


def test_other_arguments_pass_through_and_the_optimizer_need_not_run(dev):
    net, (x, y) = Net(), batch(dev)
    _, first, spars = net(x, y, "fp32", 0.05)
    _, second, _ = net(x, y, dist_option="fp32", spars=None)
    assert spars == 0.05
    assert_equal(first, tensor.to_numpy(second))


def test_classic_positional_forms_serve_in_a_model(dev):
    net = Net()
    net.compile(batch(dev)[:1])
    assert {name: each.shape for name, each in net.get_params().items()} == {
        "conv.W": (3, 1, 3, 3),
        "bn.scale": (3,),
        "bn.bias": (3,),
        "linear.W": (48, 2),
        "linear.b": (2,),
    }


def test_the_names_that_programs_take_are_free():
    taken = "optimizer dimension input_size num_classes layers add flatten stride set_optimizer"
    for name in [*taken.split(), "features", "logits", "loss", "optim"]:
        assert not hasattr(model.Model(), name)


@pytest.mark.parametrize("optimizer_type", [tensor.float16, tensor.float32])
def test_float16_inputs_make_a_float16_model(dev, optimizer_type):
    net, (x, y) = Net(optimizer_type), batch(dev, dtype=tensor.float16)
    net.compile([x])
    outs, losses, _ = zip(*(net(x, y) for _ in range(8)), strict=True)
    assert {each.dtype for each in net.get_params().values()} == {tensor.float16}
    assert tensor.to_numpy(outs[0]).dtype == np.float16
    assert losses[-1].l1() < losses[0].l1() / 2


def test_graph_mode_takes_refills_and_a_smaller_last_batch(dev):
    eager, (x, y) = Net(), batch(dev)
    eager.compile([x])
    graph = pickle.loads(pickle.dumps(eager))
    graph.graph(True)
    for step in range(3):
        x.copy_from_numpy(normal(4, 1, 4, 4, seed=step))
        inputs = batch(dev, 3) if step == 2 else (x, y)
        assert_close(graph(*inputs)[0], tensor.to_numpy(eager(*inputs)[0]))


def test_a_pickled_model_goes_on_training_alike():
    net, inputs = Net(), batch(None)
    net(*inputs)
    twin = pickle.loads(pickle.dumps(net))
    assert twin.conv.W.data.strides == net.conv.W.data.strides
    for _ in range(3):
        assert_equal(twin(*inputs)[0], tensor.to_numpy(net(*inputs)[0]))


def test_freezing_and_wrapping_a_trained_layer():
    class Adapter(layer.Layer):
        def __init__(self, old):
            self.old, self.extra = old, layer.Linear(old.out_features, bias=False)

        def forward(self, x):
            return autograd.add(self.old(x), self.extra(x))

    net, inputs = Net(), batch(None)
    net(*inputs)
    for each in net.get_params().values():
        each.requires_grad = each.stores_grad = False
    net.linear = Adapter(net.linear)
    net.compile(inputs[:1])
    before = {name: tensor.to_numpy(each) for name, each in net.get_params().items()}
    net(*inputs)
    after = net.get_params()
    assert [n for n in before if (before[n] != tensor.to_numpy(after[n])).any()] == [
        "linear.extra.W"
    ]


def test_classic_module(dev):
    class Classic(module.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.sgd = autograd.Linear(16, 2), opt.SGD(0.1)

        def forward(self, x):
            return self.linear(autograd.flatten(x))

        def loss(self, out, y):
            return autograd.softmax_cross_entropy(out, y)

        def optim(self, loss):
            self.sgd.backward_and_update(loss)

    net, other, (x, y), losses = Classic(), Classic(), batch(dev), []
    net.on_device(dev)
    net.graph(True, False)
    net.train()
    for _ in range(10):
        losses.append(net.loss(net(x), y))
        net.optim(losses[-1])
    assert losses[-1].l1() < losses[0].l1() / 2
    net.train(False)
    assert (net.training, autograd.training, other.training) == (False, False, True)


def test_the_graph_decorator_just_runs_on_the_cpu():
    calls = []

    @model.graph
    def step(x):
        """Its own words."""
        calls.append(x)
        return x + len(calls)

    assert [step(tensor.ones((1,))).l1() for _ in range(4)] == [2, 3, 4, 5]
    assert (step.__name__, step.__doc__) == ("step", "Its own words.")
    with pytest.raises(ArgumentError, match="expected a function"):
        model.graph(True)
