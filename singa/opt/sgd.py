"""Stochastic gradient descent."""

from collections import defaultdict
from collections.abc import Sequence

from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend
from singa.backend.updates import SgdSettings, SgdUpdate
from singa.errors import ArgumentError
from singa.opt.base import Optimizer, check_float, check_pair, like
from singa.opt.schedules import Scheduled, Setting
from singa.tensor import Tensor, float32


class SGD(Optimizer):
    """One pass, in place, over all the parameters of a step:

    g += weight_decay * p;  v = momentum * v + (1 - dampening) * g;
    p -= lr * (g + momentum * v if nesterov else v), or lr * g without momentum.
    """

    momentum = Scheduled(least=0)
    dampening = Scheduled()
    weight_decay = Scheduled(least=0)
    state_names = ("moments",)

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
        self.momentum, self.dampening, self.weight_decay = momentum, dampening, weight_decay
        if nesterov and (self.momentum.init_value == 0 or self.dampening.init_value != 0):
            raise ArgumentError("SGD: nesterov needs a momentum and no dampening")
        self.nesterov = nesterov
        self.moments: dict[str, Tensor] = {}

    @property
    def nesterov(self) -> bool:
        return bool(self.default_config["nesterov"])

    @nesterov.setter
    def nesterov(self, nesterov: bool) -> None:
        self.default_config["nesterov"] = nesterov

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        check_pair(param_value, param_grad)
        self.name_of(param_value, param_name)
        self._descend([(param_value, param_grad.data)], 1.0)

    def update_all(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float = 1.0) -> None:
        if type(self).apply is SGD.apply and type(self).update is SGD.update:
            self._descend(pairs, grad_scale)
        else:  # A subclass expects to see each parameter.
            super().update_all(pairs, grad_scale)

    def _descend(self, pairs: Sequence[tuple[Tensor, Raw]], grad_scale: float) -> None:
        usual = self._settings(None, grad_scale)
        passes: dict[tuple[ArrayBackend, SgdSettings], list[SgdUpdate]] = defaultdict(list)
        for parameter, gradient in pairs:
            check_float(parameter)
            self.name_of(parameter)
            value, own = parameter.data, parameter in self._configs
            settings = self._settings(parameter, grad_scale) if own else usual
            moment = (
                self._state(self.moments, parameter, value.dtype) if settings.momentum else None
            )
            update = SgdUpdate(value, like(value, gradient, value.dtype), moment)
            passes[value.backend, settings].append(update)
        for (backend, settings), updates in passes.items():
            backend.updates.sgd(updates, settings)

    def _settings(self, parameter: Tensor | None, grad_scale: float) -> SgdSettings:
        lr, momentum, dampening, weight_decay, nesterov = (
            self.setting(name, parameter) for name in SgdSettings._fields[:5]
        )
        return SgdSettings(lr, momentum, dampening, weight_decay, bool(nesterov), grad_scale)
