"""The arithmetic that half-precision and sparse exchange do between their collectives."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa._core import codec
from singa._core.memory import HostBlock
from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw

Vector = Any
"""A codec's own view of some memory. Others know only its `size`."""

BLOCK = codec.BLOCK_SIZE
"""How many consecutive elements share a scale when they travel as float16."""


class Codec(ABC):
    """Values are float32. As magnitudes, NaNs rank above infinity, so a selection sends them on."""

    @abstractmethod
    def vector(self, tensor: Raw) -> Vector:
        """A row-major tensor's memory, to be used while its gate is shut."""

    @abstractmethod
    def new(self, size: int, dtype: int) -> Vector:
        """Uninitialised."""

    @abstractmethod
    def largest(self, numbers: Vector) -> int:
        """Of some int32s. The host waits for them."""

    @abstractmethod
    def find_bounds(self, values: Vector, limit: float, bounds: Vector) -> None:
        """Each block's largest finite magnitude, after clipping to the limit."""

    @abstractmethod
    def to_half(self, values: Vector, limit: float, bounds: Vector, halves: Vector) -> None:
        """Clip, scale by the power of two that puts the block's bound high in float16, round."""

    @abstractmethod
    def widen(self, halves: Vector, bounds: Vector, values: Vector) -> None:
        """Undo that scale."""

    @abstractmethod
    def add(self, values: Vector, residual: Vector) -> None: ...

    @abstractmethod
    def cut_at(self, magnitude: float) -> Any:
        """The cut that selects this magnitude and all larger ones."""

    @abstractmethod
    def cut_top(self, values: Vector, count: int) -> Any:
        """The cut that selects the `count` largest magnitudes; among equals, the first."""

    @abstractmethod
    def count(self, values: Vector, cut: Any) -> Vector:
        """One int32: how many a `cut_at` selects."""

    @abstractmethod
    def select(
        self, values: Vector, residual: Vector | None, cut: Any, pairs: Vector | None
    ) -> None:
        """Move the unselected values to `residual`, and the selected to `pairs` if it is given.

        What has moved leaves a zero. A pair is an index and a value's bits; spare ones are -1.
        """

    @abstractmethod
    def scatter(self, pairs: Vector, ranks: int, values: Vector) -> None:
        """Add the pairs of these ranks, one rank after another."""


def magnitude_bits(magnitude: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(abs(magnitude)).view(np.int32))


class _HostCut(NamedTuple):
    least: int
    ties: int


class HostCodec(Codec):
    def vector(self, tensor: Raw) -> NDArray[Any]:
        array: NDArray[Any] = tensor.read().reshape(-1)
        return array

    def new(self, size: int, dtype: int) -> NDArray[Any]:
        block: Any = HostBlock(size * NUMPY_TYPES[dtype].itemsize)
        return np.ndarray(size, NUMPY_TYPES[dtype], block)

    def largest(self, numbers: Vector) -> int:
        return int(numbers.max())

    def find_bounds(self, values: Vector, limit: float, bounds: Vector) -> None:
        codec.find_bounds(values, limit, bounds)

    def to_half(self, values: Vector, limit: float, bounds: Vector, halves: Vector) -> None:
        codec.to_half(values, limit, bounds, halves.view(np.uint16))

    def widen(self, halves: Vector, bounds: Vector, values: Vector) -> None:
        codec.widen(halves.view(np.uint16), bounds, values)

    def add(self, values: Vector, residual: Vector) -> None:
        with np.errstate(all="ignore"):
            values += residual

    def cut_at(self, magnitude: float) -> _HostCut:
        return _HostCut(magnitude_bits(magnitude), ties=2**62)

    def cut_top(self, values: Vector, count: int) -> _HostCut:
        return _HostCut(*codec.find_cut(values, count))

    def count(self, values: Vector, cut: _HostCut) -> NDArray[Any]:
        return np.array([codec.count(values, cut.least)], np.int32)

    def select(
        self, values: Vector, residual: Vector | None, cut: _HostCut, pairs: Vector | None
    ) -> None:
        codec.select(values, residual, *cut, pairs)

    def scatter(self, pairs: Vector, ranks: int, values: Vector) -> None:
        codec.scatter(pairs, values)
