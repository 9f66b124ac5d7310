"""The one piece of SINGA 1.x's optimizers that programs of the autograd era use."""

from typing import NoReturn

from singa import opt
from singa.compat import v1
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


class SGD:
    """Plain gradient descent. New programs use `singa.opt.SGD`."""

    def __init__(self, lr: float) -> None:
        self._sgd = opt.SGD(lr)

    def apply(self, epoch: int, grad: Tensor, value: Tensor, name: str = "") -> Tensor:
        self._sgd.update(value, grad)
        return value


def __getattr__(name: str) -> NoReturn:
    raise v1.missing_attribute(__name__, name, _SUCCESSORS)
