"""The network of a job that torchrun started."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from singa.dist.control.group import Group
from singa.dist.control.waiting import poll
from singa.dist.launch.torchrun import FOREVER, GlooChannel, keep_forever
from singa.dist.transport.host import Array, Check
from singa.dist.transport.network import Network

_CAUSE_SECONDS = 1
"""A dead rank's connections break in any order, and only the control group's names the rank."""


class Gloo(Network):
    name = "gloo"

    def __init__(self, group: Group, channel: GlooChannel, takes_part: bool = True) -> None:
        self._group, self._tensor = group, channel.torch.from_numpy
        taking_part = group.gather("opening the gloo transport", takes_part)
        members = [rank for rank in range(group.size) if taking_part[rank]]
        with self._reporting(), group.blocking("opening the gloo transport"):
            self._ranks = channel.new_group(members)
        if takes_part:
            self._ranks.set_timeout(FOREVER)
        self.rank, self.size = sum(taking_part[: group.rank]), len(members)
        self._unfinished: list[list[Any]] = []
        self._latest: list[Any] = []

    def start_sum(self, values: Array) -> Any:
        return self._hold([self._ranks.allreduce([self._tensor(values)])])

    def start_broadcast(self, values: Array, root: int) -> Any:
        return self._hold([self._ranks.broadcast(self._tensor(values), root)])

    def start_all_to_all(self, values: Array, sizes: list[int], terms: Array) -> Any:
        vectors, own = map(self._tensor, (terms, values)), [sizes[self.rank]] * self.size
        return self._hold([self._ranks.alltoall_base(*vectors, own, sizes)])

    def start_all_gather(self, values: Array, sizes: list[int]) -> Any:
        """Gloo's own takes only parts of one size."""
        parts = enumerate(self._tensor(values).split(sizes))
        return self._hold([self._ranks.broadcast(part, root) for root, part in parts if len(part)])

    def _hold(self, works: list[Any]) -> list[Any]:
        self._unfinished.append(works)
        return works

    def finish(self, request: Any, check: Check) -> None:
        for work in request:
            poll(work.is_completed, check, longest_nap=1e-4)
            with self._reporting():
                work.wait()
        self._unfinished.remove(request)
        self._latest = request

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._group.require_no_failure(_CAUSE_SECONDS)
            self._group.fail(f"rank {self._group.rank} has lost its connection to a host: {error}")

    def close(self) -> None:
        # Or a thread of gloo's might free arrays while Python exits.
        keep_forever([self._latest, self._unfinished])
