"""Batch normalization."""

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin, bring_together
from singa.backend.settings import OutPair
from singa.ops import checks

EPSILON = 1e-5


class BatchNorm(Builtin):
    """In training it moves the running statistics towards the batch's, by `momentum`."""

    what = "batch norm"
    epsilon = EPSILON
    is_frozen = False

    def __init__(self, running_mean: Raw, running_var: Raw, momentum: float) -> None:
        super().__init__()
        self.running_mean = running_mean
        self.running_var = running_var
        self.momentum = momentum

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

    def __init__(self, running_mean: Raw, running_var: Raw) -> None:
        super().__init__(running_mean, running_var, momentum=0.0)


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
