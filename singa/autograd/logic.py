"""Comparisons and truth values. They give 1 or 0, which `backward` treats as constants."""

from typing import ClassVar

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import combine
from singa.autograd.operator import Constant
from singa.tensor import Tensor

__all__ = [
    "And", "Equal", "Greater", "Less", "Not", "Or", "Xor", "_and", "_not", "_or", "_xor", "equal",
    "greater", "less",
]  # fmt: skip


class _Comparison(Constant):
    def forward(self, x: Raw, y: Raw) -> Raw:
        return combine(self.what, x, y)


class _Connective(Constant):
    ufunc: ClassVar[str]

    def forward(self, a: Raw, b: Raw) -> Raw:
        return combine(self.ufunc, a, b)


class Less(_Comparison):
    what = "less"


class Greater(_Comparison):
    what = "greater"


class Equal(_Comparison):
    what = "equal"


class And(_Connective):
    what, ufunc = "and", "logical_and"


class Or(_Connective):
    what, ufunc = "or", "logical_or"


class Xor(_Connective):
    what, ufunc = "xor", "logical_xor"


class Not(Constant):
    what = "not"

    def forward(self, x: Raw) -> Raw:
        return x.backend.evaluate(lambda xp, x: x == 0, x)


def less(x: Tensor, y: Tensor) -> Tensor:
    return Less()(x, y)[0]


def greater(x: Tensor, y: Tensor) -> Tensor:
    return Greater()(x, y)[0]


def equal(x: Tensor, y: Tensor) -> Tensor:
    return Equal()(x, y)[0]


def _and(a: Tensor, b: Tensor) -> Tensor:
    return And()(a, b)[0]


def _or(a: Tensor, b: Tensor) -> Tensor:
    return Or()(a, b)[0]


def _xor(a: Tensor, b: Tensor) -> Tensor:
    return Xor()(a, b)[0]


def _not(x: Tensor) -> Tensor:
    return Not()(x)[0]
