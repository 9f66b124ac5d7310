"""Batch normalization, and the norms that work within one example."""

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.autograd.lost_gradients import setting
from singa.autograd.operator import Builtin, bring_together
from singa.backend.settings import OutPair
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "group_norm", "layer_norm", "rms_norm"]

EPSILON = 1e-5


class BatchNorm(Builtin):
    """In training it moves the running statistics towards the batch's, by `momentum`."""

    what = "batch norm"
    epsilon = EPSILON
    is_frozen = False

    def __init__(
        self, running_mean: Raw, running_var: Raw, momentum: float = 0.0, epsilon: float = EPSILON
    ) -> None:
        super().__init__()
        self.running_mean = running_mean
        self.running_var = running_var
        self.momentum = momentum
        self.epsilon = epsilon

    def forward(self, x: Raw, scale: Raw, bias: Raw) -> Raw:
        bring_together(self.what, x, scale, bias, self.running_mean, self.running_var)
        self.trained = not self.is_frozen and mode.trains()
        y, mean, variance = self.normalise(x, scale, bias, self.trained)
        if not (self.trained or self.is_frozen) and mode.keeps():  # A later call may move them.
            mean, variance = mean.Clone(), variance.Clone()
        self.save(x, mean, variance, scale)
        return y

    def normalise(self, x: Raw, scale: Raw, bias: Raw, training: bool) -> tuple[Raw, Raw, Raw]:
        """The result, and the mean and variance that it used. All are on x's device."""
        mean, variance = self.running_mean, self.running_var
        check_channels(x, scale, bias, mean, variance)
        if training:
            mean, variance = x.backend.tracked_moments(x, mean, variance, self.momentum)
        return x.backend.batch_norm(x, mean, variance, scale, bias, self.epsilon), mean, variance

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:
        x, mean, variance, scale = self.saved
        if self.trained:
            out = self.destination(1), self.destination(2)
            return gradients(dy, x, mean, variance, scale, self.epsilon, out)
        # The statistics are constants.
        checks.gradient_of(self.what, dy, x.dims, x)
        dscale = dbias = None
        if self.wants(1) or self.wants(2):
            _, dscale, dbias = gradients(dy, x, mean, variance, scale, self.epsilon)
        no_mean, no_bias = mean.empty_like(), scale.empty_like()
        no_mean.SetFloatValue(0)
        no_bias.SetFloatValue(0)
        dx = dy.backend.batch_norm(dy, no_mean, variance, scale, no_bias, self.epsilon)
        return dx, dscale, dbias


class HeldBatchNorm(BatchNorm):
    """Of a frozen layer. It uses the running statistics in training too, and leaves them."""

    is_frozen = True


def check_channels(x: Raw, scale: Raw, bias: Raw, mean: Raw, variance: Raw) -> None:
    checks.rank("batch norm", "input", x, 2, 4)
    checks.same_floats("batch norm", x, scale, bias)
    checks.same_floats("batch norm", mean, variance)
    dims = x.dims
    checks.one_per_channel("batch norm", "scale", scale, dims[1], dims)
    checks.one_per_channel("batch norm", "bias", bias, dims[1], dims)
    checks.one_per_channel("batch norm", "running mean", mean, dims[1], dims)
    checks.one_per_channel("batch norm", "running variance", variance, dims[1], dims)


def gradients(
    dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
    out: OutPair = (None, None),
) -> tuple[Raw, Raw, Raw]:  # fmt: skip
    """dx, dscale and dbias; the last two in the scale's shape, which may be (1, C, 1, 1)."""
    checks.gradient_of("batch norm", dy, x.dims, x)
    dx, dscale, dbias = dy.backend.batch_norm_grad(dy, x, mean, variance, scale, epsilon, out)
    if dscale.dims != scale.dims:
        dscale, dbias = dscale.reshaped(scale.dims), dbias.reshaped(scale.dims)
    return dx, dscale, dbias


class _NormOfExample(Builtin):
    """Its inputs are x, the scale, and the bias if there is one."""

    def __init__(self, epsilon: float = EPSILON) -> None:
        super().__init__()
        self.epsilon = checked_epsilon(self.what, epsilon)

    def check_parameters(self, x: Raw, axis: int, scale: Raw, bias: Raw | None) -> None:
        checks.rank(self.what, "input", x)
        checks.same_floats(self.what, x, scale, bias)
        for role, each in ("scale", scale), ("bias", bias):
            if each is not None and each.dims != (x.dims[axis],):
                raise ArgumentError(
                    f"{self.what}: for an input {x.dims} the {role} must be ({x.dims[axis]},),"
                    f" not {each.dims}"
                )
        self.inputs = 2 if bias is None else 3

    def destinations(self) -> OutPair:
        return self.destination(1), self.destination(2) if self.inputs == 3 else None


class LayerNorm(_NormOfExample):
    """Along the last axis."""

    what, centred = "layer_norm", True

    def forward(self, x: Raw, scale: Raw, bias: Raw | None = None) -> Raw:
        self.check_parameters(x, -1, scale, bias)
        y, mean, inverse_std = x.backend.layer_norm(x, scale, bias, self.epsilon, self.centred)
        self.save(x, mean, inverse_std, scale)
        return y

    def backward(self, dy: Raw) -> tuple[Raw, ...]:
        dy, (x, mean, inverse_std, scale) = self.checked(dy), self.saved
        found = dy.backend.layer_norm_grad(dy, x, mean, inverse_std, scale, self.destinations())
        return found[: self.inputs]


class RMSNorm(LayerNorm):
    """Layer norm that subtracts no mean."""

    what, centred = "rms_norm", False

    def __init__(self, epsilon: float = 1e-6) -> None:
        super().__init__(epsilon)


class GroupNorm(_NormOfExample):
    """Over each group of neighbouring channels, which are axis 1, and all later axes."""

    what = "group_norm"

    def __init__(self, groups: int, epsilon: float = EPSILON) -> None:
        super().__init__(epsilon)
        self.groups = checks.integer(self.what, "groups", groups)

    def forward(self, x: Raw, scale: Raw, bias: Raw | None = None) -> Raw:
        if len(x.dims) < 2 or self.groups < 1 or x.dims[1] % self.groups:
            raise ArgumentError(
                f"group_norm: {self.groups} groups must divide axis 1 of the input {x.dims}"
            )
        self.check_parameters(x, 1, scale, bias)
        y, mean, inverse_std = x.backend.group_norm(x, self.groups, scale, bias, self.epsilon)
        self.save(x, mean, inverse_std, scale)
        return y

    def backward(self, dy: Raw) -> tuple[Raw, ...]:
        dy, (x, mean, inverse_std, scale) = self.checked(dy), self.saved
        out = self.destinations()
        found = dy.backend.group_norm_grad(dy, x, self.groups, mean, inverse_std, scale, out)
        return found[: self.inputs]


def checked_epsilon(what: str, epsilon: float) -> float:
    if not (number := setting(what, "epsilon", epsilon)) >= 0:
        raise ArgumentError(f"{what}: epsilon must be at least 0, not {epsilon}")
    return number


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = EPSILON
) -> Tensor:
    operator = LayerNorm(epsilon)
    return (operator(x, scale) if bias is None else operator(x, scale, bias))[0]


def rms_norm(x: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    return RMSNorm(epsilon)(x, scale)[0]


def group_norm(
    x: Tensor, groups: int, scale: Tensor, bias: Tensor | None = None, epsilon: float = EPSILON
) -> Tensor:
    operator = GroupNorm(groups, epsilon)
    return (operator(x, scale) if bias is None else operator(x, scale, bias))[0]
