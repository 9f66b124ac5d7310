"""Operators that change a shape and no value."""

import math
from collections.abc import Sequence

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_shape
from singa.autograd import checks
from singa.autograd.operator import Builtin
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.tensor import Tensor


class _Reshaping(Builtin):
    def new_shape(self, x: Raw) -> Shape:
        raise NotImplementedError

    def forward(self, x: Raw) -> Raw:
        self.input_shape = x.dims
        return x.reshaped(self.new_shape(x))

    def backward(self, dy: Raw) -> Raw:
        return dy.reshaped(self.input_shape)


class Reshape(_Reshaping):
    """A length of 0 keeps that of the input, and one of -1 is inferred."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def new_shape(self, x: Raw) -> Shape:
        dims = [x.dims[i] if n == 0 and i < len(x.dims) else n for i, n in enumerate(self.shape)]
        if dims.count(-1) == 1 and (others := -math.prod(dims)) > 0:
            dims[dims.index(-1)] = x.size // others
        if min(dims, default=0) < 0 or math.prod(dims) != x.size:
            raise ArgumentError(f"reshape: {x.dims} cannot become {self.shape}")
        return checked_shape(dims)


class Flatten(_Reshaping):
    """A matrix whose rows are the axes before `axis`."""

    def __init__(self, axis: int = 1) -> None:
        super().__init__()
        self.axis = axis

    def new_shape(self, x: Raw) -> Shape:
        axis = checks.axis_of("flatten", self.axis, x, len(x.dims) + 1)
        return math.prod(x.dims[:axis]), math.prod(x.dims[axis:])


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Reshape(shape)(x)[0]


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return Flatten(axis)(x)[0]
