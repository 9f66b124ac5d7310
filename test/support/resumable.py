"""A small job that uses every kind of state which a checkpoint must carry."""

import random

import numpy as np

from singa import autograd, device, layer, opt, tensor
from singa.layer.discovery import held_states


class Plain:
    """A classic network: no base class, and layers in a list and a closure."""

    def __init__(self):
        norm = autograd.BatchNorm2d(3)
        self.layers = [autograd.Conv2d(2, 3, 2), lambda x: norm(x), autograd.flatten]
        self.layers += [layer.Dropout(0.3), autograd.Linear(12, 4)]

    def __call__(self, x):
        for each in self.layers:
            x = each(x)
        return x


class Own(opt.Optimizer):
    """It keeps state that its `get_states` does not mention."""

    def __init__(self):
        super().__init__(0.05)
        self.sums, self.updates = {}, 0

    def apply(self, param_name, param_value, param_grad):
        total = self.sums.setdefault(param_name, tensor.zeros_like(param_value))
        total += param_grad
        self.updates += 1
        param_value -= total * self.setting("lr") / self.updates


OPTIMIZERS = {
    "sgd": lambda: opt.SGD(opt.ExponentialDecay(0.1, 3, 0.5), 0.9),
    "rmsprop": lambda: opt.RMSProp(0.01),
    "adagrad": opt.AdaGrad,
    "adam": lambda: opt.Adam(0.01),
    "own": Own,
}
MODES = {
    "dense": lambda sgd, loss: sgd(loss),
    "half": lambda sgd, loss: sgd.backward_and_update_half(loss),
    "partial": lambda sgd, loss: sgd.backward_and_partial_update(loss, 20),
    "top": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 20, 0.2, True),
    "threshold": lambda sgd, loss: sgd.backward_and_sparse_update(loss, 20, 0.2),
}


def fresh(dev, seed, rank=0):
    device.create_cpu_device().SetRandSeed(seed)
    model = Plain()
    for each in held_states(model).values():
        each.to_device(dev)
    dev.SetRandSeed(10 * seed + rank)
    np.random.seed(10 * seed + rank)
    random.seed(10 * seed + rank)
    return model


def train(model, sgd, dev, steps, mode="dense"):
    for _ in range(steps):
        x = tensor.from_numpy(np.random.randn(4, 2, 3, 3), dev)
        y = tensor.from_numpy(np.array([random.randrange(4) for _ in range(4)]), dev)
        MODES[mode](sgd, autograd.softmax_cross_entropy(model(x), y))
    return contents(model)


def contents(model):
    return np.concatenate([tensor.to_numpy(each).ravel() for each in held_states(model).values()])
