"""A step written in `record()` is replayed, with eager's numbers."""

import pytest
from gpu.test_graphs import batch
from support.arrays import assert_same

from singa import autograd, layer, model, opt, tensor

pytestmark = pytest.mark.gpu


def train(gpu, decorate):
    gpu.SetRandSeed(0)
    conv, norm, head = layer.Conv2d(8, 3, padding=1), layer.BatchNorm2d(), layer.Linear(3)
    drop, sgd, losses = layer.Dropout(0.25), opt.SGD(0.05, 0.9), []

    @decorate
    def step(x, y):
        with autograd.record():
            h = autograd.flatten(autograd.relu(norm(conv(x)) + x))
            h = h[:, ::2] * 0.5
            h += 1
            loss = autograd.softmax_cross_entropy(head(drop(h)), y)
            loss = loss / 4 + tensor.sum(head.W.T() @ head.W) * 1e-3
        sgd(loss)
        return loss

    autograd.training = False
    for index in range(12):
        if index == 6:
            drop.eval()
        losses.append(step(*batch(gpu, index)))
    return [tensor.to_numpy(each) for each in (*losses, conv.W, norm.running_var)]


def test_it_is_replayed_and_a_change_of_mode_is_noticed(gpu, replays):
    assert_same(train(gpu, model.graph), train(gpu, lambda step: step))
    assert len(replays) == 7
