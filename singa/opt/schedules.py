"""Hyper-parameters that change with the step."""

import math
from numbers import Real
from typing import Any

from singa.errors import ArgumentError
from singa.tensor import Tensor, to_numpy


class DecayScheduler:
    """Subclasses override `call`, which maps a (1,) step tensor to a (1,) value."""

    def __init__(self, init_value: float) -> None:
        self.init_value = init_value

    def __call__(self, step: Tensor) -> Tensor:
        return self.call(step)

    def call(self, step: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no call")


class Constant(DecayScheduler):
    def call(self, step: Tensor) -> Tensor:
        return Tensor((1,), step.device).set_value(self.init_value)


class ExponentialDecay(DecayScheduler):
    """init_value * decay_rate ** (step / decay_steps), the exponent floored if `staircase`."""

    def __init__(
        self, init_value: float, decay_steps: float, decay_rate: float, staircase: bool = False
    ) -> None:
        if not (decay_steps > 0 and decay_rate >= 0):
            raise ArgumentError(
                f"ExponentialDecay: decay_steps={decay_steps!r} must be positive"
                f" and decay_rate={decay_rate!r} not negative"
            )
        super().__init__(init_value)
        self.decay_steps = decay_steps
        self.decay_rate = decay_rate
        self.staircase = staircase

    def call(self, step: Tensor) -> Tensor:
        exponent = to_numpy(step).item() / self.decay_steps
        factor = self.decay_rate ** (math.floor(exponent) if self.staircase else exponent)
        return Tensor((1,), step.device).set_value(self.init_value * factor)


Setting = float | DecayScheduler


def as_schedule(name: str, setting: Any) -> DecayScheduler:
    if isinstance(setting, DecayScheduler):
        return setting
    if isinstance(setting, Real):
        return Constant(float(setting))
    raise TypeError(f"{name} must be a number or a DecayScheduler, not {type(setting).__name__}")
