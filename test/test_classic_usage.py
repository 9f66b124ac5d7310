"""The loose ways in which SINGA's own programs use the interface."""

import importlib

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal, normal, parameter

from singa import autograd, device, opt, optimizer, tensor
from singa.tensor import Tensor, int32, to_numpy

IMAGES, LABELS = normal(3, 1, 6, 6), np.array([2, 0, 3])
ONE_HOT = np.eye(4, dtype=np.float32)[LABELS]


class Cnn:
    """No base class, and built on the host whatever device it will run on."""

    def __init__(self):
        device.get_default_device().SetRandSeed(0)
        self.conv, self.norm = autograd.Conv2d(1, 2, 3, bias=False), autograd.BatchNorm2d(2)
        self.pool, self.dense = autograd.MaxPool2d(2, 2, padding=0), autograd.Linear(8, 4)
        self.parameters = [self.dense.b, self.dense.W, self.norm.scale, self.norm.bias, self.conv.W]

    def forward(self, x):
        return self.dense(autograd.flatten(self.pool(autograd.relu(self.norm(self.conv(x))))))

    def loss(self, dev, target=LABELS):
        x, t = tensor.from_numpy(IMAGES, dev), tensor.from_numpy(target, dev)
        return autograd.softmax_cross_entropy(self.forward(x), t)

    def values(self):
        return np.concatenate([to_numpy(each).ravel() for each in self.parameters])


def same_objects(these, those):
    return list(map(id, these)) == list(map(id, those))


@pytest.mark.parametrize(
    ("shape", "dtype", "array"),
    [
        ((3, 4), int32, ONE_HOT),
        ((3, 4), int32, ONE_HOT.astype(np.int32)),
        ((3, 4), tensor.float32, ONE_HOT),
        ((3,), int32, LABELS.reshape(3, 1)),
    ],
)
def test_every_form_of_target_means_the_same(dev, shape, dtype, array):
    target, logits = Tensor(shape, dev, dtype), parameter(normal(3, 4), dev)
    target.copy_from_numpy(array)
    loss = autograd.softmax_cross_entropy(logits, target)
    p = np.exp(normal(3, 4)) / np.exp(normal(3, 4)).sum(1, keepdims=True)
    assert_close(loss, [-np.log(p[ONE_HOT == 1]).mean()])
    assert_close(autograd.gradients(loss)[logits], (p - ONE_HOT) / 3)


def test_a_warm_up_on_a_zero_target_yields_every_parameter_and_changes_none(dev):
    net, sgd, seen = Cnn(), opt.SGD(0.1, 0.9), []
    before = net.values()
    for p, g in autograd.backward(net.loss(dev, np.zeros((3, 4), np.int32))):
        seen.append(p)
        sgd.update(p, g)
    assert same_objects(seen, net.parameters)
    assert_equal(net.values(), before)


def test_an_array_of_another_shape_is_copied_in_row_major_order(dev):
    x = Tensor((3, 36), dev)
    x.copy_from_numpy(np.asfortranarray(IMAGES))
    assert_equal(x, IMAGES.reshape(3, 36))


def test_layers_follow_the_input_and_keep_their_tensors(dev):
    net = Cnn()
    states = [*net.parameters, net.norm.running_mean, net.norm.running_var]
    net.loss(dev)
    assert all(each.device is dev for each in states)
    assert net.conv.W is states[4] and net.norm.running_var is states[6]
    assert to_numpy(states[5]).all()


def test_parameters_can_be_divided_while_backward_lists_them(dev):
    def average(p, world_size):
        p /= world_size

    net = Cnn()
    before = net.values()
    for p, _ in autograd.backward(net.loss(dev)):
        average(p, 2)
    assert_equal(net.values(), before / 2)
    assert all(isinstance(p.creator, autograd.Dummy) for p in net.parameters)
    assert same_objects((p for p, _ in autograd.backward(net.loss(dev))), net.parameters)


def test_updating_inside_the_backward_loop_equals_updating_after_it(dev):
    eager, late, sgd = Cnn(), Cnn(), opt.SGD(1, 0.9, weight_decay=0.1)
    for _ in range(2):
        for p, g in autograd.backward(eager.loss(dev)):
            sgd.update(p, g)
            dev.Sync()
        sgd.backward_and_update(late.loss(dev))
    assert_close(eager.values(), late.values())
    assert abs(eager.values() - Cnn().values()).max() > 0.1


@pytest.mark.parametrize("training", [True, False])
def test_refilled_tensors_give_fresh_results(dev, training):
    autograd.training = training
    net, x, t = Cnn(), Tensor(IMAGES.shape, dev), Tensor((3,), dev, int32)
    losses = []
    for images, labels in (-IMAGES, LABELS[::-1]), (IMAGES, LABELS):
        x.copy_from_numpy(images)
        t.copy_from_numpy(labels)
        losses.append(autograd.softmax_cross_entropy(net.forward(x), t))
    assert_close(losses[1], to_numpy(Cnn().loss(dev)))
    assert to_numpy(losses[0]) != to_numpy(losses[1])


def test_the_output_and_the_loss_survive_the_update(dev):
    out = Cnn().forward(tensor.from_numpy(IMAGES, dev))
    loss = autograd.softmax_cross_entropy(out, tensor.from_numpy(LABELS, dev))
    logits, value = to_numpy(out), to_numpy(loss)[0]
    opt.SGD(1).backward_and_update(loss)
    assert_equal(out, logits)
    assert_equal(loss, [value])


def test_layers_in_lists_and_closures_train(dev):
    class Net(autograd.Layer):
        def __init__(self, hidden):
            self.layers, self.unused = [autograd.Linear(4, 4)], None
            self.shortcut = lambda x: hidden(x)
            super().__init__()

        def __call__(self, x):
            return autograd.add(self.layers[0](x), self.shortcut(x))

    hidden = autograd.Linear(4, 4)
    net, x = Net(hidden), tensor.from_numpy(normal(3, 4), dev)
    weights = [net.layers[0].W, hidden.W]
    before = [to_numpy(each) for each in weights]
    opt.SGD(1)(autograd.softmax_cross_entropy(net(x), tensor.from_numpy(LABELS, dev)))
    assert all((to_numpy(now) != then).all() for now, then in zip(weights, before, strict=True))


def test_a_stored_operator_serves_every_call(dev):
    relu = autograd.ReLU()
    for _ in range(2):
        on, off = parameter([2.0], dev), parameter([-2.0], dev)
        (first,), (second,) = relu(on), relu(off)
        found = autograd.gradients(autograd.add(first, second))
        assert [to_numpy(found[each]).item() for each in (on, off)] == [1, 0]


def test_the_training_flag_is_read_at_each_call(dev):
    net = Cnn()
    autograd.training = False
    loss = net.loss(dev)
    assert_equal(net.norm.running_var, [1, 1])
    autograd.training = True
    with pytest.raises(RuntimeError, match=r"autograd\.training was False"):
        autograd.gradients(loss)
    net.loss(dev)
    assert (to_numpy(net.norm.running_var) != 1).all()


def test_only_a_distributed_optimizer_has_a_communicator():
    assert not hasattr(opt.SGD(), "communicator")
    assert hasattr(opt.DistOpt(opt.SGD()), "communicator")


def test_tensors_made_without_a_device_join_the_others(dev):
    x, w = Tensor(data=normal(3, 2)), Tensor(data=normal(2, 4), device=dev)
    loss = autograd.softmax_cross_entropy(autograd.matmul(x, w), Tensor(data=ONE_HOT))
    logits = normal(3, 2) @ normal(2, 4)
    assert_close(loss, [(np.log(np.exp(logits).sum(1)) - logits[ONE_HOT == 1]).mean()])


def test_singa_wrap_is_a_module():
    assert importlib.import_module("singa.singa_wrap").Tensor is type(Tensor().data)


def mlp_losses(bias_shape, train):
    """Of the classic two-layer perceptron, which learns on which side of a line a point is."""
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 400)
    y = 5 * x + 1 + 2 * random.standard_normal(400)
    inputs = Tensor(data=np.column_stack([x, y]).astype(np.float32))
    target = Tensor(data=np.eye(2, dtype=np.float32)[(5 * x + 1 > y).astype(int)])
    inputs.device.SetRandSeed(0)
    w0, w1 = (Tensor(shape=shape, stores_grad=True).gaussian(0, 0.1) for shape in ((2, 3), (3, 2)))
    b0, b1 = (Tensor(shape=bias_shape(k), stores_grad=True).set_value(0) for k in (3, 2))
    losses = []
    for _ in range(1001):
        hidden = autograd.relu(autograd.add_bias(autograd.matmul(inputs, w0), b0))
        losses.append(
            to_numpy(train(autograd.add_bias(autograd.matmul(hidden, w1), b1), target))[0]
        )
    return losses


def test_both_versions_of_the_classic_mlp_learn_alike():
    def version_3(logits, target):
        loss = autograd.softmax_cross_entropy(logits, target)
        opt.SGD(0.05).backward_and_update(loss)
        return loss

    def version_2(logits, target):
        loss = autograd.cross_entropy(autograd.softmax(logits), target)
        for p, g in autograd.backward(loss):
            optimizer.SGD(0.05).apply(0, g, p, "")
        return loss

    losses = mlp_losses(lambda k: (k,), version_3)
    assert losses[0] == pytest.approx(np.log(2), abs=0.02)
    assert losses[-1] < losses[0] / 4
    assert_close(mlp_losses(lambda k: (1, k), version_2), losses)
