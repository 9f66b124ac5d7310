"""Eight steps of SGD go where they went in Apache SINGA."""

from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close

from singa import autograd, layer, opt, tensor

CASES = {
    "sgd_plain": {"lr": 0.1},
    "sgd_momentum_wd": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "sgd_nesterov": {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.01, "nesterov": True},
    "sgd_dampening": {"lr": 0.05, "momentum": 0.9, "dampening": 0.3},
    "sgd_decay": {"lr": opt.ExponentialDecay(0.1, 3, 0.5), "momentum": 0.9},
    "sgd_staircase": {"lr": opt.ExponentialDecay(0.1, 3, 0.5, True)},
}


class Mlp(layer.Layer):
    def __init__(self):
        self.fc1, self.relu, self.fc2 = layer.Linear(8), layer.ReLU(), layer.Linear(3)

    def forward(self, x):
        return self.fc2(self.relu(self.fc1(x)))


class Block(layer.Layer):
    def __init__(self):
        self.conv1, self.bn = layer.Conv2d(4, 3, padding=1, bias=False), layer.BatchNorm2d()
        self.conv2, self.add = layer.Conv2d(4, 3, padding=1), layer.Add()

    def forward(self, x):
        return autograd.relu(self.add(self.conv2(autograd.relu(self.bn(self.conv1(x)))), x))


class Residual(layer.Layer):
    def __init__(self):
        self.conv, self.bn = layer.Conv2d(4, 3, padding=1, bias=False), layer.BatchNorm2d()
        self.max, self.block, self.average = layer.MaxPool2d(2, 2), Block(), layer.AvgPool2d(2, 2)
        self.flatten, self.fc = layer.Flatten(), layer.Linear(3)

    def forward(self, x):
        y = self.block(self.max(autograd.relu(self.bn(self.conv(x)))))
        return self.fc(self.flatten(self.average(y)))


def under(prefix, golden):
    return {key.removeprefix(prefix): golden[key] for key in golden if key.startswith(prefix)}


def assert_all_close(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name in arrays:
        assert_close(tensors[name], arrays[name], name)


@pytest.fixture(
    params=[("train_mlp.npz", Mlp), ("train_resnet.npz", Residual)], ids=["mlp", "resnet"]
)
def start(request, dev):
    name, network = request.param
    with np.load(Path(__file__).with_name(name)) as file:
        golden = dict(file)
    net, x, y = network(), *(tensor.from_numpy(golden[key][0], dev) for key in "xy")
    net(x)
    net.set_states(under("init/", golden))
    return golden, net, x, y


def test_first_gradients(start):
    golden, net, x, y = start
    logits = net(x)
    assert_close(logits, golden["logits0"])
    found = autograd.gradients(layer.SoftMaxCrossEntropy()(logits, y))
    named = {name: found[each] for name, each in net.get_params().items()}
    assert_all_close(named, under("grad0/", golden))


@pytest.mark.parametrize("case", CASES)
def test_trajectory(start, case):
    golden, net, x, y = start
    sgd, losses = opt.SGD(**CASES[case]), []
    for images, labels in zip(golden["x"], golden["y"], strict=True):
        x.copy_from_numpy(images)
        y.copy_from_numpy(labels)
        loss = autograd.softmax_cross_entropy(net(x), y)
        sgd(loss)
        losses.append(tensor.to_numpy(loss)[0])
    assert_close(losses, golden[f"{case}/loss"])
    assert_all_close(net.get_states(), under(f"{case}/final/", golden))
    autograd.training = False
    x.copy_from_numpy(golden["x_eval"])
    assert_close(net(x), golden[f"{case}/eval_logits"])
