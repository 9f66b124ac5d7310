"""Layers that only call the function of their name."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from singa import autograd
from singa.layer.base import Layer
from singa.layer.settings import BuiltIn
from singa.ops import checks, sampling
from singa.tensor import Tensor


class ReLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class Sigmoid(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.sigmoid(x)


class GELU(Layer):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = checks.choice("GELU", "approximation", approximate, "none", "tanh")

    def forward(self, x: Tensor) -> Tensor:
        return autograd.gelu(x, self.approximate)


class SiLU(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return autograd.silu(x)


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
    # Subclasses may skip `__init__`, or have attributes of the settings' names for their own ends.
    _settings: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        ignore_index: int | None = None,
        weight: Tensor | ArrayLike | None = None,
    ) -> None:
        self._applies("label_smoothing", label_smoothing)
        self._applies("ignore_index", ignore_index)
        self._applies("weight", weight)
        if type(self) is SoftMaxCrossEntropy:
            vars(self).update(self._settings)

    def _applies(self, name: str, value: Any) -> bool:
        what = "SoftMaxCrossEntropy"
        if name == "label_smoothing":
            value = sampling.probability(what, name, value)
        elif name not in ("ignore_index", "weight"):
            return False
        elif value is not None:
            value = (checks.numbers if name == "weight" else checks.integer)(what, name, value)
        self._settings = {**self._settings, name: value}
        return False

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(x, t, **self._settings)


class CrossEntropy(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.cross_entropy(x, t)


class BinaryCrossEntropy(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.binary_cross_entropy(x, t)


class MeanSquareError(Layer):
    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.mse_loss(x, t)
