"""What all optimizers share: their settings, and the count of steps that schedules follow."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from singa._runtime.weak import WeakIdDict
from singa.device import create_cpu_device
from singa.errors import ArgumentError
from singa.layer.base import Layer
from singa.opt.attributes import Checked, is_built_in
from singa.opt.parameters import Parameters, flattened
from singa.opt.schedules import DecayScheduler, Scheduled, value_at
from singa.tensor import Tensor, to_numpy

_NUMBERS = float, int, bool


class Settings(Checked):
    lr = Scheduled()
    default_config: dict[str, Any]
    iter: int
    _clips = _skips_nonfinite = False

    def __init__(self) -> None:
        self.default_config = {}
        self.iter = 0
        self._configs: WeakIdDict[Tensor, dict[str, Any]] = WeakIdDict()
        self._shown: dict[str, tuple[float, Tensor]] = {}
        self._lr_until_next_step: float | None = None
        self._clips = False

    def _go_to(self, step: int, lr_until_next_step: float | None = None) -> None:
        vars(self).update(iter=step, _lr_until_next_step=lr_until_next_step)
        for name in self._shown:  # The program may have kept the tensor.
            getattr(self, name)

    @property
    def _norm_limit(self) -> float | None:
        """Subclasses that clip by themselves have attributes and settings named `clip_norm`."""
        limit: float | None = self.default_config.get("clip_norm") if self._clips else None
        return limit

    def set_clip_norm(self, limit: float | None) -> None:
        """Limit the norm of all of a step's gradients together, which are scaled down to it."""
        settings = vars(self).setdefault("default_config", {})
        if limit is None:
            settings.pop("clip_norm", None)
        elif isinstance(limit, Real) and not isinstance(limit, bool) and 0 < limit < math.inf:
            settings["clip_norm"] = float(limit)
        else:
            raise ArgumentError(
                f"{type(self).__name__}: clip_norm must be a positive number or None, not {limit!r}"
            )
        self._clips = True

    # Subclasses compute with these two on their parameters' device, so the tensors persist.

    @property
    def step_counter(self) -> Tensor:
        return self._show("step_counter", self.iter)

    @step_counter.setter
    def step_counter(self, counter: Tensor) -> None:
        self._take_writes()
        self.iter = int(to_numpy(counter).item())

    @property
    def lr_value(self) -> Tensor:
        return self._show("lr_value", self._common_setting("lr"))

    @lr_value.setter
    def lr_value(self, value: Tensor) -> None:
        self._take_writes()
        self._lr_until_next_step = to_numpy(value).item()

    def _show(self, name: str, value: float) -> Tensor:
        held, tensor = self._shown.get(name) or (None, Tensor((1,), create_cpu_device()))
        if held != value:
            self._shown[name] = value, tensor.set_value(value)
        return tensor

    def _take_writes(self) -> None:
        """Programs write into them too. Getting one does not look, which would wait for a GPU."""
        for name, (held, tensor) in self._shown.items():
            if (value := to_numpy(tensor).item()) != np.float32(held):
                self._shown[name] = value, tensor
                if name == "step_counter":
                    self.iter = int(value)
                else:
                    self._lr_until_next_step = value

    def setting(self, name: str, parameter: Tensor | None = None) -> float:
        """Its value at this step. Schedules run on the host, so a GPU is not waited for."""
        if self._shown:
            self._take_writes()
        configs = self._configs.by_id
        if configs and parameter is not None and name in configs.get(id(parameter), ()):
            return value_at(self.iter, name, self._configs[parameter][name])
        return self._common_setting(name)

    def _common_setting(self, name: str) -> float:
        if name == "lr" and self._lr_until_next_step is not None:
            return self._lr_until_next_step
        setting = self.default_config[name]
        return float(setting) if type(setting) in _NUMBERS else value_at(self.iter, name, setting)

    def shared_settings(self, parameters: Sequence[Tensor]) -> dict[str, float | str]:
        """What ranks must have in common, for a step to leave their parameters alike."""
        kind = next(filter(is_built_in, type(self).__mro__))  # One rank may use a subclass to log.
        shared: dict[str, float | str] = {"the optimizer": kind.__name__}
        shared["skip_nonfinite"] = bool(self._skips_nonfinite)
        shared |= self._evaluated(self.default_config)
        if self._shown:
            self._take_writes()
        if self._lr_until_next_step is not None:
            shared["lr"] = self._lr_until_next_step
        if configs := self._configs.by_id:
            groups: dict[int, list[int]] = {}
            for position, parameter in enumerate(parameters):
                if id(parameter) in configs:
                    groups.setdefault(id(configs[id(parameter)]), []).append(position)
            for positions in groups.values():
                own = self._evaluated(configs[id(parameters[positions[0]])])
                shared |= {f"{name} of parameters {positions}": own[name] for name in own}
        return shared

    def _evaluated(self, config: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: value_at(self.iter, name, each)
            for name, each in config.items()
            if isinstance(each, (*_NUMBERS, np.number, DecayScheduler))
        }

    def register(self, param_group: object, config: Mapping[str, Any]) -> None:
        """Give these tensors, or those that these layers hold by now, settings of their own."""
        parameters: list[Tensor] = []
        for each in flattened(param_group, "register"):
            held = [each] if isinstance(each, Tensor) else list(Parameters(each, "register"))
            if isinstance(each, Layer) and any(x._awaits_initialize() for x in each._layer_tree()):
                raise ArgumentError("register: a layer has not run yet; compile the model first")
            parameters += held
        for name, value in config.items():
            if isinstance(scheduled := getattr(type(self), name, None), Scheduled):
                scheduled.check(self, value)
        shared = dict(config)  # By its identity the group is updated in one pass.
        self._configs.update(dict.fromkeys(parameters, shared))
