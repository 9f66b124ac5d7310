"""Stochastic gradient descent."""

from singa.backend.updates import Rule
from singa.errors import ArgumentError
from singa.opt.fused import FusedOptimizer, Moments
from singa.opt.schedules import Scheduled, Setting
from singa.tensor import Tensor, float32


class SGD(FusedOptimizer):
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
        *,
        clip_norm: float | None = None,
        params: object = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(
            lr, dtype, clip_norm=clip_norm, params=params, skip_nonfinite=skip_nonfinite
        )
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

    def _rule(self, parameter: Tensor) -> Rule:
        return Rule(
            self.setting("lr", parameter),
            self.setting("weight_decay", parameter),
            first_keep=self.setting("momentum", parameter),
            first_gain=1 - self.setting("dampening", parameter),
            nesterov=self.setting("nesterov", parameter),
        )

    def _moments(self, rule: Rule) -> Moments:
        return self.moments if rule.first_keep else None, None

    def shape_of_step(self) -> tuple[bool, ...]:
        one_of_each = {id(config): parameter for parameter, config in self._configs.items()}
        momenta = (self.setting("momentum", each) for each in (None, *one_of_each.values()))
        return *super().shape_of_step(), *map(bool, momenta)
