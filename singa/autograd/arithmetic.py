"""Functions of several tensors, element by element. All broadcast as in NumPy."""

import functools
from typing import Any, ClassVar

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.operator import Builtin, one_or_tuple
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = [
    "Add", "Div", "Max", "Mean", "Min", "Mul", "Pow", "Sub", "Sum", "add", "add_all", "div", "max",
    "mean", "min", "mul", "pow", "sub", "sum",
]  # fmt: skip


class Binary(Builtin):
    """Subclasses give the gradient of each operand as if it had not been broadcast."""

    ufunc: ClassVar[str]
    is_linear: ClassVar = False
    """If so, its gradients do not depend on the operands, which are not kept."""

    def partial(self, index: int, dy: Raw) -> Raw:
        raise NotImplementedError

    def forward(self, a: Raw, b: Raw) -> Raw:
        self.shapes = a.dims, b.dims
        if a.dims != b.dims:
            checks.broadcast(self.what, a.dims, b.dims)
        if not self.is_linear:
            self.save(a, b)
        return self.value(a, b)

    def value(self, a: Raw, b: Raw) -> Raw:
        return combine(self.ufunc, a, b)

    def backward(self, dy: Raw) -> tuple[Raw | None, Raw | None]:
        dy = self.checked(dy)
        sum_to, (a_dims, b_dims) = dy.backend.sum_to, self.shapes
        return (
            sum_to(self.partial(0, dy), a_dims) if self.wants(0) else None,
            sum_to(self.partial(1, dy), b_dims) if self.wants(1) else None,
        )


class Add(Binary):
    what, ufunc, is_linear = "add", "add", True

    def partial(self, index: int, dy: Raw) -> Raw:
        return self.unshared(dy)


class Sub(Binary):
    what, ufunc, is_linear = "sub", "subtract", True

    def partial(self, index: int, dy: Raw) -> Raw:
        return combine("multiply", dy, -1) if index else self.unshared(dy)


class Mul(Binary):
    what, ufunc, is_product = "mul", "multiply", True

    def partial(self, index: int, dy: Raw) -> Raw:
        return combine("multiply", dy, self.saved[1 - index])


class Div(Binary):
    what, ufunc = "div", "divide"

    def partial(self, index: int, dy: Raw) -> Raw:
        a, b = self.saved
        if index == 0:
            return combine("divide", dy, b)
        return dy.backend.evaluate(lambda xp, dy, a, b: -a * xp.power(b, -2) * dy, dy, a, b)


class Pow(Binary):
    what, ufunc = "pow", "power"

    def partial(self, index: int, dy: Raw) -> Raw:
        # Where the power is constant, the formulas would multiply zero by infinity.
        def of_base(xp: Any, dy: Any, a: Any, b: Any) -> Any:
            return xp.where(b == 0, 0, b * xp.power(a, b - 1)) * dy

        def of_exponent(xp: Any, dy: Any, a: Any, b: Any) -> Any:
            return xp.where((a == 0) & (b >= 0), 0, xp.power(a, b) * xp.log(a)) * dy

        return dy.backend.evaluate(of_exponent if index else of_base, dy, *self.saved)


class _Fold(Builtin):
    """Across one or more arguments; not a reduction along an axis."""

    ufunc: ClassVar[str]

    def forward(self, *xs: Raw) -> Raw:
        if not xs:
            raise ArgumentError(f"{self.what}: expected one tensor or more")
        self.shapes = [x.dims for x in xs]
        checks.broadcast(self.what, *self.shapes)
        if len(xs) == 1:
            return xs[0].Clone()
        return functools.reduce(functools.partial(combine, self.ufunc), xs)


class Sum(_Fold):
    what, ufunc = "sum", "add"

    def backward(self, dy: Raw) -> Raw | tuple[Raw, ...]:
        dy = self.checked(dy)
        return one_or_tuple([dy.backend.sum_to(self.unshared(dy), dims) for dims in self.shapes])


class Mean(Sum):
    what = "mean"

    def forward(self, *xs: Raw) -> Raw:
        return combine("divide", super().forward(*xs), len(xs))

    def backward(self, dy: Raw) -> Raw | tuple[Raw, ...]:
        return super().backward(combine("divide", self.checked(dy), len(self.shapes)))


class _Extremum(_Fold):
    """Of arguments that tie, the earliest gets the gradient."""

    def forward(self, *xs: Raw) -> Raw:
        y = super().forward(*xs)
        self.save(y, *xs)
        return y

    def backward(self, dy: Raw) -> Raw | tuple[Raw, ...]:
        unclaimed, (y, *xs) = self.checked(dy), self.saved
        backend, dxs = unclaimed.backend, []
        for x in xs:
            operands = unclaimed, x, y
            dx = backend.evaluate(lambda xp, dy, x, y: xp.where(x == y, dy, 0), *operands)
            unclaimed = backend.evaluate(lambda xp, dy, x, y: xp.where(x == y, 0, dy), *operands)
            dxs.append(backend.sum_to(dx, x.dims))
        return one_or_tuple(dxs)


class Max(_Extremum):
    what, ufunc = "max", "maximum"


class Min(_Extremum):
    what, ufunc = "min", "minimum"


def add(a: Tensor, b: Tensor) -> Tensor:
    return Add()(a, b)[0]


def sub(a: Tensor, b: Tensor) -> Tensor:
    return Sub()(a, b)[0]


def mul(x: Tensor, y: Tensor) -> Tensor:
    return Mul()(x, y)[0]


def div(a: Tensor, b: Tensor) -> Tensor:
    return Div()(a, b)[0]


def pow(a: Tensor, b: Tensor) -> Tensor:
    return Pow()(a, b)[0]


def sum(*xs: Tensor) -> Tensor:
    return Sum()(*xs)[0]


def mean(*xs: Tensor) -> Tensor:
    return Mean()(*xs)[0]


def max(*xs: Tensor) -> Tensor:
    return Max()(*xs)[0]


def min(*xs: Tensor) -> Tensor:
    return Min()(*xs)[0]


add_all = sum
