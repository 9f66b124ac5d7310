"""Optimizers that scale each element's step by the sizes of its past gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from singa._core.storage import recording
from singa._core.tensor import Tensor as Raw
from singa.backend.updates import Rule
from singa.errors import ArgumentError
from singa.opt.base import Norms, Pairs, check_float
from singa.opt.fused import FusedOptimizer, Moments, _state
from singa.opt.schedules import Scheduled, Setting
from singa.tensor import Tensor, float32
from singa.tensor.creation import laid_out_like


class _Adaptive(FusedOptimizer):
    epsilon = Scheduled(least=0)
    weight_decay = Scheduled(least=0)

    def _rule(self, parameter: Tensor) -> Rule:
        return Rule(
            self.setting("lr", parameter),
            self.setting("weight_decay", parameter),
            epsilon=self.setting("epsilon", parameter),
        )

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        """Advance the states, which are arrays, and return the step for a rate of 1.

        The fused pass stands for it, unless a subclass overrides this or `setting`.
        """
        raise NotImplementedError

    def _is_customised(self) -> bool:
        direction, setting = (getattr(m, "__func__", m) for m in (self.direction, self.setting))
        return direction not in _FUSED_DIRECTIONS or setting is not FusedOptimizer.setting

    def _descend(self, pairs: Pairs, grad_scale: float, norms: Norms) -> None:
        if not self._is_customised():
            super()._descend(pairs, grad_scale, norms)
            return
        if recorded := recording():
            kind = type(self).__name__
            recorded.fall_back(f"its optimizer, {kind}, takes its steps in Python of its own")
        scales = self._clipping_scales(norms, grad_scale)
        for parameter, gradient in pairs:
            scale = scales[parameter.data.backend].read() if scales else grad_scale
            self._follow_direction(parameter, gradient, scale)

    def _follow_direction(self, parameter: Tensor, given: Raw, scale: Any) -> None:
        check_float(parameter)
        name, value, rule = self.name_of(parameter), parameter.data, self._rule(parameter)
        states = [_state(getattr(self, each), name, value, float32) for each in self.state_names]
        gradient, weights = laid_out_like(value, float32, given).write(), value.write()
        with np.errstate(all="ignore"):
            gradient *= scale
            if rule.weight_decay:
                gradient += rule.weight_decay * weights.astype(np.float32, copy=False)
            step = self.direction(parameter, gradient, *(each.write() for each in states))
            weights[...] = rule.shrink * weights.astype(np.float32, copy=False) - rule.lr * step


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
        *,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(lr, clip_norm=clip_norm, params=params, skip_nonfinite=skip_nonfinite)
        self.epsilon, self.weight_decay = epsilon, weight_decay
        self.rho = rho
        self.running_average: dict[str, Tensor] = {}

    def _rule(self, parameter: Tensor) -> Rule:
        rho = self.setting("rho", parameter)
        return super()._rule(parameter)._replace(second_keep=rho, second_gain=1 - rho)

    def _moments(self, rule: Rule) -> Moments:
        return None, self.running_average

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        (average,), sqrt = states, parameter.data.backend.xp.sqrt
        _blend(average, self.setting("rho", parameter), gradient * gradient)
        return gradient / sqrt(average + self.setting("epsilon", parameter))


class AdaGrad(_Adaptive):
    """h += g^2;  p -= lr * g / sqrt(h + epsilon)."""

    state_names = ("history",)

    def __init__(
        self,
        lr: Setting = 0.1,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(lr, clip_norm=clip_norm, params=params, skip_nonfinite=skip_nonfinite)
        self.epsilon, self.weight_decay = epsilon, weight_decay
        self.history: dict[str, Tensor] = {}

    def _moments(self, rule: Rule) -> Moments:
        return None, self.history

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
        *,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(lr, clip_norm=clip_norm, params=params, skip_nonfinite=skip_nonfinite)
        self.epsilon, self.weight_decay = epsilon, weight_decay
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.m: dict[str, Tensor] = {}
        self.v: dict[str, Tensor] = {}

    def _rule(self, parameter: Tensor) -> Rule:
        beta_1, beta_2 = self.setting("beta_1", parameter), self.setting("beta_2", parameter)
        if not (beta_1 < 1 and beta_2 < 1):  # A schedule may get there.
            raise ArgumentError(
                f"{type(self).__name__}: beta_1={beta_1} and beta_2={beta_2} must be below 1"
            )
        rule, steps = super()._rule(parameter), self.iter + 1
        return rule._replace(
            first_keep=beta_1,
            first_gain=1 - beta_1,
            first_unbias=1 / (1 - beta_1**steps),
            second_keep=beta_2,
            second_gain=1 - beta_2,
            second_unbias=1 / (1 - beta_2**steps),
        )

    def _moments(self, rule: Rule) -> Moments:
        return self.m, self.v

    def shared_settings(self, parameters: Sequence[Tensor]) -> dict[str, float | str]:
        return super().shared_settings(parameters) | {"iter": self.iter}  # It corrects the bias.

    def direction(self, parameter: Tensor, gradient: Any, *states: Any) -> Any:
        (mean, square), sqrt, steps = states, parameter.data.backend.xp.sqrt, self.iter + 1
        beta_1, beta_2 = self.setting("beta_1", parameter), self.setting("beta_2", parameter)
        _blend(mean, beta_1, gradient)
        _blend(square, beta_2, gradient * gradient)
        spread = sqrt(square / (1 - beta_2**steps)) + self.setting("epsilon", parameter)
        return mean / (1 - beta_1**steps) / spread


class AdamW(Adam):
    """Loshchilov and Hutter's: p *= 1 - lr * weight_decay, then Adam's step without decay."""

    def __init__(
        self,
        lr: Setting = 1e-3,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 1e-2,
        *,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(
            lr,
            beta_1,
            beta_2,
            epsilon,
            weight_decay,
            clip_norm=clip_norm,
            params=params,
            skip_nonfinite=skip_nonfinite,
        )

    def _rule(self, parameter: Tensor) -> Rule:
        rule = super()._rule(parameter)
        return rule._replace(weight_decay=0, shrink=1 - rule.lr * rule.weight_decay)


_FUSED_DIRECTIONS = RMSProp.direction, AdaGrad.direction, Adam.direction
