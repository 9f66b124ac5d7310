"""Sums and means along axes."""

import math
from collections.abc import Sequence

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine, from_array
from singa.autograd.operator import Builtin
from singa.ops import checks, elementwise, reduction
from singa.tensor import Tensor

__all__ = ["ReduceMean", "ReduceSum", "reduce_mean", "reduce_sum"]


class ReduceSum(Builtin):
    """No axes means all. The result never has fewer than one axis."""

    what = "reduce_sum"
    reduce = staticmethod(reduction.total)

    def __init__(self, axes: Sequence[int] | None = None, keepdims: int = 1) -> None:
        super().__init__()
        self.axes = None if axes is None else checks.integers(self.what, "axes", axes)
        self.keepdims = keepdims

    def forward(self, x: Raw) -> Raw:
        axes = checks.axes_of(self.what, self.axes or reduction.all_axes(x), x)
        self.input_shape = x.dims
        self.kept_shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.dims))
        y = self.reduce(x, axes)
        return y.reshaped(self.kept_shape) if self.keepdims else y

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy).reshaped(self.kept_shape)
        return dy.backend.broadcast(dy, self.input_shape)


class ReduceMean(ReduceSum):
    what = "reduce_mean"
    reduce = staticmethod(reduction.mean)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return super().backward(combine("divide", dy, math.prod(self.input_shape) / (dy.size or 1)))


class Norm(Builtin):
    """`Tensor.l1` or `Tensor.l2`. At zero, where a bias starts, its gradient is zero."""

    what = "norm"

    def __init__(self, order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Raw) -> Raw:
        self.value = x.L1() if self.order == 1 else x.L2()
        self.save(x)
        return from_array([self.value], x.device(), x.dtype)

    def backward(self, dy: Raw) -> Raw:
        (x,) = self.saved
        if self.order == 1 or not self.value:
            slope = combine("divide", elementwise.apply("sign", x), x.size)
        else:
            slope = combine("divide", x, self.value * x.size**2)
        return combine("multiply", slope, self.checked(dy))


def reduce_sum(x: Tensor, axes: Sequence[int] | None = None, keepdims: int = 1) -> Tensor:
    return ReduceSum(axes, keepdims)(x)[0]


def reduce_mean(x: Tensor, axes: Sequence[int] | None = None, keepdims: int = 1) -> Tensor:
    return ReduceMean(axes, keepdims)(x)[0]
