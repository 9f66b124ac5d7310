"""Sums and products."""

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd import checks
from singa.autograd.operator import Builtin
from singa.errors import ArgumentError
from singa.tensor import Tensor


class Add(Builtin):
    def forward(self, a: Raw, b: Raw) -> Raw:
        self.shapes = a.dims, b.dims
        return combine("add", a, b)

    def backward(self, dy: Raw) -> list[Raw | None]:
        return [
            dy.backend.sum_to(dy, dims) if self.wants(index) else None
            for index, dims in enumerate(self.shapes)
        ]


class Mul(Builtin):
    def forward(self, a: Raw, b: Raw) -> Raw:
        self.save(a, b)
        return combine("multiply", a, b)

    def backward(self, dy: Raw) -> tuple[Raw | None, Raw | None]:
        (a, b), sum_to = self.saved, dy.backend.sum_to
        return (
            sum_to(combine("multiply", dy, b), a.dims) if self.wants(0) else None,
            sum_to(combine("multiply", dy, a), b.dims) if self.wants(1) else None,
        )


class Matmul(Builtin):
    def forward(self, x: Raw, w: Raw) -> Raw:
        checks.rank("matmul", "left factor", x, 2, 3, 4)
        checks.rank("matmul", "right factor", w, 2, 3, 4)
        checks.same_floats("matmul", x, w)
        if x.dims[-1] != w.dims[-2]:
            raise ArgumentError(
                f"matmul: {x.dims} has {x.dims[-1]} columns but {w.dims} has {w.dims[-2]} rows"
            )
        if len(x.dims) > 2 and len(w.dims) > 2:
            try:
                np.broadcast_shapes(x.dims[:-2], w.dims[:-2])
            except ValueError:
                raise ArgumentError(
                    f"matmul: the leading axes of {x.dims} and {w.dims} do not broadcast"
                ) from None
        self.save(x, w)
        y = x.backend.matmul(x, w)
        self.output_shape = y.dims
        return y

    def backward(self, dy: Raw) -> tuple[Raw | None, Raw | None]:
        (x, w), backend = self.saved, dy.backend
        checks.gradient_of("matmul", dy, self.output_shape, x)
        dx = dw = None
        if self.wants(0):
            dx = backend.sum_to(backend.matmul(dy, _transposed(w), self.destination(0)), x.dims)
        if self.wants(1):
            dw = backend.sum_to(backend.matmul(_transposed(x), dy, self.destination(1)), w.dims)
        return dx, dw


def _transposed(matrices: Raw) -> Raw:
    return matrices.permuted((*range(len(matrices.dims) - 2), -1, -2))


class AddBias(Builtin):
    """Adds `b` to every row of a matrix, or with `axis=1` to every column."""

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        if axis not in (0, 1):
            raise ArgumentError(f"add_bias: axis must be 0 or 1, not {axis!r}")
        self.axis = axis

    def forward(self, x: Raw, b: Raw) -> Raw:
        checks.rank("add_bias", "input", x, 2)
        checks.same_floats("add_bias", x, b)
        checks.one_per_channel("add_bias", f"bias for {x.dims}", b, x.dims[1 - self.axis])
        self.bias_shape = b.dims
        if self.axis:
            return x.backend.add_bias(x.permuted(), b).permuted().reshaped(x.dims)
        return x.backend.add_bias(x, b)

    def backward(self, dy: Raw) -> tuple[Raw, Raw | None]:
        if not self.wants(1):
            return dy, None
        db = dy.backend.channel_sum(dy.permuted() if self.axis else dy, self.destination(1))
        return dy, db if db.dims == self.bias_shape else db.reshaped(self.bias_shape)


def add(a: Tensor, b: Tensor) -> Tensor:
    return Add()(a, b)[0]


def mul(x: Tensor, y: Tensor) -> Tensor:
    return Mul()(x, y)[0]


def matmul(x: Tensor, w: Tensor) -> Tensor:
    return Matmul()(x, w)[0]


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    return AddBias(axis)(x, b)[0]
