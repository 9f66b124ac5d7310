"""Batch normalization."""

from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin, Mode, bring_together
from singa.backend.settings import OutPair
from singa.ops import checks

EPSILON = 1e-5


class BatchNorm(Builtin):
    """In training it moves the running statistics towards the batch's, by `momentum`."""

    what = "batch norm"

    def __init__(self, running_mean: Raw, running_var: Raw, momentum: float) -> None:
        super().__init__()
        self.running_mean = running_mean
        self.running_var = running_var
        self.momentum = momentum

    def forward(self, x: Raw, scale: Raw, bias: Raw) -> Raw:
        bring_together(self.what, x, scale, bias, self.running_mean, self.running_var)
        y, mean, variance = self.normalise(x, scale, bias, Mode.training)
        self.save(x, mean, variance, scale)
        return y

    def normalise(self, x: Raw, scale: Raw, bias: Raw, training: bool) -> tuple[Raw, Raw, Raw]:
        """The result, and the mean and variance that it used. All are on x's device."""
        mean, variance = self.running_mean, self.running_var
        check_channels(x, scale, bias, mean, variance)
        if training:
            mean, variance = x.backend.tracked_moments(x, mean, variance, self.momentum)
        return x.backend.batch_norm(x, mean, variance, scale, bias, EPSILON), mean, variance

    def backward(self, dy: Raw) -> tuple[Raw, Raw, Raw]:
        x, mean, variance, scale = self.saved
        out = self.destination(1), self.destination(2)
        return gradients(dy, x, mean, variance, scale, EPSILON, out)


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
