"""The fully connected layer."""

import math
from typing import Any

from singa.autograd.arithmetic import add_bias, matmul
from singa.device import Device, get_default_device
from singa.layer.base import Layer, at_least, bind, new_parameter
from singa.tensor import Tensor


class Linear(Layer):
    """x @ W + b. `Linear(out)`, or `Linear(in, out[, bias])`, which has its parameters at once."""

    parameter_names = "W", "b"
    W: Tensor
    b: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        classic = len(args) > 1 or "out_features" in kwargs
        names = ("in_features", "out_features", "bias") if classic else ("out_features",)
        self._configure(**bind("Linear", names, args, kwargs))

    def _configure(
        self, out_features: int, in_features: int | None = None, bias: bool = True
    ) -> None:
        self.out_features = at_least(1, "Linear: out_features", out_features)
        self.in_features = in_features
        self.bias = bias
        if in_features is not None:
            self._create(at_least(1, "Linear: in_features", in_features), get_default_device())

    def _create(self, in_features: int, device: Device) -> None:
        self.in_features = in_features
        self.W = new_parameter("W", (in_features, self.out_features), device)
        self.W.gaussian(0, math.sqrt(2 / (in_features + self.out_features)))
        self.b = new_parameter("b", (self.out_features,), device) if self.bias else None

    def initialize(self, x: Tensor) -> None:
        features = self._channels(x, 2)
        if not hasattr(self, "W") or self.W.shape[0] != features:
            self._create(features, x.device)

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.W, self.b)
        y = matmul(x, self.W)
        return y if self.b is None else add_bias(y, self.b)
