"""Optimizers that scale each element's step by the sizes of its past gradients."""

from typing import Any

import numpy as np

from singa.opt.base import Optimizer, check_pair, like
from singa.opt.schedules import Scheduled, Setting
from singa.tensor import Tensor, float32


class _Adaptive(Optimizer):
    """The states and the arithmetic are float32: float16 would lose squares and epsilon."""

    epsilon = Scheduled(least=0)
    weight_decay = Scheduled(least=0)

    def __init__(self, lr: Setting, epsilon: Setting, weight_decay: Setting) -> None:
        super().__init__(lr)
        self.epsilon, self.weight_decay = epsilon, weight_decay

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        """Advance the states, which are arrays, and return the step for a rate of 1."""
        raise NotImplementedError

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        check_pair(param_value, param_grad)
        self.name_of(param_value, param_name)
        value = param_value.data
        states = [self._state(getattr(self, n), param_value, float32) for n in self.state_names]
        gradient, weights = like(value, param_grad.data, float32).read(), value.write()
        with np.errstate(all="ignore"):
            if decay := self.setting("weight_decay", param_value):
                gradient = gradient + decay * weights.astype(np.float32, copy=False)
            step = self.direction(param_value, gradient, *(each.write() for each in states))
            weights[...] = weights - self.setting("lr", param_value) * step


def _blend(average: Any, keep: float, newest: Any) -> None:
    average *= keep
    average += (1 - keep) * newest


class RMSProp(_Adaptive):
    """r = rho * r + (1 - rho) * g^2;  p -= lr * g / sqrt(r + epsilon)."""

    rho = Scheduled(least=0)
    state_names = ("running_average",)

    def __init__(
        self,
        lr: Setting = 0.1,
        rho: Setting = 0.9,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
    ) -> None:
        super().__init__(lr, epsilon, weight_decay)
        self.rho = rho
        self.running_average: dict[str, Tensor] = {}

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        (average,), sqrt = states, parameter.data.backend.xp.sqrt
        _blend(average, self.setting("rho", parameter), gradient * gradient)
        return gradient / sqrt(average + self.setting("epsilon", parameter))


class AdaGrad(_Adaptive):
    """h += g^2;  p -= lr * g / sqrt(h + epsilon)."""

    state_names = ("history",)

    def __init__(
        self, lr: Setting = 0.1, epsilon: Setting = 1e-8, weight_decay: Setting = 0
    ) -> None:
        super().__init__(lr, epsilon, weight_decay)
        self.history: dict[str, Tensor] = {}

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        (history,), sqrt = states, parameter.data.backend.xp.sqrt
        history += gradient * gradient
        return gradient / sqrt(history + self.setting("epsilon", parameter))


class Adam(_Adaptive):
    """Kingma and Ba's, with the weight decay added to the gradient."""

    beta_1 = Scheduled(least=0, below=1)
    beta_2 = Scheduled(least=0, below=1)
    state_names = "m", "v"

    def __init__(
        self,
        lr: Setting = 0.1,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
    ) -> None:
        super().__init__(lr, epsilon, weight_decay)
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.m: dict[str, Tensor] = {}
        self.v: dict[str, Tensor] = {}

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        (mean, square), sqrt, steps = states, parameter.data.backend.xp.sqrt, self.iter + 1
        beta_1, beta_2 = self.setting("beta_1", parameter), self.setting("beta_2", parameter)
        _blend(mean, beta_1, gradient)
        _blend(square, beta_2, gradient * gradient)
        spread = sqrt(square / (1 - beta_2**steps)) + self.setting("epsilon", parameter)
        return mean / (1 - beta_1**steps) / spread
