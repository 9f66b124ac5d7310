"""A model that holds its tensors in every way. The files in model/first_release are of it."""

import numpy as np

from singa import autograd, layer, model, opt, tensor


def parameter(value, shape=(1, 3)):
    return tensor.Tensor(data=np.full(shape, value, np.float32), stores_grad=True)


class Gain(layer.Layer):
    """It lists its parameter, as SINGA asks, and has a constant that it does not list."""

    def initialize(self, x):
        self.s, self.floor = parameter(1), tensor.ones((1, 3)) / 8

    def forward(self, x):
        return autograd.add(autograd.mul(x, self.s), self.floor)

    def get_params(self):
        return {self.s.name: self.s}

    def set_params(self, parameters):
        self.s.copy_from(parameters[self.s.name])


class Assorted(model.Model):
    def __init__(self):
        super().__init__()
        self.offset, self.calls = parameter(0.5), tensor.zeros((1,))
        self.stem = layer.Sequential(layer.Linear(3), layer.BatchNorm2d(), Gain())
        self.blocks = [layer.Linear(3), Gain(), layer.BatchNorm2d()]
        self.named = {"head": layer.Linear(3), "gains": (parameter(2),)}
        self.listed = [layer.Linear(3)]
        self.register_layers(*self.listed)
        last = layer.Linear(3)
        self.tail = lambda x: last(x)
        self.optimizer = opt.SGD(opt.WarmUp(opt.CosineDecay(0.1, 9), 1), 0.9)

    def forward(self, x):
        self.input = x
        self.hidden = x = self.stem(autograd.add(x, self.offset))
        for each in *self.blocks, self.named["head"], *self.listed, self.tail:
            x = each(x)
        return autograd.mul(x, self.named["gains"][0])

    def train_one_batch(self, x):
        self.calls += 1
        self.optimizer(loss := autograd.mse_loss(self.forward(x), x))
        return loss


def batch(rows=4):
    return tensor.from_numpy(np.sin(np.arange(3 * rows, dtype=np.float32)).reshape(rows, 3))


def trained(steps=2, rows=4):
    (net := Assorted()).compile([batch(rows)])
    for _ in range(steps):
        net(batch(rows))
    return net
