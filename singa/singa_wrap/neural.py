"""The forward and backward steps of layers and losses, on raw tensors.

SINGA has a Cpu and a Gpu form of most. Here either runs on any device.
"""

from typing import Any

from singa._core.tensor import Tensor as Raw
from singa.autograd import normalization
from singa.autograd.handles import (
    BatchNormHandle,
    ConvHandle,
    PoolingHandle,
    _BatchNorm2d,
    _Conv2d,
    _Pooling2d,
)
from singa.autograd.loss import check_classes
from singa.autograd.normalization import EPSILON
from singa.backend.array import LARGEST_LOSS
from singa.backend.settings import Window
from singa.ops import checks, reduction

__all__ = [
    "CpuBatchNormBackwardx", "CpuBatchNormForwardInference", "CpuBatchNormForwardTraining",
    "CpuConvBackwardW", "CpuConvBackwardb", "CpuConvBackwardx", "CpuConvForward",
    "CpuPoolingBackward", "CpuPoolingForward", "CrossEntropyFwd", "CudnnBatchNormHandle",
    "CudnnConvHandle", "CudnnPoolingHandle", "GpuBatchNormBackward", "GpuBatchNormForwardInference",
    "GpuBatchNormForwardTraining", "GpuConvBackwardW", "GpuConvBackwardb", "GpuConvBackwardx",
    "GpuConvForward", "GpuPoolingBackward", "GpuPoolingForward", "ReLU", "ReLUBackward", "SoftMax",
    "SoftMaxBackward", "SoftmaxCrossEntropyBwd",
]  # fmt: skip

_Three = tuple[Raw, Raw, Raw]

# Activations and losses.


def ReLU(x: Raw) -> Raw:
    checks.tensors("ReLU", x)
    return x.backend.relu(x)


def ReLUBackward(dy: Raw, x: Raw) -> Raw:
    checks.tensors("ReLUBackward", dy, x)
    checks.same_shape("ReLUBackward", dy, x)
    return x.backend.relu_grad(dy, x)


SoftMax, SoftMaxBackward = reduction.softmax, reduction.softmax_grad


def _class_weights(what: str, p: Raw, t: Raw) -> Raw:
    checks.tensors(what, p, t)
    checks.same_floats(what, p)
    check_classes(what, p, t)
    return p.backend.class_weights(t, p.dims)


def CrossEntropyFwd(p: Raw, t: Raw) -> Raw:
    """The loss of each row of probabilities."""

    def losses(xp: Any, p: Any, weights: Any) -> Any:
        mass = weights.sum(axis=1)
        total = (weights * xp.minimum(-xp.log(p), LARGEST_LOSS)).sum(axis=1)
        return xp.where(mass == 0, 0, total / mass)

    weights = _class_weights("CrossEntropyFwd", p, t)
    return p.backend.evaluate(losses, p, weights, dtype=p.dtype)


def SoftmaxCrossEntropyBwd(p: Raw, t: Raw) -> Raw:
    """The gradient of the sum of those losses, by the logits whose softmax is p."""

    def gradient(xp: Any, p: Any, weights: Any) -> Any:
        mass = weights.sum(axis=1, keepdims=True)
        return xp.where(mass == 0, 0, p - weights / mass)

    weights = _class_weights("SoftmaxCrossEntropyBwd", p, t)
    return p.backend.evaluate(gradient, p, weights, dtype=p.dtype)


# Convolution.


def CpuConvForward(x: Raw, W: Raw, b: Raw | None, h: ConvHandle) -> Raw:
    """b is ignored unless the handle has a bias term."""
    convolution = _Conv2d(h)
    operands = (x, W, b) if h.bias_term and b is not None else (x, W)
    checks.tensors("conv2d", *operands)
    return convolution.forward(*operands)


def _checked_window(dy: Raw, x: Raw, W: Raw, h: ConvHandle) -> Window:
    convolution = _Conv2d(h)
    checks.tensors("conv2d", dy, x, W)
    checks.gradient_of("conv2d", dy, convolution.check(x, W), x)
    return convolution.window


def CpuConvBackwardx(dy: Raw, W: Raw, x: Raw, h: ConvHandle) -> Raw:
    window = _checked_window(dy, x, W, h)
    return x.backend.conv2d_input_grad(dy, W, x.dims, window)


def CpuConvBackwardW(dy: Raw, x: Raw, W: Raw, h: ConvHandle) -> Raw:
    window = _checked_window(dy, x, W, h)
    return x.backend.conv2d_weight_grad(dy, x, W.dims, window)


def CpuConvBackwardb(dy: Raw, b: Raw, h: ConvHandle) -> Raw:
    checks.tensors("conv2d", dy, b)
    checks.rank("conv2d", "gradient", dy, 4)
    checks.one_per_channel("conv2d", "bias", b, dy.dims[1])
    return dy.backend.channel_sum(dy).reshaped(b.dims)


# Pooling.


def CpuPoolingForward(h: PoolingHandle, x: Raw) -> Raw:
    checks.tensors("pooling", x)
    return _Pooling2d(h).forward(x)


def CpuPoolingBackward(h: PoolingHandle, dy: Raw, x: Raw, y: Raw) -> Raw:
    pooling = _Pooling2d(h)
    checks.tensors("pooling", dy, x)
    checks.gradient_of("pooling", dy, pooling.check(x), x)
    if not pooling.is_max:
        return x.backend.avg_pool_grad(dy, x.dims, pooling.window)
    _, winners = x.backend.max_pool(x, pooling.window)
    return x.backend.max_pool_grad(dy, winners, x.dims, pooling.window)


# Batch norm. What there is one of per channel has the scale's shape.


def CpuBatchNormForwardInference(
    h: BatchNormHandle, x: Raw, scale: Raw, bias: Raw, mean: Raw, var: Raw
) -> Raw:
    checks.tensors("batch norm", x, scale, bias, mean, var)
    return _BatchNorm2d(h, mean, var).normalise(x, scale, bias, training=False)[0]


def CpuBatchNormForwardTraining(
    h: BatchNormHandle, x: Raw, scale: Raw, bias: Raw, run_mean: Raw, run_var: Raw
) -> _Three:
    """y, and the batch's mean and biased variance. It updates the running ones."""
    checks.tensors("batch norm", x, scale, bias, run_mean, run_var)
    y, mean, var = _BatchNorm2d(h, run_mean, run_var).normalise(x, scale, bias, training=True)
    return y, mean.reshaped(scale.dims), var.reshaped(scale.dims)


def CpuBatchNormBackwardx(
    h: BatchNormHandle, y: Raw, dy: Raw, x: Raw, scale: Raw, bias: Raw, mean: Raw, var: Raw
) -> _Three:
    checks.tensors("batch norm", dy, x, scale, bias, mean, var)
    normalization.check_channels(x, scale, bias, mean, var)
    return normalization.gradients(dy, x, mean, var, scale, EPSILON)


def GpuBatchNormForwardTraining(
    h: BatchNormHandle, x: Raw, scale: Raw, bias: Raw, run_mean: Raw, run_var: Raw
) -> _Three:
    """As cuDNN does, it gives the inverse of the standard deviation in place of the variance."""
    y, mean, var = CpuBatchNormForwardTraining(h, x, scale, bias, run_mean, run_var)
    return y, mean, x.backend.evaluate(lambda xp, var: 1 / xp.sqrt(var + EPSILON), var)


def GpuBatchNormBackward(
    h: BatchNormHandle, dy: Raw, x: Raw, scale: Raw, mean: Raw, inv_std: Raw
) -> _Three:
    checks.tensors("batch norm", dy, x, scale, mean, inv_std)
    normalization.check_channels(x, scale, scale, mean, inv_std)
    var = x.backend.evaluate(lambda xp, inv_std: 1 / xp.square(inv_std), inv_std)
    return normalization.gradients(dy, x, mean, var, scale, epsilon=0)


CudnnConvHandle = ConvHandle
CudnnPoolingHandle = PoolingHandle
CudnnBatchNormHandle = BatchNormHandle
GpuConvForward = CpuConvForward
GpuConvBackwardx = CpuConvBackwardx
GpuConvBackwardW = CpuConvBackwardW
GpuConvBackwardb = CpuConvBackwardb
GpuPoolingForward = CpuPoolingForward
GpuPoolingBackward = CpuPoolingBackward
GpuBatchNormForwardInference = CpuBatchNormForwardInference
