"""Products, reductions and normalizations."""

import math
from collections.abc import Callable

import numpy as np

from singa import autograd
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.normalization import EPSILON, BatchNorm, HeldBatchNorm
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import Numbers, Wanted, axes_in, axis_in, imports
from singa.sonnx.operators import BatchNormWithEpsilon
from singa.sonnx.values import Value, constant_tensor, reshaped
from singa.tensor import Tensor, float32, int32


@imports("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """As NumPy's, where a vector is a row on the left and a column on the right."""
    left = a.tensor if len(a.shape) > 1 else reshaped(a.tensor, (1, *a.shape))
    right = b.tensor if len(b.shape) > 1 else reshaped(b.tensor, (*b.shape, 1))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = stack + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ())
    if len(stack) > 2:  # More than our matmul takes.
        left, right = (
            reshaped(
                autograd.expand(each, stack + each.shape[-2:]), (math.prod(stack), *each.shape[-2:])
            )
            for each in (left, right)
        )
    return a.shaped(shape, _product(left, right))


def _product(a: Tensor, b: Tensor) -> Tensor:
    suits_the_kernels = a.dtype != int32 and a.size() and b.size()
    if suits_the_kernels or a.shape[-1] != b.shape[-2]:
        return autograd.matmul(a, b)
    terms = autograd.mul(autograd.unsqueeze(a, -1), autograd.unsqueeze(b, -3))
    return autograd.reduce_sum(terms, [-2], keepdims=0)


@imports("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 1,
) -> Value:
    addend = c.tensor if c and beta else None
    if len(b.shape) != 2 or not a.shape:
        raise ArgumentError("B must be a matrix, and A at least a vector")
    rank = len(a.shape)
    if rank == 2 and a.tensor.dtype != int32 and a.tensor.size() and b.tensor.size():
        return a.with_tensor(autograd.gemm(a.tensor, b.tensor, addend, alpha, beta, transA, transB))
    if transA and rank > 1:
        a = a.with_tensor(autograd.transpose(a.tensor, (*range(rank - 2), -1, -2)))
    product = matmul(a, b.with_tensor(autograd.transpose(b.tensor, None)) if transB else b)
    y = _scaled(product.tensor, alpha)
    return a.shaped(product.shape, y if addend is None else autograd.add(y, _scaled(addend, beta)))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else autograd.mul(x, constant_tensor(factor, x.device, float32))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Value]:
    def reduce(
        x: Value, *, keepdims: int, axes: Numbers = None, noop_with_empty_axes: int = 0
    ) -> Value:
        rank = len(x.shape)
        axes = axes_in(rank, axes) or (() if noop_with_empty_axes else tuple(range(rank)))
        if not axes:
            return x
        is_scalar = len(axes) == rank and not keepdims
        return Value.of(function(x.tensor, axes, keepdims), x.dtype, is_scalar)

    return reduce


imports("ReduceSum")(_reduction(autograd.reduce_sum))
imports("ReduceMean")(_reduction(autograd.reduce_mean))


@imports("Softmax")
def softmax(x: Value, *, axis: int, opset: int) -> Value:
    """Before opset 13 it spans all the axes from `axis` on, as `autograd.softmax` does."""
    last = len(x.shape) - 1
    axis = axis_in(last + 1, axis)
    if opset < 13 or axis == last:
        return x.with_tensor(autograd.softmax(x.tensor, axis))
    swap = [{axis: last, last: axis}.get(each, each) for each in range(last + 1)]
    y = autograd.softmax(autograd.transpose(x.tensor, swap), last)
    return x.with_tensor(autograd.transpose(y, swap))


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
    operator = _normalization(running[0], running[1], momentum, epsilon, frozen)
    vectors = (reshaped(each.tensor, (each.tensor.size(),)) for each in (scale, bias))
    return [x.shaped(x.shape, operator(images, *vectors)[0]), *reported]


def _normalization(
    mean: Raw, variance: Raw, momentum: float, epsilon: float, frozen: bool
) -> BatchNorm:
    """ONNX's momentum is the weight of the old statistics, and ours that of the batch's."""
    is_usual = np.float32(epsilon) == np.float32(EPSILON)
    if frozen and autograd.training:
        return HeldBatchNorm(
            mean, variance if is_usual else combine("add", variance, epsilon - EPSILON)
        )
    if is_usual:
        return BatchNorm(mean, variance, 1 - momentum)
    return BatchNormWithEpsilon(mean, variance, 1 - momentum, epsilon)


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
