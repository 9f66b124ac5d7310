"""Normalizations."""

import math

import numpy as np

from singa import autograd
from singa.autograd.normalization import BatchNorm, HeldBatchNorm
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import Wanted, axis_in, imports
from singa.sonnx.values import Value, constant_tensor, reshaped
from singa.tensor import Tensor, float32


@imports("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    wanted: Wanted,
    frozen: bool,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    """`autograd.training` decides the mode. In training it updates `mean` and `variance`."""
    if not x.shape:
        raise ArgumentError("the input is a scalar")
    images, batch = x.tensor, x.shape[0]
    if not spatial or len(x.shape) == 1:  # Every cell has statistics of its own.
        images = reshaped(images, (batch, math.prod(x.shape[1:])))
    elif len(x.shape) not in (2, 4):
        images = reshaped(images, (*x.shape[:2], math.prod(x.shape[2:]), 1))
    reported = _statistics(images, mean, variance, momentum) if any(wanted[1:]) else []
    running = [each.tensor.data.reshaped((each.tensor.size(),)) for each in (mean, variance)]
    kind = HeldBatchNorm if frozen and autograd.training else BatchNorm
    # ONNX's momentum is the weight of the old statistics, and ours that of the batch's.
    operator = kind(running[0], running[1], 1 - momentum, epsilon)
    vectors = (reshaped(each.tensor, (each.tensor.size(),)) for each in (scale, bias))
    return [x.shaped(x.shape, operator(images, *vectors)[0]), *reported]


def _statistics(x: Tensor, mean: Value, variance: Value, momentum: float) -> list[Value]:
    """The further outputs: the next running statistics, then those of the batch."""
    if not autograd.training:
        return [each.with_tensor(each.tensor.clone()) for each in (mean, variance) * 2]
    moments = [Tensor(data=each) for each in x.data.backend.channel_moments(x.data)]
    batch = [old.shaped(old.shape, new) for old, new in zip((mean, variance), moments, strict=True)]
    running = [
        old.with_tensor(old.tensor * momentum + new.tensor * (1 - momentum))
        for old, new in zip((mean, variance), batch, strict=True)
    ]
    return running + batch


@imports("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    wanted: Wanted,
) -> list[Value]:
    axis = axis_in(len(x.shape), axis)
    leading, spanned = x.shape[:axis], x.shape[axis:]
    width, given = math.prod(spanned), [each for each in (scale, bias) if each]
    rows = reshaped(x.tensor, (*leading, width))
    if all(each.shape == spanned for each in given):
        vectors = (reshaped(each.tensor, (width,)) for each in given)
        (y,) = autograd.LayerNorm(epsilon)(rows, *vectors)
    else:  # They broadcast.
        ones = constant_tensor(np.ones(width), rows.device, float32)
        y = reshaped(autograd.layer_norm(rows, ones, None, epsilon), x.shape)
        y = autograd.mul(y, scale.tensor)
        y = autograd.add(y, bias.tensor) if bias else y
    if not any(wanted[1:]):
        return [x.shaped(x.shape, y)]
    mean = autograd.reduce_mean(rows, [-1])
    centred = autograd.sub(rows, mean)
    variance = autograd.reduce_mean(autograd.mul(centred, centred), [-1])
    deviation = autograd.sqrt(autograd.add(variance, constant_tensor(epsilon, y.device, float32)))
    kept, dtype = leading + (1,) * len(spanned), np.dtype(np.float32)
    statistics = mean, autograd.reciprocal(deviation)
    return [x.shaped(x.shape, y), *(Value(reshaped(each, kept), dtype) for each in statistics)]


@imports("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    channels = x.shape[axis_in(len(x.shape), 1)]
    y = autograd.group_norm(x.tensor, channels, scale.tensor, bias.tensor, epsilon)
    return x.with_tensor(y)
