"""The codec of a GPU: the kernels of half.cu and sparse.cu, on the stream of the exchange."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from singa._core.driver import BLOCK_THREADS, Context
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kInt
from singa.backend.cuda.kernels import Kernels
from singa.backend.cuda.memory import CupyBackend
from singa.dist.transport.codec import Codec, magnitude_bits

_WARP = 32
_SEARCH_WORDS = 2 * (2 + 256)  # The Search of sparse.cu.
_COUNTED_BY_A_THREAD = 32


class _Cut(NamedTuple):
    search: Raw | None = None
    least: int = 0


class GpuCodec(Codec):
    """For one exchange. `memory` is all that it has touched, which must outlive its kernels.

    `wait` returns once the stream has done what is queued on it.
    """

    def __init__(
        self, backend: CupyBackend, context: Context, kernels: Kernels, wait: Callable[[], None]
    ) -> None:
        self._backend, self._context, self._kernels, self._wait = backend, context, kernels, wait
        self.memory: list[Any] = []

    def vector(self, tensor: Raw) -> Raw:
        tensor.storage.settle()
        # Not the storage: it will hold this exchange, and a cycle would wait for the collector.
        self.memory.append(tensor.storage.owner)
        return tensor

    def new(self, size: int, dtype: int) -> Raw:
        return self.vector(empty(self._backend, (size,), dtype))

    def largest(self, numbers: Raw) -> int:
        array = np.empty(numbers.size, np.int32)
        self._wait()
        self._context.download(array.view(np.uint8), numbers)
        return int(array.max())

    def find_bounds(self, values: Raw, limit: float, bounds: Raw) -> None:
        self._kernels.find_bounds(bounds.size * _WARP, values, bounds, values.size, limit)

    def to_half(self, values: Raw, limit: float, bounds: Raw, halves: Raw) -> None:
        self._kernels.to_half(values.size, values, bounds, halves, values.size, limit)

    def widen(self, halves: Raw, bounds: Raw, values: Raw) -> None:
        self._kernels.widen(values.size, halves, bounds, values, values.size)

    def add(self, values: Raw, residual: Raw) -> None:
        self._kernels.add_residual(values.size, values, residual, values.size)

    def cut_at(self, magnitude: float) -> _Cut:
        return _Cut(least=magnitude_bits(magnitude))

    def cut_top(self, values: Raw, count: int) -> _Cut:
        search, size, bits = self._zeros(_SEARCH_WORDS), values.size, _index_bits(values)
        for shift in reversed(range(0, 31 + bits, 8)):
            self._kernels.count_digits(_counters(values), values, search, size, bits, shift)
            self._kernels.choose_digit(BLOCK_THREADS, search, count)
        return _Cut(search)

    def count(self, values: Raw, cut: _Cut) -> Raw:
        total = self._zeros(1)
        self._kernels.count_selected(_counters(values), values, total, values.size, cut.least)
        return total

    def select(self, values: Raw, residual: Raw | None, cut: _Cut, pairs: Raw | None) -> None:
        filled = None
        if pairs is not None:
            filled = self._zeros(1)
            self._kernels.fill_words(pairs.size, pairs, pairs.size, -1)
        size, bits = values.size, _index_bits(values)
        self._kernels.select_values(
            size, values, residual, pairs, filled, cut.search, size, bits, cut.least
        )

    def scatter(self, pairs: Raw, ranks: int, values: Raw) -> None:
        words = pairs.size // ranks
        for rank in range(ranks):
            own = pairs.window(rank * words, (words,))
            self._kernels.add_pairs(words // 2, own, values, words // 2)

    def _zeros(self, size: int) -> Raw:
        words = self.new(size, kInt)
        self._kernels.fill_words(size, words, size, 0)
        return words


def _index_bits(values: Raw) -> int:
    return (values.size - 1).bit_length()


def _counters(values: Raw) -> int:
    return -(-values.size // _COUNTED_BY_A_THREAD)
