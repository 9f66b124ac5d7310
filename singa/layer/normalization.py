"""The normalization layers."""

from typing import Any, ClassVar

from singa import autograd, state
from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.autograd.normalization import BatchNorm, HeldBatchNorm, checked_epsilon
from singa.autograd.synchronized import SyncBatchNorm
from singa.device import Device, get_default_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.layer.base import new_parameter
from singa.layer.settings import BuiltIn
from singa.ops import sampling
from singa.tensor import Tensor


class BatchNorm2d(BuiltIn):
    """`momentum` is the weight of the newest batch in the running statistics."""

    parameter_names = "scale", "bias"
    statistic_names = "running_mean", "running_var"
    _absent: ClassVar = {
        "weight": "its weights are scale",
        "track_running_stats": "freeze() keeps the statistics as they are",
        **dict.fromkeys(("eps", "epsilon"), "it is always 1e-5"),
    }

    def __init__(self, num_features: int | None = None, momentum: float = 0.9) -> None:
        self.momentum = sampling.probability("BatchNorm2d", "momentum", momentum)
        self.channels = num_features
        if num_features is not None:
            channels = at_least(1, "BatchNorm2d: num_features", num_features)
            self._create(channels, get_default_device())

    def _create(self, channels: int, device: Device) -> None:
        self.channels = channels
        self.scale = new_parameter("scale", (channels,), device).set_value(1)
        self.bias = new_parameter("bias", (channels,), device)
        self.running_mean = Tensor((channels,), device, requires_grad=False, name="running_mean")
        self.running_var = Tensor((channels,), device, requires_grad=False, name="running_var")
        self.running_var.set_value(1)

    def initialize(self, x: Tensor) -> None:
        if (channels := self._channels(x, 2, 4)) != self.channels:
            self._create(channels, x.device)

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.scale, self.bias, self.running_mean, self.running_var)
        held = self._frozen_parameters is not None and mode.trains()
        operator = HeldBatchNorm if held else self._operator
        return operator(self.running_mean.data, self.running_var.data)(x, self.scale, self.bias)[0]

    def _operator(self, mean: Raw, variance: Raw) -> BatchNorm:
        return BatchNorm(mean, variance, self.momentum)


class SyncBatchNorm2d(BatchNorm2d):
    """In training it takes its statistics over the batches of all ranks of the newest `DistOpt`."""

    def declare_state(self) -> dict[str, state.Kind]:
        return {name: state.Shared() for name in self.statistic_names if name in vars(self)}

    def _operator(self, mean: Raw, variance: Raw) -> BatchNorm:
        from singa.dist.collectives import Collectives  # Slow to import.

        collectives = Collectives.newest
        if collectives and collectives.group.size > 1 and mode.trains():
            return SyncBatchNorm(mean, variance, self.momentum, collectives)
        return super()._operator(mean, variance)


class _NormOfExample(BuiltIn):
    """It keeps no statistics, and does the same in training and in evaluation."""

    parameter_names = "scale", "bias"
    _absent: ClassVar = {"weight": "its weights are scale", "eps": "that is epsilon"}
    _sizes = "width", "channels"
    bias: Tensor | None

    def _create(self, length: int, epsilon: float, bias: bool) -> None:
        self.epsilon = checked_epsilon(type(self).__name__, epsilon)
        self.scale = new_parameter("scale", (length,), get_default_device()).set_value(1)
        self.bias = new_parameter("bias", (length,), get_default_device()) if bias else None

    def _is_too_late(self, name: str, value: Any) -> bool:
        return bool(value != self.scale.shape[0])

    def _applies(self, name: str, value: Any) -> bool:
        if name == "bias" and value is False:
            self.bias = None
        return name == "bias" and value is False


class LayerNorm(_NormOfExample):
    """Along the last axis, which is `width` long."""

    def __init__(self, width: int, epsilon: float = 1e-5, bias: bool = True) -> None:
        self.width = at_least(1, "LayerNorm: width", width)
        self._create(self.width, epsilon, bias)

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.scale, self.bias)
        return autograd.layer_norm(x, self.scale, self.bias, self.epsilon)


class RMSNorm(_NormOfExample):
    """Layer norm that subtracts no mean and adds no bias."""

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        self.width = at_least(1, "RMSNorm: width", width)
        self._create(self.width, epsilon, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.scale)
        return autograd.rms_norm(x, self.scale, self.epsilon)


class GroupNorm(_NormOfExample):
    """Over each of `groups` groups of the channels, which are axis 1, and all later axes."""

    def __init__(
        self, groups: int, channels: int, epsilon: float = 1e-5, bias: bool = True
    ) -> None:
        self.groups = at_least(1, "GroupNorm: groups", groups)
        self.channels = at_least(1, "GroupNorm: channels", channels)
        if self.channels % self.groups:
            raise ArgumentError(f"GroupNorm: {groups} groups must divide the {channels} channels")
        self._create(self.channels, epsilon, bias)

    def forward(self, x: Tensor) -> Tensor:
        self._follow(x, self.scale, self.bias)
        return autograd.group_norm(x, self.groups, self.scale, self.bias, self.epsilon)
