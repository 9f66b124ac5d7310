"""Products and reductions."""

import string
from collections.abc import Callable

import numpy as np

from singa import autograd
from singa.autograd.linalg import Einsum, Product, spelled_out
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.sonnx.importers.registry import Numbers, axes_in, axis_in, imports
from singa.sonnx.operators import CumSum, LogSoftmax, ReduceL2, ReduceMax, Reduction, SoftMax
from singa.sonnx.values import BOOL, Value, constant_tensor, reshaped
from singa.tensor import Tensor, float32, int32


@imports("MatMul")
def matmul(a: Value, b: Value) -> Value:
    """As NumPy's, where a vector is a row on the left and a column on the right."""
    left = a.tensor if len(a.shape) > 1 else reshaped(a.tensor, (1, *a.shape))
    right = b.tensor if len(b.shape) > 1 else reshaped(b.tensor, (*b.shape, 1))
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = stack + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ())
    return a.shaped(shape, _product(left, right))


def _product(a: Tensor, b: Tensor) -> Tensor:
    suits_the_kernels = a.dtype != int32 and a.size() and b.size()
    if suits_the_kernels or a.shape[-1] != b.shape[-2]:
        # `matmul` takes up to two leading axes.
        return Product()(a, b)[0] if max(a.ndim(), b.ndim()) > 4 else autograd.matmul(a, b)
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
        if not (axes := _reduced_axes(x, axes, noop_with_empty_axes)):
            return x
        is_scalar = len(axes) == len(x.shape) and not keepdims
        return Value.of(function(x.tensor, axes, keepdims), x.dtype, is_scalar)

    return reduce


imports("ReduceSum")(_reduction(autograd.reduce_sum))
imports("ReduceMean")(_reduction(autograd.reduce_mean))


def _without_kept_axes(x: Value, axes: Shape, keepdims: int, y: Tensor) -> Value:
    if keepdims or not axes:
        return x.with_tensor(y)
    return Value.of(autograd.squeeze(y, axes), x.dtype, len(axes) == len(x.shape))


def _reduced_axes(x: Value, axes: Numbers, noop_with_empty_axes: int) -> Shape:
    rank = len(x.shape)
    return axes_in(rank, axes) or (() if noop_with_empty_axes else tuple(range(rank)))


def _over(axes: Shape, operator: type[Reduction], x: Value, of_nothing: float) -> Tensor:
    if x.tensor.size():
        return operator(axes)(x.tensor)[0]
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return constant_tensor(np.full(kept, of_nothing), x.tensor.device, x.tensor.dtype)


@imports("ReduceMax")
def reduce_max(
    x: Value, *, keepdims: int, axes: Numbers = None, noop_with_empty_axes: int = 0
) -> Value:
    if not (axes := _reduced_axes(x, axes, noop_with_empty_axes)):
        return x
    is_whole = x.dtype.kind in "iu"
    lowest = max(np.iinfo(x.dtype).min, -(2**31)) if is_whole else 0 if x.dtype == BOOL else -np.inf
    return _without_kept_axes(x, axes, keepdims, _over(axes, ReduceMax, x, lowest))


@imports("ReduceL2")
def reduce_l2(
    x: Value, *, keepdims: int, axes: Numbers = None, noop_with_empty_axes: int = 0
) -> Value:
    if not (axes := _reduced_axes(x, axes, noop_with_empty_axes)):
        return x.with_tensor(autograd.abs(x.tensor))
    return _without_kept_axes(x, axes, keepdims, _over(axes, ReduceL2, x, 0))


@imports("CumSum")
def cumulative_sum(x: Value, *, axis: Numbers, exclusive: int, reverse: int) -> Value:
    (position,) = axes_in(len(x.shape), axis)
    return x.with_tensor(CumSum(position, bool(exclusive), bool(reverse))(x.tensor)[0])


@imports("Einsum")
def einsum(*xs: Value, equation: str) -> Value:
    """Ours takes two operands, so they join the product one at a time."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(each for each in inputs if each.isalpha() and inputs.count(each) == 1)
        output = "..." * ("..." in inputs) + "".join(once)
    if inputs.count(",") + 1 != len(xs):
        raise ArgumentError(f"the equation {equation!r} is not for {len(xs)} operands")
    unused = [letter for letter in string.ascii_letters if letter not in equation]
    *terms, output = spelled_out(f"{inputs}->{output}", [len(x.shape) for x in xs], unused)
    factors = [(term, x.tensor) for term, x in zip(terms, xs, strict=True)]
    if len(xs) == 1:
        factors.append(("", constant_tensor(1, xs[0].tensor.device, xs[0].tensor.dtype)))
    (term, y), *others = factors
    unit = unused[0]  # A scalar is stored with one axis.
    while others:
        (other, factor), *others = others
        needed = output + "".join(each for each, _ in others)
        kept = "".join(each for each in dict.fromkeys(term + other) if each in needed)
        kept = kept if others else output
        (y,) = Einsum(f"{term or unit},{other or unit}->{kept}")(y, factor)
        term = kept
    return Value.of(y, xs[0].dtype, not output)


def _along(function: Callable[[Tensor], Tensor], x: Value, axis: int) -> Value:
    """Applies along that axis what works along the last."""
    last = len(x.shape) - 1
    if axis == last:
        return x.with_tensor(function(x.tensor))
    swap = [{axis: last, last: axis}.get(each, each) for each in range(last + 1)]
    return x.with_tensor(autograd.transpose(function(autograd.transpose(x.tensor, swap)), swap))


@imports("Softmax")
def softmax(x: Value, *, axis: int, opset: int) -> Value:
    """Before opset 13 it spans all the axes from `axis` on, as `autograd.softmax` does."""
    axis = axis_in(len(x.shape), axis)
    if opset < 13:
        return x.with_tensor(SoftMax(axis)(x.tensor)[0])
    return _along(lambda y: SoftMax(len(x.shape) - 1)(y)[0], x, axis)


@imports("LogSoftmax")
def log_softmax(x: Value, *, axis: int, opset: int) -> Value:
    axis = axis_in(len(x.shape), axis)
    if opset < 13 and axis < len(x.shape) - 1:
        return x.shaped(x.shape, LogSoftmax()(autograd.flatten(x.tensor, axis))[0])
    return _along(lambda y: LogSoftmax()(y)[0], x, axis)
