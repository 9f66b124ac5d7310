"""The wires that cross a network: between all ranks, or between the first ranks of the hosts.

A sum is a reduce-scatter and then an all-gather, so a rank sends less than twice the vector however
many ranks there are. A library's own all-reduce may be a tree, which sends more.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from singa._core import codec
from singa._core.memory import HostBlock
from singa.dist.control.group import Group
from singa.dist.transport.host import Array, Check, Wire
from singa.dist.transport.shared_memory import SharedMemory, as_numbers

MESSAGE = 1 << 18
"""Long vectors go in pieces, with at most this many elements for each rank."""
SHORT = 4096
"""Up to this many elements, a sum's time is latency, and the library's own all-reduce is best."""
_LONGEST_PIECE = 1 << 26  # Open MPI counts elements in an int.
_STAGES = 3


class Network(Wire):
    """A library supplies four collectives that return a request at once, and `finish`."""

    rank: int
    size: int

    @abstractmethod
    def start_sum(self, values: Array) -> Any: ...

    @abstractmethod
    def start_broadcast(self, values: Array, root: int) -> Any: ...

    @abstractmethod
    def start_all_to_all(self, values: Array, sizes: list[int], terms: Array) -> Any:
        """`values` has a part of each size. `terms` gets this rank's part from every rank."""

    @abstractmethod
    def start_all_gather(self, values: Array, sizes: list[int]) -> Any:
        """`values` has a part of each size. Each rank has filled its own, and gets the others."""

    @abstractmethod
    def finish(self, request: Any, check: Check) -> None: ...

    def sum(self, values: Array, check: Check) -> None:
        _overlap(self.summing(piece, check) for piece in _pieces(values, self.size))

    def summing(self, values: Array, check: Check) -> Iterator[None]:
        """Sum one piece. It yields twice, each time with data on its way."""
        if values.size <= SHORT and values.dtype != np.float16:
            request = self.start_sum(values)
            yield
        elif self.size == 2:  # Trading whole vectors sends as much, with one wait less.
            terms = _room_for(2, values)
            terms[self.rank] = values
            request = self.start_all_gather(terms.reshape(-1), [values.size] * 2)
            yield
            yield
            self.finish(request, check)
            _add_rows(terms, values)
            return
        else:
            each, longer = divmod(values.size, self.size)
            sizes = [each + (rank < longer) for rank in range(self.size)]
            own = values[sum(sizes[: self.rank]) :][: sizes[self.rank]]
            terms = _room_for(self.size, own)
            request = self.start_all_to_all(values, sizes, terms.reshape(-1))
            yield
            self.finish(request, check)
            _add_rows(terms, own)
            request = self.start_all_gather(values, sizes)
        yield
        self.finish(request, check)

    def scatter_sum(self, rows: Array, own: Array, rank: int, check: Check) -> None:
        for columns in _columns(rows):
            piece = np.ascontiguousarray(rows[:, columns]).reshape(-1)
            terms, sizes = np.empty_like(piece), [piece.size // self.size] * self.size
            self.finish(self.start_all_to_all(piece, sizes, terms), check)
            _add_rows(terms.reshape(self.size, -1), own[columns])

    def share(self, rows: Array, rank: int, check: Check) -> None:
        for columns in _columns(rows):
            piece = np.ascontiguousarray(rows[:, columns])
            sizes = [piece.shape[1]] * self.size
            self.finish(self.start_all_gather(piece.reshape(-1), sizes), check)
            rows[:, columns] = piece

    def broadcast(self, values: Array, root: int, rank: int, check: Check) -> None:
        for piece in _pieces(values, self.size):
            self.finish(self.start_broadcast(piece, root), check)


class Hosts(Wire):
    """Shared memory within each host, so that the network carries one copy for each host."""

    def __init__(
        self, group: Group, network: Callable[[bool], Network], hosts: Sequence[str]
    ) -> None:
        self._members = [
            [rank for rank, host in enumerate(hosts) if host == each]
            for each in dict.fromkeys(hosts)
        ]
        self._here = next(ranks for ranks in self._members if group.rank in ranks)
        self._within = SharedMemory(group, self._here)
        self._leads = self._within.rank == 0
        self._between = network(self._leads)
        self.name = f"shared memory and {self._between.name}"

    def sum(self, values: Array, check: Check) -> None:
        _overlap(self._summing(piece, check) for piece in _pieces(values, len(self._members)))

    def _summing(self, piece: Array, check: Check) -> Iterator[None]:
        self._within.sum(piece, check)
        yield from self._between.summing(piece, check) if self._leads else [None] * (_STAGES - 1)
        self._within.broadcast(piece, 0, self._within.rank, check)

    def share(self, rows: Array, rank: int, check: Check) -> None:
        by_host = [each for ranks in self._members for each in ranks]
        for columns in _columns(rows):
            piece = np.ascontiguousarray(rows[by_host, columns])
            local = piece[by_host.index(self._here[0]) :][: len(self._here)]
            self._within.share(local, self._within.rank, check)
            if self._leads:
                sizes = [len(ranks) * piece.shape[1] for ranks in self._members]
                self._between.finish(self._between.start_all_gather(piece.ravel(), sizes), check)
            self._within.broadcast(piece, 0, self._within.rank, check)
            rows[by_host, columns] = piece

    def broadcast(self, values: Array, root: int, rank: int, check: Check) -> None:
        home = next(host for host, ranks in enumerate(self._members) if root in ranks)
        if root in self._here:
            self._within.broadcast(values, self._here.index(root), self._within.rank, check)
        if self._leads:
            self._between.broadcast(values, home, self._between.rank, check)
        if root not in self._here:
            self._within.broadcast(values, 0, self._within.rank, check)

    def close(self) -> None:
        self._between.close()


def _overlap(pieces: Iterable[Iterator[None]]) -> None:
    """A piece begins while the two before it travel. The order is the same on every rank."""
    running: deque[Iterator[None]] = deque(maxlen=_STAGES)
    for piece in (*pieces, *[iter(())] * (_STAGES - 1)):
        running.appendleft(piece)
        for each in running:
            next(each, None)


def _room_for(rows: int, like: Array) -> Array:
    """From the pool, since fresh pages would each cost a fault."""
    block: Any = HostBlock(rows * like.nbytes)
    return np.ndarray((rows, like.size), like.dtype, block)


def _width(ranks: int) -> int:
    return min(MESSAGE, _LONGEST_PIECE // ranks)


def _pieces(values: Array, ranks: int) -> list[Array]:
    length = ranks * _width(ranks)
    return [values[start : start + length] for start in range(0, values.size, length)]


def _columns(rows: Array) -> list[slice]:
    width = _width(len(rows))
    return [slice(start, start + width) for start in range(0, rows.shape[1], width)]


def _add_rows(terms: Array, total: Array) -> None:
    if terms.dtype == np.float16:  # It is rounded once, and not after each addition.
        codec.sum_halves(as_numbers(terms), as_numbers(total))
    else:
        with np.errstate(all="ignore"):
            np.add.reduce(terms, 0, terms.dtype, out=total)
