"""The one piece of SINGA 1.x's optimizers that programs of the autograd era use."""

from singa import opt
from singa.tensor import Tensor


class SGD:
    """Plain gradient descent. New programs use `singa.opt.SGD`."""

    def __init__(self, lr: float) -> None:
        self._sgd = opt.SGD(lr)

    def apply(self, epoch: int, grad: Tensor, value: Tensor, name: str = "") -> Tensor:
        self._sgd.update(value, grad)
        return value
