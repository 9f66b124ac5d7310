"""A small residual network, and its training step."""

import numpy as np

from singa import autograd, device, tensor


class Trainer:
    def __init__(self, dev, sgd, seed=0):
        self.device, self.sgd, self.random = dev, sgd, np.random.default_rng(seed)
        self.x, self.y = tensor.Tensor((4, 3, 8, 8), dev), tensor.Tensor((4,), dev, tensor.int32)
        device.get_default_device().SetRandSeed(0)
        self.stem, self.inner = autograd.Conv2d(3, 8, 3), autograd.Conv2d(8, 8, 3, padding=1)
        self.norm, self.pool = autograd.BatchNorm2d(8), autograd.MaxPool2d(2, 2)
        self.average, self.head = autograd.AvgPool2d(3), autograd.Linear(8, 10)

    def loss(self):
        autograd.training = True
        self.x.copy_from_numpy(self.random.standard_normal(self.x.shape))
        self.y.copy_from_numpy(self.random.integers(10, size=self.y.shape))
        y = self.pool(autograd.relu(self.stem(self.x)))
        y = autograd.relu(autograd.add(self.norm(self.inner(y)), y))
        logits = self.head(autograd.flatten(self.average(y)))
        return autograd.softmax_cross_entropy(logits, self.y)

    def step(self):
        loss = self.loss()
        self.sgd.backward_and_update(loss)
        return loss
