"""Losses. Each is a mean over the rows, of shape (1,). Targets get no gradient."""

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd import checks
from singa.autograd.operator import Operator, bring_together
from singa.errors import ArgumentError
from singa.tensor import Tensor, unwrap


class _Loss(Operator):
    """The gradient is computed with the value, so the target may be refilled at once."""

    what: str

    def __init__(self, t: Tensor | Raw) -> None:
        super().__init__()
        self.t: Raw = unwrap(t)
        if not isinstance(self.t, Raw):
            raise ArgumentError(f"{self.what}: the target must be a Tensor, not {type(t).__name__}")

    def loss_and_gradient(self, x: Raw) -> tuple[Raw, Raw]:
        raise NotImplementedError

    def forward(self, x: Raw) -> Raw:
        checks.rank(self.what, "input", x, 2)
        checks.same_floats(self.what, x)
        bring_together(self.what, x, self.t)
        loss, dx = self.loss_and_gradient(x)
        self.save(dx)
        return loss

    def backward(self, dy: Raw | float = 1.0) -> Raw:
        dx: Raw = self.saved[0]
        # The engine writes to no gradient that it is handed, but a program that asks by hand may.
        return dx if self.requests is not None and dy == 1.0 else combine("multiply", dx, dy)


class SoftMaxCrossEntropy(_Loss):
    """`t` holds a class per row, or rows of weights, each of which is divided by its sum."""

    what = "softmax_cross_entropy"

    def loss_and_gradient(self, x: Raw) -> tuple[Raw, Raw]:
        rows = x.dims[0]
        if self.t.dims not in ((rows,), (rows, 1), (1, rows), x.dims):
            raise ArgumentError(
                f"{self.what}: for an input {x.dims} the target must be ({rows},) class indices"
                f" or {x.dims} weights, not {self.t.dims}"
            )
        return x.backend.softmax_cross_entropy(x, self.t)


class CrossEntropy(_Loss):
    """The input holds probabilities, and `t` their weights."""

    what = "cross_entropy"

    def loss_and_gradient(self, x: Raw) -> tuple[Raw, Raw]:
        if self.t.dims != x.dims:
            raise ArgumentError(f"{self.what}: the input is {x.dims} but the target {self.t.dims}")
        return x.backend.cross_entropy(x, self.t)


def softmax_cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    return SoftMaxCrossEntropy(t)(x)[0]


def cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    return CrossEntropy(t)(x)[0]
