"""Sequential, frozen layers and label smoothing."""

import copy
import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from support.arrays import normal
from support.devices import require_module
from support.ranks import worlds

from singa import autograd, checkpoint, device, layer, opt, tensor, zoo
from singa._core.memory import pool_statistics
from singa.errors import ArgumentError
from singa.layer.discovery import held_states
from singa.zoo.resnet import BasicBlock

IMAGES, LABELS = normal(4, 3, 5, 5), np.array([0, 2, 1, 2])


def network():
    device.get_default_device().SetRandSeed(0)
    blocks = [
        layer.Sequential(layer.Conv2d(3, 3, 2, bias=False), layer.BatchNorm2d(3), autograd.relu)
        for _ in range(2)
    ]
    for block in blocks:
        for each in block[1].get_states().values():
            each.uniform(0.5, 1.5)
    return layer.Sequential(*blocks, layer.Flatten(), layer.Linear(27, 3))


def loss_of(net, dev=None):
    logits = net(tensor.from_numpy(IMAGES, dev))
    return autograd.softmax_cross_entropy(logits, tensor.from_numpy(LABELS, dev))


def test_sequential_is_a_list_of_layers():
    net = layer.Sequential(layer.Linear(2, 3), autograd.relu)
    net.append(layer.Linear(3, 4))
    net[-1] = head = layer.Linear(3, 5, False)
    assert (len(net), net[2], net[1:]) == (3, head, (autograd.relu, head))
    assert list(net.get_params()) == ["0.W", "0.b", "2.W"]
    x, (w0, _, w2) = normal(4, 2), map(tensor.to_numpy, net.get_params().values())
    assert_allclose(net(tensor.from_numpy(x)), np.maximum(x @ w0, 0) @ w2, atol=1e-6)
    for wrong in [head], layer.ReLU:
        with pytest.raises(ArgumentError, match="one to an argument"):
            net.append(wrong)


@pytest.mark.parametrize("frozen", [0, 1])
def test_steps_with_a_frozen_block_are_pytorch_s(dev, frozen):
    torch = require_module("torch")
    nn, ours = torch.nn, network()
    blocks = [
        nn.Sequential(nn.Conv2d(3, 3, 2, bias=False), nn.BatchNorm2d(3, momentum=0.9), nn.ReLU())
        for _ in range(2)
    ]
    twin = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(27, 3))
    twin.load_state_dict({name: torch.tensor(w) for name, w in zoo.get_weights(ours).items()})
    ours[frozen].freeze()
    twin[frozen].eval().requires_grad_(False)
    for _ in range(2):
        opt.SGD(0.1, weight_decay=0.1)(loss_of(ours, dev))
        twin.zero_grad()
        nn.functional.cross_entropy(twin(torch.tensor(IMAGES)), torch.tensor(LABELS)).backward()
        torch.optim.SGD(twin.parameters(), 0.1, weight_decay=0.1).step()
    for name, each in zoo.get_weights(ours).items():
        assert_allclose(each, twin.state_dict()[name], atol=1e-5, err_msg=name)


def trained(loss):
    return {parameter.name for parameter, _ in autograd.backward(loss)}


def test_a_part_or_all_can_be_unfrozen():
    net = network()
    net.freeze()
    net = copy.deepcopy(net)
    assert trained(loss_of(net)) == set()
    net[3].unfreeze()
    assert trained(loss_of(net)) == {"3.W", "3.b"}
    net.unfreeze()
    assert trained(loss_of(net)) == set(net.get_params())


class Lazy(layer.Layer):
    def __init__(self, parent=None):
        self.head, self.links = layer.Linear(3), [parent]

    def initialize(self, x):
        self.unlisted = [layer.Linear(4)]
        self.gain = tensor.Tensor((1,), stores_grad=True).gaussian(1, 0.1)

    def forward(self, x):
        return self.head(autograd.mul(self.unlisted[0](autograd.flatten(x)), self.gain))


def test_lazy_and_unlisted_parameters_freeze_and_stay_in_checkpoints(tmp_path):
    net, plain = Lazy(), Lazy()
    net.freeze()
    net.head.unfreeze()
    assert trained(loss_of(net)) == {"head.W", "head.b"}
    loss_of(plain)
    assert held_states(net).keys() == held_states(plain).keys()
    checkpoint.save(tmp_path / "c", net, None)
    checkpoint.load(tmp_path / "c", plain, None)
    assert_equal(zoo.get_weights(plain), zoo.get_weights(net))


def test_freezing_does_not_follow_a_link_to_the_parent():
    net = layer.Sequential(layer.Conv2d(3, 1, 1, bias=False))
    net.append(Lazy(parent=net))
    net[1].freeze()
    assert trained(loss_of(net)) == {"0.W"}


def test_a_frozen_trunk_keeps_no_activations():
    blocks = [BasicBlock(8, 8, 1) for _ in range(4)]
    net = layer.Sequential(*blocks, autograd.globalaveragepool, layer.Flatten(), layer.Linear(8, 3))
    x = tensor.from_numpy(normal(4, 8, 32, 32))

    def activations_kept():
        gc.collect()
        before, logits = pool_statistics()["used"], net(x)
        assert "6.W" in trained(autograd.softmax_cross_entropy(logits, tensor.from_numpy(LABELS)))
        return (pool_statistics()["used"] - before) / (4 * x.size())

    assert activations_kept() > 8
    for each in blocks:
        each.freeze()
    assert activations_kept() < 0.5


@worlds(2, transports=("shm",))
def test_frozen_parameters_are_not_exchanged(ranks):
    def sent(rank):
        autograd.training, net = True, layer.Sequential(layer.Linear(75, 400), layer.Linear(400, 3))
        zoo.set_weights(net, {name: 0 * w + 0.01 for name, w in zoo.get_weights(net).items()})
        totals, dist = [], rank.optimizer(opt.SGD())
        for change in net.unfreeze, net[0].freeze:
            change()
            dist(loss_of(lambda x: net(autograd.flatten(x))))
            totals.append(dist.stats()["bytes_sent"])
        return totals[0], totals[1] - totals[0]

    for whole, head in ranks(sent):
        assert head / whole == pytest.approx(1203 / 31603, rel=0.05)


@pytest.mark.parametrize("dense", [False, True])
def test_label_smoothing_is_pytorch_s(dev, dense):
    torch = require_module("torch")
    logits, target = 3 * normal(4, 3), np.float32([[0.5, 0.5, 0], [0, 0, 1], [0, 0, 0], [1, 0, 0]])
    x, twin = tensor.from_numpy(logits, dev), torch.tensor(logits, requires_grad=True)
    x.stores_grad = True
    given = tensor.from_numpy(2 * target if dense else LABELS, dev)
    loss = layer.SoftMaxCrossEntropy(label_smoothing=0.2)(x, given)
    rows = torch.nn.functional.cross_entropy(
        twin, torch.tensor(target if dense else LABELS), label_smoothing=0.2, reduction="none"
    )
    expected = (rows * torch.tensor(target.any(1) | (not dense))).mean()
    expected.backward()
    assert_allclose(tensor.to_numpy(loss), expected.item(), rtol=1e-6)
    assert_allclose(tensor.to_numpy(autograd.gradients(loss)[x]), twin.grad, atol=1e-6)


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), "0.1"])
def test_label_smoothing_is_a_share(share):
    x = tensor.Tensor((2, 2))
    with pytest.raises(ArgumentError, match="label_smoothing"):
        autograd.softmax_cross_entropy(x, x, label_smoothing=share)


def test_a_subclass_that_smooths_by_itself_is_not_smoothed_twice():
    class Smooth(layer.SoftMaxCrossEntropy):
        def __init__(self):
            self.label_smoothing = 0.3

        def forward(self, x, t):
            return super().forward(x, t * (1 - self.label_smoothing) + self.label_smoothing / 3)

    logits, hot = normal(4, 3), np.eye(3, dtype=np.float32)[LABELS]
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    loss = Smooth()(tensor.from_numpy(logits), tensor.from_numpy(hot))
    assert_allclose(loss, [-((0.7 * hot + 0.1) * logs).sum(1).mean()], rtol=1e-5)


def test_a_layer_that_is_replaced_by_name_is_the_one_that_runs():
    net, head = layer.Sequential(layer.Linear(2, 3), layer.Linear(3, 4)), layer.Linear(3, 5)
    setattr(net, "1", head)
    x, (w0, _, w1, _) = normal(4, 2), map(tensor.to_numpy, held_states(net).values())
    assert net[1] is head
    assert_allclose(net(tensor.from_numpy(x)), x @ w0 @ w1, atol=1e-6)
    with pytest.raises(ArgumentError, match="one layer at a time"):
        net[:1] = head


@pytest.mark.parametrize("index", [0, 1])
def test_either_layer_unfreezes_a_shared_parameter(index):
    net = layer.Sequential(layer.Linear(3, 3), layer.Linear(3, 3))
    net[1].W = net[0].W
    net.freeze()
    net[index].unfreeze()
    autograd.training = True
    x, y = tensor.from_numpy(normal(4, 3)), tensor.from_numpy(LABELS)
    learning = {each for each, _ in autograd.backward(autograd.softmax_cross_entropy(net(x), y))}
    assert learning == {net[0].W, net[index].b}
