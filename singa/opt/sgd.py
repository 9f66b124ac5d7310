"""Stochastic gradient descent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty
from singa.backend.array import ArrayBackend
from singa.backend.settings import SgdSettings, SgdUpdate
from singa.errors import ArgumentError
from singa.opt.base import Optimizer, check_float, check_pair
from singa.opt.schedules import Setting, as_schedule
from singa.tensor import Tensor, float32


class SGD(Optimizer):
    """One pass, in place, over all the parameters of a step:

    g += weight_decay * p;  v = momentum * v + (1 - dampening) * g;
    p -= lr * (g + momentum * v if nesterov else v), or lr * g without momentum.
    """

    def __init__(
        self,
        lr: Setting = 0.1,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        dtype: int = float32,
    ) -> None:
        super().__init__(lr, dtype)
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        first = {name: as_schedule(name, value).init_value for name, value in settings.items()}
        for name in "momentum", "weight_decay":
            if not first[name] >= 0:
                raise ArgumentError(f"SGD: {name} must not be negative, but is {first[name]}")
        if nesterov and (first["momentum"] == 0 or first["dampening"] != 0):
            raise ArgumentError("SGD: nesterov needs a momentum and no dampening")
        self.default_config.update(settings, nesterov=nesterov)
        # By tensor, not by name: the layers of a plain class all call theirs W and b.
        self._velocities: dict[Tensor, Raw] = {}

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        check_pair(param_value, param_grad)
        self._descend([(param_value, param_grad.data)], 1.0)

    def update_all(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float = 1.0) -> None:
        if type(self).apply is SGD.apply and type(self).update is SGD.update:
            self._descend(pairs, grad_scale)
        else:  # A subclass expects to see each parameter.
            super().update_all(pairs, grad_scale)

    def _descend(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float) -> None:
        usual = self._settings(self.default_config, grad_scale)
        passes: dict[tuple[ArrayBackend, SgdSettings], list[SgdUpdate]] = defaultdict(list)
        for parameter, gradient in pairs:
            check_float(parameter)
            value, own = parameter.data, self._configs.get(parameter)
            settings = self._settings(self.default_config | own, grad_scale) if own else usual
            velocity = self._velocity(parameter) if settings.momentum else None
            update = SgdUpdate(value, _like(value, gradient), velocity)
            passes[value.backend, settings].append(update)
        for (backend, settings), updates in passes.items():
            backend.sgd(updates, settings)

    def _settings(self, config: Mapping[str, Any], grad_scale: float) -> SgdSettings:
        lr, momentum, dampening, weight_decay = (
            self._current(name, config[name]) for name in SgdSettings._fields[:4]
        )
        nesterov = bool(config["nesterov"])
        return SgdSettings(lr, momentum, dampening, weight_decay, nesterov, grad_scale)

    def _velocity(self, parameter: Tensor) -> Raw:
        value, velocity = parameter.data, self._velocities.get(parameter)
        if velocity is None or velocity.dims != value.dims:
            velocity = value.empty_like()
            velocity.SetFloatValue(0)
        velocity = self._velocities[parameter] = _like(value, velocity)
        return velocity


def _like(value: Raw, other: Raw) -> Raw:
    """`other` with the device, type and layout of `value`."""
    if other.backend is value.backend and other.dtype == value.dtype:
        return other.with_strides(value.strides)
    converted = empty(value.backend, value.dims, value.dtype, value.strides)
    converted.CopyData(other)
    return converted
