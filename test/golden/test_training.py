"""Eight steps go where they went in Apache SINGA, and its saved states load."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, assert_equal

from singa import autograd, layer, model, opt, tensor

CASES = {
    "sgd_plain": lambda: opt.SGD(lr=0.1),
    "sgd_momentum_wd": lambda: opt.SGD(lr=0.05, momentum=0.9, weight_decay=0.01),
    "sgd_nesterov": lambda: opt.SGD(lr=0.05, momentum=0.8, weight_decay=0.01, nesterov=True),
    "sgd_dampening": lambda: opt.SGD(lr=0.05, momentum=0.9, dampening=0.3),
    "sgd_decay": lambda: opt.SGD(lr=opt.ExponentialDecay(0.1, 3, 0.5), momentum=0.9),
    "sgd_staircase": lambda: opt.SGD(lr=opt.ExponentialDecay(0.1, 3, 0.5, True)),
    "rmsprop": lambda: opt.RMSProp(lr=0.01, rho=0.9, epsilon=1e-4, weight_decay=0.01),
    "adagrad": lambda: opt.AdaGrad(lr=0.05, epsilon=1e-4, weight_decay=0.01),
    "adam": lambda: opt.Adam(lr=0.01),
    "adam_wd": lambda: opt.Adam(lr=0.01, beta_1=0.8, beta_2=0.95, epsilon=1e-3, weight_decay=0.05),
}


class Classifier(model.Model):
    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer(loss)
        return loss


class Mlp(Classifier):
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


class Residual(Classifier):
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
    net.compile([x], use_graph=True)
    net.set_states(under("init/", golden))
    return golden, net, x, y


def test_first_gradients(start):
    golden, net, x, y = start
    logits = net.forward(x)
    assert_close(logits, golden["logits0"])
    found = autograd.gradients(layer.SoftMaxCrossEntropy()(logits, y))
    named = {name: found[each] for name, each in net.get_params().items()}
    assert_all_close(named, under("grad0/", golden))


@pytest.mark.parametrize("case", CASES)
def test_trajectory(start, case):
    golden, net, x, y = start
    net.optimizer, losses = CASES[case](), []
    for images, labels in zip(golden["x"], golden["y"], strict=True):
        x.copy_from_numpy(images)
        y.copy_from_numpy(labels)
        losses.append(tensor.to_numpy(net(x, y))[0])
    assert_close(losses, golden[f"{case}/loss"])
    assert_all_close(net.get_states(), under(f"{case}/final/", golden))
    net.eval()
    x.copy_from_numpy(golden["x_eval"])
    assert_close(net(x), golden[f"{case}/eval_logits"])


def members(path):
    with zipfile.ZipFile(path) as archive:
        assert [each.compress_type for each in archive.infolist()] == [zipfile.ZIP_DEFLATED] * 2
        with np.load(io.BytesIO(archive.read("tensor_dict.npz"))) as arrays:
            return json.loads(archive.read("states_attr.json")), dict(arrays)


def test_saved_states_load_and_are_saved_alike(dev, tmp_path):
    saved = Path(__file__).with_name("resnet_states.zip")
    with np.load(saved.with_name("resnet_states_expected.npz")) as file:
        golden = dict(file)
    net, x = Residual(), tensor.from_numpy(golden["x"], dev)
    net.compile([x], is_train=False)
    auxiliary = net.load_states(saved)
    assert_all_close(net.get_states(), under("state/", golden))
    assert_all_close(auxiliary, under("aux/", golden))
    assert_close(net(x), golden["logits"])

    net.save_states(tmp_path / "again.zip", auxiliary)
    (index, arrays), (our_index, ours) = members(saved), members(tmp_path / "again.zip")
    assert (our_index, ours.keys()) == (index, arrays.keys())
    for name, array in arrays.items():
        assert ours[name].dtype == array.dtype
        assert_equal(ours[name], array)
