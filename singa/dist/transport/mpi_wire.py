"""The wires over MPI: between all ranks, or between the first ranks of the hosts."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from singa._core import codec
from singa._core.tensor import kFloat16
from singa.dist.control.group import Group
from singa.dist.launch.mpi import MpiChannel, abort_at_exit
from singa.dist.transport.base import poll
from singa.dist.transport.gloo_wire import Gloo
from singa.dist.transport.host import CODEC, Array, Check, Wire
from singa.dist.transport.shared_memory import SharedMemory

LONGEST_MESSAGE = 1 << 26  # Elements. Open MPI counts them in an int.


class Mpi(Wire):
    name = "MPI"

    def __init__(self, group: Group, channel: MpiChannel, takes_part: bool = True) -> None:
        group.gather("opening the MPI transport")
        self._mpi = channel.mpi
        with group.blocking("opening the MPI transport"):
            self._ranks = channel.world.Split(int(takes_part), group.rank)
        self._unfinished: Any = None

    def sum(self, values: Array, check: Check) -> None:
        for start in range(0, values.size, LONGEST_MESSAGE):
            piece = values[start : start + LONGEST_MESSAGE]
            if values.dtype == np.float16:
                self._sum_halves(piece.view(np.uint16), check)
            else:
                self._finish(self._ranks.Iallreduce(self._mpi.IN_PLACE, piece), check, piece)

    def _sum_halves(self, values: Array, check: Check) -> None:
        """Standard MPI cannot add float16, so each rank collects one part and sums it."""
        ranks = self._ranks.size
        parts = np.array_split(values, ranks)
        sizes, own = [part.size for part in parts], parts[self._ranks.rank]
        terms = CODEC.new(ranks * own.size, kFloat16).view(np.uint16).reshape(ranks, own.size)
        request = self._ranks.Ialltoallv(_in_parts(values, sizes), [terms, [own.size] * ranks])
        self._finish(request, check, values, terms)
        codec.sum_halves(terms, own)
        self._share(values, sizes, check)

    def share(self, rows: Array, rank: int, check: Check) -> None:
        self.share_rows(rows, [1] * len(rows), check)

    def share_rows(self, rows: Array, counts: Sequence[int], check: Check) -> None:
        """Each rank has filled its own `count` rows, and gets the others'."""
        width = max(1, LONGEST_MESSAGE // len(rows))
        for start in range(0, rows.shape[1], width):
            columns = rows[:, start : start + width]
            piece = np.ascontiguousarray(columns)
            self._share(piece, [count * piece.shape[1] for count in counts], check)
            if not columns.flags.c_contiguous:
                columns[...] = piece

    def _share(self, values: Array, sizes: list[int], check: Check) -> None:
        bits = values.view(f"u{values.itemsize}")
        request = self._ranks.Iallgatherv(self._mpi.IN_PLACE, _in_parts(bits, sizes))
        self._finish(request, check, values)

    def _finish(self, request: Any, check: Check, *buffers: Array) -> None:
        """A blocking call could not be interrupted, and a request advances only when tested."""
        self._unfinished = request, buffers
        poll(request.Test, check, longest_nap=1e-4)
        self._unfinished = None

    def close(self) -> None:
        if self._unfinished is not None:  # A collective cannot be cancelled.
            abort_at_exit()


def _in_parts(values: Array, sizes: list[int]) -> list[Any]:
    return [values, (sizes, list(accumulate(sizes[:-1], initial=0)))]


class Hosts(Wire):
    """Shared memory within each host, so that the network carries one copy for each host."""

    def __init__(
        self, group: Group, network: Callable[[bool], Mpi | Gloo], hosts: Sequence[str]
    ) -> None:
        order, here = list(dict.fromkeys(hosts)), hosts[group.rank]
        self._counts = [hosts.count(host) for host in order]
        first = sum(self._counts[: order.index(here)])
        self._own_rows = slice(first, first + hosts.count(here))
        self._within = SharedMemory(group, [r for r, host in enumerate(hosts) if host == here])
        self._leads = self._within.rank == 0
        self._between = network(self._leads)
        self.name = f"shared memory and {self._between.name}"

    def sum(self, values: Array, check: Check) -> None:
        self._within.sum(values, check)
        if self._leads:
            self._between.sum(values, check)
        self._within.broadcast(values, 0, self._within.rank, check)

    def gather(self, own: Array, rows: Array, check: Check) -> None:
        rows[self._own_rows][self._within.rank] = own
        self._within.share(rows[self._own_rows], self._within.rank, check)
        if self._leads:
            self._between.share_rows(rows, self._counts, check)
        self._within.broadcast(rows, 0, self._within.rank, check)

    def close(self) -> None:
        self._between.close()
