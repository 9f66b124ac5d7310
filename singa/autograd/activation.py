"""Activation functions."""

import math

from singa._core.tensor import Tensor as Raw
from singa.autograd import checks
from singa.autograd.operator import Builtin
from singa.tensor import Tensor


class ReLU(Builtin):
    def forward(self, x: Raw) -> Raw:
        y = x.backend.relu(x)
        self.save(y)
        return y

    def backward(self, dy: Raw) -> Raw:
        (y,) = self.saved
        checks.gradient_of("relu", dy, y.dims, y)
        return dy.backend.relu_grad(dy, y)


class SoftMax(Builtin):
    """Normalises over all the axes from `axis` on, together."""

    def __init__(self, axis: int = 1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Raw) -> Raw:
        checks.same_floats("softmax", x)
        vector = len(x.dims) == 1 and self.axis == 1
        axis = 0 if vector else checks.axis_of("softmax", self.axis, x, len(x.dims))
        rows = x.reshaped((math.prod(x.dims[:axis]), math.prod(x.dims[axis:])))
        checks.rank("softmax", "input", rows, 2)
        y = x.backend.softmax(rows)
        self.save(y)
        return y.reshaped(x.dims)

    def backward(self, dy: Raw) -> Raw:
        (y,) = self.saved
        return dy.backend.softmax_grad(dy.reshaped(y.dims), y).reshaped(dy.dims)


def relu(x: Tensor) -> Tensor:
    return ReLU()(x)[0]


def softmax(x: Tensor, axis: int = 1) -> Tensor:
    return SoftMax(axis)(x)[0]
