"""Batch normalization."""

from singa._core.tensor import Tensor as Raw
from singa.autograd import checks
from singa.autograd.operator import Builtin, Mode, bring_together

EPSILON = 1e-5


class BatchNorm(Builtin):
    """In training it moves the running statistics towards the batch's, by `momentum`."""

    def __init__(self, running_mean: Raw, running_var: Raw, momentum: float) -> None:
        super().__init__()
        self.running_mean = running_mean
        self.running_var = running_var
        self.momentum = momentum

    def forward(self, x: Raw, scale: Raw, bias: Raw) -> Raw:
        mean, variance = self.running_mean, self.running_var
        checks.rank("batch norm", "input", x, 2, 4)
        checks.same_floats("batch norm", x, scale, bias)
        roles = {"scale": scale, "bias": bias, "running mean": mean, "running variance": variance}
        for role, values in roles.items():
            checks.one_per_channel("batch norm", f"{role} for {x.dims}", values, x.dims[1])
        bring_together("batch norm", x, scale, bias, mean, variance)
        if Mode.training:
            mean, variance = x.backend.channel_moments(x)
            count = x.size // x.dims[1]
            self._track(self.running_mean, mean, 1)
            self._track(self.running_var, variance, count / max(count - 1, 1))
        self.save(x, mean, variance, scale)
        return x.backend.batch_norm(x, mean, variance, scale, bias, EPSILON)

    def _track(self, running: Raw, batch: Raw, correction: float) -> None:
        running.backend.track(running, batch, 1 - self.momentum, self.momentum * correction)

    def backward(self, dy: Raw) -> tuple[Raw, Raw, Raw]:
        x, mean, variance, scale = self.saved
        checks.gradient_of("batch norm", dy, x.dims, x)
        return dy.backend.batch_norm_grad(dy, x, mean, variance, scale, EPSILON)
