"""Batch normalization of a frozen layer."""

from singa._core.tensor import Tensor as Raw
from singa.autograd.normalization import EPSILON, BatchNorm, gradients
from singa.autograd.operator import bring_together
from singa.ops import checks


class HeldBatchNorm(BatchNorm):
    """It uses the running statistics in training too, and leaves them as they are."""

    def __init__(self, running_mean: Raw, running_var: Raw) -> None:
        super().__init__(running_mean, running_var, momentum=0.0)

    def forward(self, x: Raw, scale: Raw, bias: Raw) -> Raw:
        bring_together(self.what, x, scale, bias, self.running_mean, self.running_var)
        y, mean, variance = self.normalise(x, scale, bias, training=False)
        self.save(x, mean, variance, scale)
        return y

    def backward(self, dy: Raw) -> tuple[Raw | None, ...]:  # type: ignore[override]
        x, mean, variance, scale = self.saved
        checks.gradient_of(self.what, dy, x.dims, x)
        dscale = dbias = None
        if self.wants(1) or self.wants(2):
            _, dscale, dbias = gradients(dy, x, mean, variance, scale, EPSILON)
        no_mean, no_bias = mean.empty_like(), scale.empty_like()
        no_mean.SetFloatValue(0)
        no_bias.SetFloatValue(0)
        return dy.backend.batch_norm(dy, no_mean, variance, scale, no_bias, EPSILON), dscale, dbias
