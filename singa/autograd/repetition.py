"""Operators that repeat elements, so that their gradients are sums."""

import itertools
from collections.abc import Iterable, Sequence

from singa._core.tensor import Tensor as Raw
from singa.autograd.operator import Builtin
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks
from singa.tensor import Tensor

__all__ = ["Expand", "Tile", "UpSample", "expand", "tile", "upsample"]


class _Repeating(Builtin):
    """A reshape, a broadcast, and another reshape."""

    def shapes_for(self, x: Raw) -> tuple[Shape, Shape, Shape]:
        """The shape after each of those steps."""
        raise NotImplementedError

    def forward(self, x: Raw) -> Raw:
        spread, grown, result = self.shapes_for(x)
        self.shapes = x.dims, spread, grown
        return x.backend.broadcast(x.reshaped(spread), grown).reshaped(result)

    def backward(self, dy: Raw) -> Raw:
        dy, (x_dims, spread, grown) = self.checked(dy), self.shapes
        return dy.backend.sum_to(dy.reshaped(grown), spread).reshaped(x_dims)


def _interleaved(outer: Iterable[int], inner: Iterable[int]) -> Shape:
    return tuple(itertools.chain(*zip(outer, inner, strict=True)))


def _multiplied(outer: Iterable[int], inner: Iterable[int]) -> Shape:
    return tuple(a * b for a, b in zip(outer, inner, strict=True))


class Expand(_Repeating):
    """The input and `shape` broadcast against each other."""

    what = "expand"

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = checks.counts(self.what, "lengths", shape)

    def shapes_for(self, x: Raw) -> tuple[Shape, Shape, Shape]:
        dims = checks.broadcast(self.what, x.dims, self.shape or (1,))
        return x.dims, dims, dims


class Tile(_Repeating):
    """As `numpy.tile`, except that too few repeats apply from axis 0."""

    what = "tile"

    def __init__(self, repeats: int | Sequence[int]) -> None:
        super().__init__()
        self.repeats = checks.counts(self.what, "repeats", repeats)

    def shapes_for(self, x: Raw) -> tuple[Shape, Shape, Shape]:
        ones = (1,) * max(len(x.dims), len(self.repeats))
        dims, repeats = ones[len(x.dims) :] + x.dims, self.repeats + ones[len(self.repeats) :]
        return _interleaved(ones, dims), _interleaved(repeats, dims), _multiplied(repeats, dims)


class UpSample(_Repeating):
    """Repeats each element, by a whole factor for each axis."""

    what = "upsample"

    def __init__(self, mode: str, scales: Sequence[float]) -> None:
        super().__init__()
        lowered = mode.lower() if isinstance(mode, str | bytes) else mode
        self.mode = checks.choice(self.what, "mode", lowered, "nearest")
        self.scales = checks.counts(self.what, "scales", scales, 1)

    def shapes_for(self, x: Raw) -> tuple[Shape, Shape, Shape]:
        dims, scales, ones = x.dims, self.scales, (1,) * len(x.dims)
        if len(scales) != len(dims):
            raise ArgumentError(f"upsample: {dims} needs {len(dims)} scales, not {scales}")
        return _interleaved(dims, ones), _interleaved(dims, scales), _multiplied(dims, scales)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return Expand(shape)(x)[0]


def tile(x: Tensor, repeats: int | Sequence[int]) -> Tensor:
    return Tile(repeats)(x)[0]


def upsample(x: Tensor, mode: str, scales: Sequence[float]) -> Tensor:
    return UpSample(mode, scales)(x)[0]
