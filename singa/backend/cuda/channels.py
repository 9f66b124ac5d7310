"""Batch norm and biases on a GPU, in the kernels of channels.cu."""

from singa._core import channels
from singa._core.recipes import Affine, Norm
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import tunable
from singa.backend.array import ArrayBackend
from singa.backend.cuda import grids
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import OutPair


def add_bias(gpu: CupyBackend, x: Raw, bias: Raw) -> Raw:
    if not tunable(x, bias):
        return ArrayBackend.add_bias(gpu, x, bias)
    return channels.affine(Affine(x, None, bias))


def channel_sum(gpu: CupyBackend, x: Raw, out: Raw | None = None) -> Raw:
    if not tunable(x):
        return ArrayBackend.channel_sum(gpu, x, out)
    return channels.bias_grad(x, out)


def channel_moments(gpu: CupyBackend, x: Raw) -> tuple[Raw, Raw]:
    if not tunable(x):
        return ArrayBackend.channel_moments(gpu, x)
    return channels.moments(x, None, None, 0)


def tracked_moments(
    gpu: CupyBackend, x: Raw, running_mean: Raw, running_var: Raw, momentum: float
) -> tuple[Raw, Raw]:
    if not tunable(x, running_mean, running_var):
        return ArrayBackend.tracked_moments(gpu, x, running_mean, running_var, momentum)
    return channels.moments(x, running_mean, running_var, momentum)


def track(gpu: CupyBackend, running: Raw, batch: Raw, keep: float, gain: float) -> None:
    if not tunable(running, batch):
        return ArrayBackend.track(gpu, running, batch, keep, gain)
    gpu.kernels.blend(grids.packs(running), running, batch, running.size, keep, gain)


def batch_norm(
    gpu: CupyBackend, x: Raw, mean: Raw, variance: Raw, scale: Raw, bias: Raw, epsilon: float
) -> Raw:
    if not tunable(x, mean, variance, scale, bias):
        return ArrayBackend.batch_norm(gpu, x, mean, variance, scale, bias, epsilon)
    return channels.affine(Affine(x, Norm(mean, variance, scale, epsilon), bias))


def batch_norm_grad(
    gpu: CupyBackend, dy: Raw, x: Raw, mean: Raw, variance: Raw, scale: Raw, epsilon: float,
    out: OutPair = (None, None),
) -> tuple[Raw, Raw, Raw]:  # fmt: skip
    if not tunable(dy, x, mean, variance, scale):
        return ArrayBackend.batch_norm_grad(gpu, dy, x, mean, variance, scale, epsilon, out)
    return channels.norm_grad(dy, x, Norm(mean, variance, scale, epsilon), out)
