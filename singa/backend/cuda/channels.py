"""Batch norm and biases on a GPU, in the kernels of channels.cu."""

from singa._core import channels
from singa._core.recipes import Affine, Norm
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import tunable
from singa.backend.cuda import grids
from singa.backend.cuda.elementwise import CudaElements
from singa.backend.settings import OutPair


class CudaChannels(CudaElements):
    def add_bias(self, x: Raw, bias: Raw) -> Raw:
        if not tunable(x, bias):
            return super().add_bias(x, bias)
        return channels.affine(Affine(x, None, bias))

    def channel_sum(self, x: Raw, out: Raw | None = None) -> Raw:
        if not tunable(x):
            return super().channel_sum(x, out)
        return channels.bias_grad(x, out)

    def channel_moments(self, x: Raw) -> tuple[Raw, Raw]:
        if not tunable(x):
            return super().channel_moments(x)
        return channels.moments(x, None, None, 0)

    def tracked_moments(
        self, x: Raw, running_mean: Raw, running_var: Raw, momentum: float
    ) -> tuple[Raw, Raw]:
        if not tunable(x, running_mean, running_var):
            return super().tracked_moments(x, running_mean, running_var, momentum)
        return channels.moments(x, running_mean, running_var, momentum)

    def track(self, running: Raw, batch: Raw, keep: float, gain: float) -> None:
        if not tunable(running, batch):
            return super().track(running, batch, keep, gain)
        self.kernels.blend(grids.packs(running), running, batch, running.size, keep, gain)

    def batch_norm(
        self, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
    ) -> Raw:
        if not tunable(x, mean, variance, scale, bias):
            return super().batch_norm(x, mean, variance, scale, bias, epsilon)
        return channels.affine(Affine(x, Norm(mean, variance, scale, epsilon), bias))

    def batch_norm_grad(
        self, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
        out: OutPair = (None, None),
    ) -> tuple[Raw, Raw, Raw]:  # fmt: skip
        if not tunable(dy, x, mean, variance, scale):
            return super().batch_norm_grad(dy, x, mean, variance, scale, epsilon, out)
        return channels.norm_grad(dy, x, Norm(mean, variance, scale, epsilon), out)
