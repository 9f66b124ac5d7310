"""The one piece of SINGA 1.x's optimizers that programs of the autograd era use."""

from typing import NoReturn

from singa import opt
from singa.backend.updates import Rule
from singa.compat import v1
from singa.errors import ArgumentError
from singa.opt.attributes import Checked
from singa.tensor import Tensor

_SUCCESSORS = {
    **{name: f"singa.opt.{name}" for name in ("Optimizer", "RMSProp", "AdaGrad", "Adam")},
    "Nesterov": "singa.opt.SGD with nesterov=True",
    **dict.fromkeys(
        ("Regularizer", "CppRegularizer", "L2Regularizer"), "weight_decay of singa.opt's optimizers"
    ),
    **dict.fromkeys(
        ("Constraint", "CppConstraint", "L2Constraint"),
        "a loop over autograd.backward that scales each gradient before its update",
    ),
}


class _RateInHistory(opt.SGD):
    def _rule(self, parameter: Tensor) -> Rule:
        rule = super()._rule(parameter)
        return rule._replace(lr=1, first_gain=rule.lr) if rule.first_keep else rule


class SGD(Checked):
    """h = momentum * h + lr * (g + weight_decay * p);  p -= h. New programs use `singa.opt.SGD`."""

    lr: float | None
    momentum: float | None
    weight_decay: float | None

    def __init__(
        self,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        regularizer: None = None,
        constraint: None = None,
    ) -> None:
        if regularizer is not None or constraint is not None:
            name = "Regularizer" if regularizer is not None else "Constraint"
            raise ArgumentError(f"optimizer.SGD has no {name.lower()}; use {_SUCCESSORS[name]}")
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self._sgd = _RateInHistory(lr or 0, momentum or 0, weight_decay=weight_decay or 0)

    def apply(
        self, epoch: int, grad: Tensor, value: Tensor, name: str = "", step: int = -1
    ) -> Tensor:
        """The history is kept by tensor, so names need not be unique."""
        if self.lr is None:
            raise ArgumentError("optimizer.SGD: apply needs an lr; set one, or use apply_with_lr")
        return self.apply_with_lr(epoch, self.lr, grad, value, name, step)

    def apply_with_lr(
        self, epoch: int, lr: float, grad: Tensor, value: Tensor, name: str = "", step: int = -1
    ) -> Tensor:
        sgd = self._sgd
        sgd.lr, sgd.momentum, sgd.weight_decay = lr, self.momentum or 0, self.weight_decay or 0
        sgd.update(value, grad)
        return value


def __getattr__(name: str) -> NoReturn:
    raise v1.missing_attribute(__name__, name, _SUCCESSORS)
