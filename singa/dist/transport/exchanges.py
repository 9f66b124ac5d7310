"""What the ranks can do with a vector, each written once for all transports.

Each works in place, and all but `ScatterSum` leave the same bits on every rank.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

from singa._core.tensor import kFloat16, kFloat32, kInt
from singa.dist.transport.base import Link
from singa.dist.transport.codec import BLOCK, Vector

_LONGEST_INDEXED = 2**31 - 1


@dataclass(frozen=True)
class Described(ABC):
    """An exchange that a rank can describe to those that are idle in `join()`."""

    name: ClassVar[str]

    @abstractmethod
    def __call__(self, link: Link, values: Vector) -> None: ...

    def description(self) -> list[Any]:
        return [self.name, *astuple(self)]


def from_description(description: Sequence[Any]) -> Described:
    name, *settings = description
    kinds: dict[str, Any] = {kind.name: kind for kind in Described.__subclasses__()}
    exchange: Described = kinds[name](*settings)
    return exchange


class Sum(Described):
    name = "dense"

    def __call__(self, link: Link, values: Vector) -> None:
        link.sum(values)


dense = Sum()


class Share(Described):
    name = "gathering"

    def __call__(self, link: Link, values: Vector) -> None:
        link.share(values)


@dataclass(frozen=True)
class Broadcast(Described):
    name = "broadcasting"
    root: int

    def __call__(self, link: Link, values: Vector) -> None:
        link.broadcast(values, self.root)


class ScatterSum(Described):
    name = "scattering"

    def __call__(self, link: Link, values: Vector, terms: Vector = None) -> None:
        link.scatter_sum(terms, values)


@dataclass(frozen=True)
class HalfSum(Described):
    """float32 values, clipped to the limit, travel as float16.

    The ranks first sum their largest magnitudes, block by block. No partial sum can exceed that
    bound, so scaled by it nothing overflows, and small values keep their digits.
    """

    name = "half"
    limit: float = math.inf

    def __call__(self, link: Link, values: Vector) -> None:
        codec = link.codec
        bounds = codec.new(-(-values.size // BLOCK), kFloat32)
        halves = codec.new(values.size, kFloat16)
        codec.find_bounds(values, self.limit, bounds)
        link.sum(bounds)
        codec.to_half(values, self.limit, bounds, halves)
        link.sum(halves)
        codec.widen(halves, bounds, values)


@dataclass(frozen=True)
class SparseSum(Described):
    """Sum what each rank selects of `values + residual`; the rest stays in `residual`."""

    name = "sparse"
    top: int | None
    """How many of the largest magnitudes to select, or None for those of at least `threshold`."""
    threshold: float = 0

    def __call__(self, link: Link, values: Vector, residual: Vector | None = None) -> None:
        codec, ranks, top = link.codec, link.size, self.top
        if residual is not None:
            codec.add(values, residual)
        most = values.size if top is None else top
        cut = codec.cut_at(self.threshold) if top is None else codec.cut_top(values, top)
        can_pair = ranks > 1 and values.size <= _LONGEST_INDEXED
        if can_pair and top is None:
            most = codec.largest(link.gather(codec.count(values, cut)))
        # A pair is twice the size of a value and goes to every rank; a sum sends each value twice.
        is_dense = not can_pair or most * ranks >= values.size
        pairs = codec.new(2 * most, kInt) if most and not is_dense else None
        codec.select(values, residual, cut, pairs)
        if is_dense:
            link.sum(values)
        elif pairs is not None:
            codec.scatter(link.gather(pairs), ranks, values)
