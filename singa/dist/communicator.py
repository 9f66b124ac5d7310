"""SINGA's low-level interface to the collectives."""

from collections.abc import Iterable
from typing import Any

from singa._core.tensor import Tensor as Raw
from singa.device import Device
from singa.dist.collectives import Collectives, check_floats, raw_of
from singa.dist.job import join_launched, join_local
from singa.dist.step.summed import sums
from singa.dist.strategies.sparse import Sparse
from singa.dist.transport.exchanges import SparseSum
from singa.errors import ArgumentError
from singa.tensor import Tensor

AnyTensor = Raw | Tensor


class Communicator:
    """`Communicator([buffSize])` under a launcher, else `(rank, size, holder[, buffSize])`.

    The collectives sum over the ranks, in place, and any later use of a tensor waits for its sum.
    `buffSize` limits nothing: a fused exchange takes a buffer of its own size.
    """

    def __init__(self, *args: Any) -> None:
        if len(args) not in (0, 1, 3, 4):
            raise TypeError("Communicator takes ([buffSize]) or (rank, size, holder[, buffSize])")
        self.job = join_local(args[2], args[0], args[1]) if len(args) > 2 else join_launched()
        self.collectives = Collectives(self.job)
        self.global_rank = self.MPIRankInGlobal = self.job.group.rank
        self.world_size = self.totalMPIRanksInGlobal = self.job.group.size
        self.local_rank = self.MPIRankInLocal = self.job.local_rank
        self._staged: dict[Any, Raw] = {}
        self._latest: dict[Any, Any] = {}
        """The last work on each device and type. Exchanges end in order, or fail from one on."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Communicator":
        """A process has one place in its job, so copies of a model share it."""
        return self

    def transport_name(self, device: Device) -> str:
        """What carries this device's tensors. This opens it, so all ranks must ask."""
        return self.job.transport(device).name

    def synch(self, t: AnyTensor) -> None:
        self._sum("all_reduce", t, half=False)

    def synchHalf(self, t: AnyTensor) -> None:
        self._sum("all_reduce_half", t, half=True)

    def fusedSynch(self, t: Iterable[AnyTensor], send: bool = True) -> None:
        """One exchange for these tensors and those staged with `send=False`, each summed once."""
        self._sum_fused("fused_all_reduce", t, send, half=False)

    def fusedSynchHalf(self, t: Iterable[AnyTensor], send: bool = True) -> None:
        self._sum_fused("fused_all_reduce_half", t, send, half=True)

    def sparsification(self, t: AnyTensor, *args: Any) -> None:
        """`(t[, accumulation], spars, topK)`."""
        self._sum_sparse("sparsification", [t], args)

    def fusedSparsification(self, t: Iterable[AnyTensor], *args: Any) -> None:
        """`(t[, accumulation], spars, topK)`, where the tensors count as one vector."""
        self._sum_sparse("fused_sparsification", t, args)

    def wait(self) -> None:
        """Order all later work after the earlier collectives, or raise their error."""
        while self._latest:
            self._latest.popitem()[1].wait()

    def _sum(self, what: str, tensor: AnyTensor, half: bool) -> None:
        with self.collectives.checking(what):
            self.collectives.sum(raws := [raw_of(tensor)], what, half)
        self._note(raws)

    def _sum_fused(self, what: str, tensors: Iterable[AnyTensor], send: bool, half: bool) -> None:
        with self.collectives.checking(what):
            self._staged |= _distinct(tensors)
            if send:
                staged, self._staged = list(self._staged.values()), {}
                self.collectives.sum(staged, what, half)
                self._note(staged)

    def _sum_sparse(self, what: str, tensors: Iterable[AnyTensor], args: tuple[Any, ...]) -> None:
        with self.collectives.checking(what):
            if len(args) not in (2, 3):
                raise TypeError(f"{what} takes (t[, accumulation], spars, topK)")
            accumulation, spars, top = args[0] if len(args) == 3 else None, args[-2], args[-1]
            distinct, sparse = _distinct(tensors), Sparse(spars, top)
            residual = None if accumulation is None else raw_of(accumulation)
            check_floats(raws := list(distinct.values()), residual, "accumulation")
            self._staged = {key: each for key, each in self._staged.items() if key not in distinct}
            size = sum(each.size for each in raws)
            exchange = SparseSum(sparse.count(size)) if top else SparseSum(None, sparse.spars)
            self.collectives.sum_sparse(raws, residual, exchange, what)
        self._note(raws)

    def _note(self, tensors: list[Raw]) -> None:
        sums.note_sum(tensors)
        self._latest |= {(t.backend, t.dtype): work for t in tensors if (work := t.storage.pending)}


def _distinct(tensors: Any) -> dict[Any, Raw]:
    if isinstance(tensors, Raw | Tensor) or not isinstance(tensors, Iterable):
        raise ArgumentError(f"expected a list of tensors, not one {type(tensors).__name__}")
    return {(raw.storage, raw.offset): raw for raw in map(raw_of, tensors)}
