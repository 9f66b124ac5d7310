"""SINGA's low-level interface to the collectives."""

from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar

from singa._core.tensor import Tensor as Raw
from singa.device import Device
from singa.dist.collectives import start_sum
from singa.dist.job import join_launched, join_local
from singa.dist.transport import Work
from singa.errors import ArgumentError
from singa.tensor import Tensor, unwrap


class Communicator:
    """`Communicator([buffSize])` under a launcher, or `Communicator(rank, size, holder[, buffSize])`.

    `buffSize` limits nothing: a fused exchange takes a buffer of its own size.
    """

    calls: ClassVar[int] = 0
    """How many collectives the program has asked for, through any communicator."""

    def __init__(self, *args: Any) -> None:
        if len(args) not in (0, 1, 3, 4):
            raise TypeError("Communicator takes ([buffSize]) or (rank, size, holder[, buffSize])")
        self.job = join_local(args[2], args[0], args[1]) if len(args) > 2 else join_launched()
        self.global_rank = self.MPIRankInGlobal = self.job.group.rank
        self.world_size = self.totalMPIRanksInGlobal = self.job.group.size
        self.local_rank = self.MPIRankInLocal = self.job.local_rank
        self._staged: list[Raw] = []
        self._running: deque[Work] = deque()

    def transport_name(self, device: Device) -> str:
        """What carries this device's tensors. This opens it, so all ranks must ask."""
        return self.job.transport(device).name

    def synch(self, t: Raw | Tensor) -> None:
        """Sum over the ranks, in place. Any later use of `t` waits for the sum."""
        self._sum([_raw("all_reduce", t)], "all_reduce")

    def fusedSynch(self, t: Iterable[Raw | Tensor], send: bool = True) -> None:
        """One exchange for these tensors and those staged with `send=False`, each summed once."""
        if isinstance(t, Raw | Tensor):
            raise ArgumentError("fused_all_reduce takes a list of tensors; all_reduce takes one")
        self._staged += [_raw("fused_all_reduce", each) for each in t]
        Communicator.calls += 1
        if send:
            distinct = {(each.storage, each.offset): each for each in self._staged}
            self._staged = []
            self._sum(list(distinct.values()), "fused_all_reduce")

    def wait(self) -> None:
        """Order all later work after the earlier collectives, or raise their error."""
        while self._running:
            self._running.popleft().wait()

    def _sum(self, tensors: list[Raw], what: str) -> None:
        Communicator.calls += 1
        while self._running and self._running[0].done():  # Programs need never call `wait`.
            self._running.popleft().wait()
        self._running += start_sum(self.job, tensors, what)


def _raw(what: str, tensor: Any) -> Raw:
    raw = unwrap(tensor)
    if not isinstance(raw, Raw):
        raise ArgumentError(f"{what} takes tensors, not {type(tensor).__name__}")
    return raw
