"""Activation functions."""

from singa._core.tensor import Tensor as Raw
from singa.autograd.arithmetic import Binary
from singa.autograd.lost_gradients import setting
from singa.autograd.operator import Builtin
from singa.autograd.pointwise import Pointwise
from singa.ops import checks, reduction
from singa.tensor import Tensor

__all__ = [
    "Elu", "Gelu", "HardSigmoid", "LeakyRelu", "PRelu", "ReLU", "SeLU", "SiLU", "Sigmoid",
    "SoftMax", "SoftPlus", "SoftSign", "elu", "gelu", "hardsigmoid", "leakyrelu", "prelu", "relu",
    "selu", "sigmoid", "silu", "softmax", "softplus", "softsign",
]  # fmt: skip


class ReLU(Builtin):
    what = "relu"

    def forward(self, x: Raw) -> Raw:
        y = x.backend.relu(x)
        self.save(y)
        return y

    def backward(self, dy: Raw) -> Raw:
        (y,) = self.saved
        checks.gradient_of("relu", dy, y.dims, y)
        return dy.backend.relu_grad(dy, y)


class SoftMax(Builtin):
    """Normalises over all the axes from `axis` on, together."""

    what = "softmax"

    def __init__(self, axis: int = 1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Raw) -> Raw:
        y = reduction.softmax(x, self.axis)
        self.save(y)
        return y

    def backward(self, dy: Raw) -> Raw:
        return reduction.softmax_grad(self.checked(dy), self.axis, self.saved[0])


class Sigmoid(Pointwise):
    what = "sigmoid"


class Gelu(Pointwise):
    """x times the chance that a normal variable is below x, exactly or by the tanh formula."""

    what = "gelu"

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = checks.choice(self.what, "approximation", approximate, "none", "tanh")

    @property
    def formula(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"


class SiLU(Pointwise):
    """x * sigmoid(x)."""

    what = "silu"


class SoftPlus(Pointwise):
    what = "softplus"


class SoftSign(Pointwise):
    what = "softsign"


class LeakyRelu(Pointwise):
    what, setting_names = "leakyrelu", ("a",)

    def __init__(self, a: float) -> None:
        super().__init__()
        self.a = setting(self.what, "slope", a)


class Elu(Pointwise):
    what, setting_names = "elu", ("alpha",)

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = setting(self.what, "alpha", alpha)


class SeLU(Pointwise):
    """gamma * elu(x, alpha)."""

    what, setting_names = "selu", ("alpha", "gamma")

    def __init__(self, alpha: float = 1.67326, gamma: float = 1.0507) -> None:
        super().__init__()
        self.alpha = setting(self.what, "alpha", alpha)
        self.gamma = setting(self.what, "gamma", gamma)


class HardSigmoid(Pointwise):
    """alpha * x + gamma, clipped to between 0 and 1."""

    what, setting_names = "hardsigmoid", ("alpha", "gamma")

    def __init__(self, alpha: float = 0.2, gamma: float = 0.5) -> None:
        super().__init__()
        self.alpha = setting(self.what, "alpha", alpha)
        self.gamma = setting(self.what, "gamma", gamma)


class PRelu(Binary):
    """A leaky ReLU whose slope is a tensor. The two broadcast against each other."""

    what = "prelu"

    def value(self, x: Raw, slope: Raw) -> Raw:
        checks.tensors(self.what, x, slope)
        return x.backend.evaluate(lambda xp, x, slope: xp.where(x < 0, slope * x, x), x, slope)

    def partial(self, index: int, dy: Raw) -> Raw:
        (x, slope), evaluate = self.saved, dy.backend.evaluate
        if index:
            return evaluate(lambda xp, dy, x: xp.minimum(x, 0) * dy, dy, x)
        return evaluate(lambda xp, dy, x, slope: xp.where(x < 0, slope * dy, dy), dy, x, slope)


def relu(x: Tensor) -> Tensor:
    return ReLU()(x)[0]


def softmax(x: Tensor, axis: int = 1) -> Tensor:
    return SoftMax(axis)(x)[0]


def sigmoid(x: Tensor) -> Tensor:
    return Sigmoid()(x)[0]


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return Gelu(approximate)(x)[0]


def silu(x: Tensor) -> Tensor:
    return SiLU()(x)[0]


def softplus(x: Tensor) -> Tensor:
    return SoftPlus()(x)[0]


def softsign(x: Tensor) -> Tensor:
    return SoftSign()(x)[0]


def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    return LeakyRelu(a)(x)[0]


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    return Elu(alpha)(x)[0]


def selu(x: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
    return SeLU(alpha, gamma)(x)[0]


def hardsigmoid(x: Tensor, alpha: float = 0.2, gamma: float = 0.5) -> Tensor:
    return HardSigmoid(alpha, gamma)(x)[0]


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return PRelu()(x, slope)[0]
