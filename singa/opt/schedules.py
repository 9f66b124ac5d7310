"""Hyper-parameters that change with the step."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from singa import state
from singa._core import mode
from singa.device import create_cpu_device
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.ops import checks
from singa.opt.attributes import Checked, is_built_in, known_names
from singa.tensor import Tensor, to_numpy


class DecayScheduler(Checked):
    """Subclasses override `call`, which maps a (1,) step tensor to a (1,) value."""

    init_value: float

    def __init__(self, init_value: float) -> None:
        self.init_value = init_value

    def __call__(self, step: Tensor) -> Tensor:
        return self.call(step)

    def call(self, step: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no call")

    def declare_state(self) -> dict[str, state.Kind]:
        kind: type = type(self)
        ours = known_names(kind) if is_built_in(kind) else ()
        names = (name for name in vars(self) if name != "_config")  # See `_Configured`.
        return {name: state.Shared() if name in ours else state.Undeclared() for name in names}


class Constant(DecayScheduler):
    def call(self, step: Tensor) -> Tensor:
        return Tensor((1,), step.device).set_value(self.init_value)


class ExponentialDecay(DecayScheduler):
    """init_value * decay_rate ** (step / decay_steps), the exponent floored if `staircase`."""

    decay_steps: float
    decay_rate: float
    staircase: bool

    def __init__(
        self, init_value: float, decay_steps: float, decay_rate: float, staircase: bool = False
    ) -> None:
        given = {"init_value": init_value, "decay_steps": decay_steps, "decay_rate": decay_rate}
        _, steps, rate = (checks.number("ExponentialDecay", *each) for each in given.items())
        if not (steps > 0 and rate >= 0):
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


class StepDecay(DecayScheduler):
    """init_value, multiplied by `decay_rate` at each of the `milestones`, which are steps."""

    milestones: list[int]
    decay_rate: float

    def __init__(
        self, init_value: float, milestones: Iterable[int], decay_rate: float = 0.1
    ) -> None:
        super().__init__(checks.number("StepDecay", "init_value", init_value))
        if not isinstance(milestones, Iterable):
            raise ArgumentError(
                f"StepDecay: milestones must be a list of steps, not {milestones!r};"
                " ExponentialDecay(staircase=True) decays at a fixed interval"
            )
        self.milestones = [at_least(0, "StepDecay: a milestone", each) for each in milestones]
        self.decay_rate = checks.number("StepDecay", "decay_rate", decay_rate)
        if not self.decay_rate >= 0:
            raise ArgumentError(f"StepDecay: decay_rate={decay_rate!r} must not be negative")

    def call(self, step: Tensor) -> Tensor:
        now = to_numpy(step).item()
        factor = self.decay_rate ** sum(now >= each for each in self.milestones)
        return Tensor((1,), step.device).set_value(self.init_value * factor)


class CosineDecay(DecayScheduler):
    """Half a cosine from init_value to `final_value` in `decay_steps`, and constant after that."""

    decay_steps: int
    final_value: float

    def __init__(self, init_value: float, decay_steps: int, final_value: float = 0.0) -> None:
        super().__init__(checks.number("CosineDecay", "init_value", init_value))
        self.decay_steps = at_least(1, "CosineDecay: decay_steps", decay_steps)
        self.final_value = checks.number("CosineDecay", "final_value", final_value)

    def call(self, step: Tensor) -> Tensor:
        angle = math.pi * min(to_numpy(step).item() / self.decay_steps, 1)
        above = (self.init_value - self.final_value) * (1 + math.cos(angle)) / 2
        return Tensor((1,), step.device).set_value(self.final_value + above)


Setting = float | DecayScheduler


class WarmUp(DecayScheduler):
    """A straight rise for `steps`, after which `schedule` begins, at its own step 0.

    Step s of the rise has (s + 1) / (steps + 1) of the schedule's first value.
    """

    schedule: Setting
    steps: int

    def __init__(self, schedule: Setting, steps: int) -> None:
        self.schedule = as_schedule("WarmUp: schedule", schedule)
        self.steps = at_least(0, "WarmUp: steps", steps)

    @property
    def init_value(self) -> float:
        return as_schedule("schedule", self.schedule).init_value

    @init_value.setter
    def init_value(self, value: float) -> None:
        self.schedule = as_schedule("schedule", self.schedule)
        self.schedule.init_value = value

    def call(self, step: Tensor) -> Tensor:
        now = to_numpy(step).item()
        value = value_at(max(now - self.steps, 0), "schedule", self.schedule)
        return Tensor((1,), step.device).set_value(value * min((now + 1) / (self.steps + 1), 1))


def as_schedule(name: str, setting: Any) -> DecayScheduler:
    if isinstance(setting, DecayScheduler):
        return setting
    if isinstance(setting, Real):
        return Constant(float(setting))
    raise TypeError(f"{name} must be a number or a DecayScheduler, not {type(setting).__name__}")


def value_at(step: int, name: str, setting: Any) -> float:
    if isinstance(setting, int | float | np.number | np.bool_):
        return float(setting)
    counter = Tensor((1,), create_cpu_device()).set_value(step)
    with mode.no_grad():
        return float(to_numpy(as_schedule(name, setting)(counter)).item())


class _Configured(Constant):
    """A number in an optimizer's `default_config`, seen as a schedule. Changes write through."""

    def __init__(self, config: dict[str, Any], name: str) -> None:
        self._config, self._name, self._value = config, name, config[name]

    @property
    def init_value(self) -> float:
        return float(self._value)

    @init_value.setter
    def init_value(self, value: float) -> None:
        self._config[self._name] = self._value = value


class Scheduled:
    """An optimizer's attribute that takes a number or a schedule, and reads as a schedule."""

    def __init__(self, least: float = -math.inf, below: float = math.inf) -> None:
        self._least, self._below = least, below

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> DecayScheduler:
        if optimizer is None:
            return self  # type: ignore[return-value]
        if self._name not in optimizer.default_config:
            raise AttributeError(f"{type(optimizer).__name__} has no setting {self._name}")
        setting = optimizer.default_config[self._name]
        if isinstance(setting, DecayScheduler):
            return setting
        return _Configured(optimizer.default_config, self._name)

    def __set__(self, optimizer: Any, setting: Any) -> None:
        self.check(optimizer, setting)
        # A subclass may assign it before it calls the base's `__init__`.
        vars(optimizer).setdefault("default_config", {})[self._name] = setting

    def check(self, optimizer: Any, setting: Any) -> None:
        first = getattr(as_schedule(self._name, setting), "init_value", None)
        if isinstance(first, Real) and not self._least <= float(first) < self._below:
            rule = f"be below {self._below}" if float(first) >= self._below else "not be negative"
            raise ArgumentError(
                f"{type(optimizer).__name__}: {self._name} must {rule}, not {first}"
            )
