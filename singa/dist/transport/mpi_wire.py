"""The network of a job that an MPI launcher started."""

from itertools import accumulate
from typing import Any

from singa.dist.control.group import Group
from singa.dist.control.waiting import poll
from singa.dist.launch.mpi import MpiChannel, abort_at_exit
from singa.dist.transport.host import Array, Check
from singa.dist.transport.network import Network
from singa.dist.transport.shared_memory import as_numbers


class Mpi(Network):
    name = "MPI"

    def __init__(self, group: Group, channel: MpiChannel, color: int = 0) -> None:
        """Among the ranks that give the same color."""
        group.gather("opening the MPI transport")
        self._in_place = channel.mpi.IN_PLACE
        with group.blocking("opening the MPI transport"):
            self._ranks = channel.world.Split(int(color), group.rank)
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self._unfinished: dict[int, tuple[Any, ...]] = {}

    def start_sum(self, values: Array) -> Any:
        return self._hold(self._ranks.Iallreduce(self._in_place, values), values)

    def start_broadcast(self, values: Array, root: int) -> Any:
        return self._hold(self._ranks.Ibcast(as_numbers(values), root), values)

    def start_all_to_all(self, values: Array, sizes: list[int], terms: Array) -> Any:
        parts = _in_parts(values, sizes), _in_parts(terms, [sizes[self.rank]] * self.size)
        return self._hold(self._ranks.Ialltoallv(*parts), values, terms)

    def start_all_gather(self, values: Array, sizes: list[int]) -> Any:
        return self._hold(self._ranks.Iallgatherv(self._in_place, _in_parts(values, sizes)), values)

    def _hold(self, request: Any, *buffers: Array) -> Any:
        self._unfinished[id(request)] = request, *buffers
        return request

    def finish(self, request: Any, check: Check) -> None:
        """A blocking call could not be interrupted, and a request advances only when tested."""
        poll(request.Test, check, longest_nap=1e-4)
        del self._unfinished[id(request)]

    def close(self) -> None:
        if not all(request.Test() for request, *_ in self._unfinished.values()):
            abort_at_exit()  # A collective cannot be cancelled.


def _in_parts(values: Array, sizes: list[int]) -> list[Any]:
    return [as_numbers(values), (sizes, list(accumulate(sizes[:-1], initial=0)))]
