"""Operators that change a type, or that make a tensor from the description of one."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_dtype, from_array, kFloat32, kInt
from singa.autograd.lost_gradients import check_constant, setting
from singa.autograd.operator import Builtin, Constant
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = [
    "Cast", "ConstantOfShape", "Identity", "NonZero", "OneHot", "Shape", "cast",
    "constant_of_shape", "identity", "nonzero", "onehot", "shape",
]  # fmt: skip


class Identity(Builtin):
    what, gives_view = "identity", True

    def forward(self, x: Raw) -> Raw:
        return x

    def backward(self, dy: Raw) -> Raw:
        return self.checked(dy)


class Cast(Builtin):
    """The gradient passes between floating types. Integers are constants."""

    what = "cast"

    def __init__(self, to: int) -> None:
        super().__init__()
        self.to = checked_dtype(to)
        self.differentiable = to != kInt

    def forward(self, x: Raw) -> Raw:
        self.input_dtype = x.dtype
        return x.AsType(self.to)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        if not self.differentiable:
            return Raw(dy.dims, dy.device(), self.input_dtype)
        return dy.AsType(self.input_dtype)


class Shape(Constant):
    what = "shape"

    def forward(self, x: Raw) -> Raw:
        return from_array(x.dims, x.device(), kInt)

    def backward(self, dy: Raw) -> list[int]:
        """Not a gradient, and never used as one, but what SINGA returns."""
        return list(dy.dims)


class ConstantOfShape(Constant):
    what = "constant_of_shape"

    def __init__(self, value: float = 0.0) -> None:
        super().__init__()
        self.value = setting(self.what, "value", value)

    def forward(self, x: Raw) -> Raw:
        y = Raw(checks.counts(self.what, "lengths", x.to_array()) or (1,), x.device())
        y.SetFloatValue(self.value)
        return y


class NonZero(Constant):
    """A row for each axis, and a column for each element that is not zero."""

    what = "nonzero"

    def forward(self, x: Raw) -> Raw:
        return from_array(np.array(x.to_array().nonzero()), x.device(), kInt)


class OneHot(Constant):
    """`values` is (off, on). As in ONNX, an index outside the depth turns nothing on."""

    what = "onehot"

    def __init__(self, axis: int, depth: ArrayLike, values: ArrayLike) -> None:
        super().__init__()
        self.axis = checks.integer(self.what, "axis", axis)
        (self.depth,) = checks.counts(
            self.what, "depth", checks.number(self.what, "depth", depth), 1
        )
        check_constant(self.what, "values", values)
        self.values = [float(each) for each in checks.numbers(self.what, "values", values).flat]
        if len(self.values) != 2:
            raise ArgumentError(f"{self.what}: the values must be (off, on), not {self.values}")

    def forward(self, indices: Raw) -> Raw:
        checks.rank(self.what, "indices", indices)
        dims, depth, (off, on) = indices.dims, self.depth, self.values
        if not -len(dims) - 1 <= self.axis <= len(dims):
            raise ArgumentError(f"{self.what}: the result for {dims} has no axis {self.axis}")
        axis = self.axis % (len(dims) + 1)

        def encode(xp: Any, index: Any) -> Any:
            index, classes = xp.trunc(index), xp.arange(depth).reshape(-1, *[1] * len(dims[axis:]))
            return xp.where((index == classes) | (index + depth == classes), on, off)

        spread = indices.reshaped((*dims[:axis], 1, *dims[axis:]))
        return indices.backend.evaluate(encode, spread, dtype=kFloat32)


def identity(x: Tensor) -> Tensor:
    return Identity()(x)[0]


def cast(x: Tensor, to: int) -> Tensor:
    return Cast(to)(x)[0]


def shape(x: Tensor) -> Tensor:
    return Shape()(x)[0]


def constant_of_shape(x: Tensor, value: float = 0) -> Tensor:
    return ConstantOfShape(value)(x)[0]


def nonzero(x: Tensor) -> Tensor:
    return NonZero()(x)[0]


def onehot(axis: int, indices: Tensor, depth: ArrayLike, values: ArrayLike) -> Tensor:
    return OneHot(axis, depth, values)(indices)[0]
