"""Layers that only call the function of their name."""

from collections.abc import Sequence
from typing import Any, ClassVar

from singa import autograd
from singa.layer.base import Layer
from singa.layer.settings import BuiltIn
from singa.ops import sampling
from singa.tensor import Tensor


class ReLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class Sigmoid(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.sigmoid(x)


class SoftMax(BuiltIn):
    _absent: ClassVar = dict.fromkeys(("axis", "dim"), "autograd.softmax takes an axis")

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


class Reshape(Layer):
    def forward(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return autograd.reshape(x, shape)


class Cat(Layer):
    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return autograd.cat(xs, self.axis)


class Dropout(BuiltIn):
    _absent: ClassVar = dict.fromkeys(("p", "rate"), "the share that it drops is ratio")

    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = sampling.probability("Dropout", "ratio", ratio)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, ratio=self.ratio)


class SoftMaxCrossEntropy(BuiltIn):
    _smoothing = 0.0  # Subclasses may skip `__init__`, or have a `label_smoothing` of their own.

    def __init__(self, *, label_smoothing: float = 0.0) -> None:
        what = "SoftMaxCrossEntropy"
        self._smoothing = sampling.probability(what, "label_smoothing", label_smoothing)
        if type(self) is SoftMaxCrossEntropy:
            vars(self)["label_smoothing"] = self._smoothing

    def _applies(self, name: str, value: Any) -> bool:
        if name == "label_smoothing":
            self._smoothing = sampling.probability(type(self).__name__, name, value)
        return False

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(x, t, label_smoothing=self._smoothing)


class CrossEntropy(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.cross_entropy(x, t)


class BinaryCrossEntropy(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.binary_cross_entropy(x, t)


class MeanSquareError(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.mse_loss(x, t)
