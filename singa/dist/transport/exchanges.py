"""The three ways to sum a vector over the ranks, each written once for all transports.

Each works in place and leaves the same bits on every rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Protocol

from singa._core.tensor import kFloat16, kFloat32, kInt
from singa.dist.transport.base import Link
from singa.dist.transport.codec import BLOCK, Vector
from singa.errors import ArgumentError

_LONGEST_INDEXED = 2**31 - 1


class Described(Protocol):
    def __call__(self, link: Link, values: Vector) -> None: ...

    def description(self) -> list[Any]:
        """As JSON, the name and what else `from_description` needs."""


def from_description(description: Sequence[Any]) -> Described:
    """An exchange in which a rank can add zeros to the described one."""
    name, *settings = description
    if name == "sparse":
        spars, top, size = settings
        return SparseSum(Selection(spars, top), size)
    return HalfSum() if name == "half" else dense


class _Dense:
    def __call__(self, link: Link, values: Vector) -> None:
        link.sum(values)

    def description(self) -> list[Any]:
        return ["dense"]


dense = _Dense()


@dataclass(frozen=True)
class HalfSum:
    """float32 values, clipped to the limit, travel as float16.

    The ranks first sum their largest magnitudes, block by block. No partial sum can exceed that
    bound, so scaled by it nothing overflows, and small values keep their digits.
    """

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

    def description(self) -> list[Any]:
        return ["half"]


class Selection(NamedTuple):
    """The magnitudes of at least `spars`, or with `top` the largest `spars` of all entries."""

    spars: float
    top: bool

    @classmethod
    def checked(cls, spars: Any, top: object) -> "Selection":
        if top and not (isinstance(spars, Real) and 0 < float(spars) <= 1):
            raise ArgumentError(
                f"with topK, spars is the share to send: above 0 and at most 1, not {spars!r}"
            )
        if not (isinstance(spars, Real) and float(spars) >= 0):
            raise ArgumentError(
                f"without topK, spars is the least magnitude to send: 0 or more, not {spars!r}"
            )
        return cls(float(spars), bool(top))

    def count(self, size: int) -> int:
        return min(math.ceil(self.spars * size), size)

    def describe(self, size: int) -> str:
        """What the ranks must agree on. Their thresholds may differ."""
        return f"top {self.count(size)}" if self.top else "by threshold"


@dataclass(frozen=True)
class SparseSum:
    """Sum what each rank selects of `values + residual`; the rest stays in `residual`."""

    selection: Selection
    size: int
    """The length of `values` without the zeros that pad it."""

    def __call__(self, link: Link, values: Vector, residual: Vector | None = None) -> None:
        codec, ranks, selection = link.codec, link.size, self.selection
        if residual is not None:
            codec.add(values, residual)
        most = selection.count(self.size) if selection.top else self.size
        cut = codec.cut_top(values, most) if selection.top else codec.cut_at(selection.spars)
        can_pair = ranks > 1 and values.size <= _LONGEST_INDEXED
        if can_pair and not selection.top:
            most = codec.largest(link.gather(codec.count(values, cut)))
        # A pair is twice the size of a value and goes to every rank; a sum sends each value twice.
        if not can_pair or most * ranks >= values.size:
            codec.select(values, residual, cut, None)
            link.sum(values)
        elif most:
            pairs = codec.new(2 * most, kInt)
            codec.select(values, residual, cut, pairs)
            codec.scatter(link.gather(pairs), ranks, values)
        else:
            codec.select(values, residual, cut, None)

    def description(self) -> list[Any]:
        return ["sparse", *self.selection, self.size]
