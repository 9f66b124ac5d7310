"""Layers that only call the function of their name."""

from singa import autograd
from singa.layer.base import Layer
from singa.tensor import Tensor


class ReLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class SoftMax(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.softmax(x)


class Add(Layer):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return autograd.add(a, b)


class Flatten(Layer):
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


class SoftMaxCrossEntropy(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(x, t)
