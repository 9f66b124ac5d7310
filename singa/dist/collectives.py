"""The collectives of raw tensors, on which the public ones and SINGA's are built.

All but sums of integers return at once, and each storage's gate orders every later use.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import NUMPY_TYPES, combine, empty, from_array, kFloat32, kInt
from singa._core.tensor import Tensor as Raw
from singa.device import create_cpu_device
from singa.dist import uneven
from singa.dist.control.group import Round
from singa.dist.control.history import naming
from singa.dist.job import Job, join_launched
from singa.dist.staging import Packed, copy_unless_same, gate, is_same, then
from singa.dist.transport import exchanges, tracing
from singa.dist.transport.base import Stats, Work
from singa.dist.transport.codec import BLOCK
from singa.dist.transport.exchanges import Described, SparseSum
from singa.errors import ArgumentError
from singa.profiling import timing
from singa.tensor import unwrap


def fingerprint(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=6).hexdigest()


class _Checking(tuple["Collectives", str, int]):
    """A generator would take longer than a small sum does."""

    def __enter__(self) -> "Collectives":
        return self[0]

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        group, (_, what, proposed) = self[0].group, self
        if group.rounds.added != proposed:  # The others have met it in a round.
            return
        is_argument = isinstance(error, ArgumentError)
        if group.size > 1 and not group.failure:
            cause = "a bad argument" if is_argument else type(error).__name__
            group.refuse(f"{what} with {cause} ({error})")
        if is_argument:
            raise ArgumentError(f"{what}: {error}") from None


class Collectives:
    newest: ClassVar["Collectives | None"] = None
    """The last one made, though not one of a world of one while a job with more ranks runs."""
    open: ClassVar["tuple[Collectives, Round | str] | None"] = None
    """Those that the program is taking a training step with, and the step's round.

    A step that needs no round of its own gives its topic, for its first collective to propose.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.group = job, job.group
        self.stats, self.local_stats = Stats(), Stats()
        """Of the exchanges among all ranks, and of those within this host."""
        self.purpose = ""
        """What a strategy is sending, so that buckets of one size cannot pass for each other."""
        self._active = self.group.size
        before = Collectives.newest and Collectives.newest.group
        if not before or before.size == 1 or before.failure or self.group.size > 1:
            Collectives.newest = self

    @classmethod
    def current(cls) -> "Collectives":
        """Those of the step that is being taken, or else of the process's job."""
        if cls.open:
            return cls.open[0]
        newest = cls.newest  # That of a world of one has failed only in a forked child.
        if newest and (newest.group.size > 1 or not newest.group.failure):
            return newest
        return cls(join_launched())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Collectives":
        return self

    @property
    def contributors(self) -> int:
        """How many ranks added to the latest sums: all, except within `join()`."""
        return self._active if self.job.uneven else self.group.size

    def checking(self, what: str) -> _Checking:
        """Around a collective call. If it raises before its round, it refuses that round.

        Otherwise the other ranks would wait for this one, or take its next call for this call.
        """
        return _Checking((self, what, self.group.rounds.added))

    def propose(self, topic: str, tensors: Sequence[Raw] = (), value: Any = None) -> Round:
        """A round for exchanges of these tensors. With none, it waits for the other ranks."""
        for each in tensors:
            self.job.transport(each.device())  # Opening one takes rounds of its own.
        within = self._enclosing_round()
        agreement = self.group.propose(topic, value, optional=True)
        agreement.within = within
        if self.job.uneven:
            self._active = len(agreement.active())
        if tensors:  # So that the exchange does not begin with a wait for the network.
            with agreement:
                self.group.send_ahead(agreement.number)
        else:
            self.stats.wait_for(agreement.confirm)
        return agreement

    def _begin(self, what: str, tensors: Sequence[Raw]) -> Round:
        return self.propose(_topic(what, tensors) + self.purpose, tensors)

    def _enclosing_round(self) -> Round | None:
        if Collectives.open is None or Collectives.open[0].job is not self.job:
            return None
        collectives, step = Collectives.open
        if isinstance(step, str):
            Collectives.open = collectives, (step := self.group.propose(step, optional=True))
        for transport in self.job.transports.values():
            transport.meet(step, self.stats)
        return step

    def require_active(self, agreement: Round, ranks: Sequence[int]) -> None:
        if self.job.uneven and (idle := set(ranks) - set(agreement.active())):
            self.group.fail(
                f"{agreement.topic} needs the data of {naming(idle)}, which has run out of batches"
                " within join(). Give all ranks the same number of batches."
            )

    def start(
        self,
        exchange: Described,
        vectors: Sequence[Raw],
        agreement: Round,
        sources: Sequence[Raw] = (),
        local: bool = False,
    ) -> Work:
        """The exchange gets `vectors`, which it may write, and then `sources`, which it reads."""
        transport = (self.job.local_transport if local else self.job.transport)(vectors[0].device())
        stats = self.local_stats if local else self.stats
        if self.job.uneven:
            uneven.announce(self.job, exchange, vectors[0])
        for each in vectors:
            each.storage.prepare_write()
        run, tensors = tracing.traced(exchange, vectors[0]), [*vectors, *sources]
        if timing.times_operations():
            with timing.operation(f"exchange of {vectors[0].size} elements", communication=True):
                (work := transport.start(run, tensors, agreement, stats)).wait()
        else:
            work = transport.start(run, tensors, agreement, stats)
        if self.group.size > 1:
            self.stats.exchanges += 1
        return gate(work, vectors, sources)

    def sum(
        self, tensors: Sequence[Raw], what: str, half: bool = False, clip: float = math.inf
    ) -> None:
        """One exchange for each device and type.

        Integers stay exact, even with `half`. If a sum of theirs does not fit, all ranks raise, and
        no tensor changes.
        """
        if len(tensors) == 1 and not half and self._sum_at_once(tensors[0], what):
            return
        counts = [each for each in tensors if each.dtype == kInt]
        with self._begin(what, tensors) as agreement:
            if not counts or (misfit := self._sum_counts(counts, agreement)) is None:
                floats = [each for each in tensors if each.dtype != kInt] if counts else tensors
                exchange = exchanges.HalfSum(clip) if half else exchanges.dense
                self._start_each(exchange, floats, agreement, half)
                return
        raise ArgumentError(
            f"{what}: a sum over the ranks is {misfit:,}, which does not fit in int32."
            " Count in larger units, or in float32"
        )

    def _sum_at_once(self, tensor: Raw, what: str) -> bool:
        """On this thread, if the tensor is small and the other ranks of the host are ready."""
        job = self.job
        if job.shortcut is None or job.uneven or timing.active:
            return False
        host, transport, board = job.shortcut
        if tensor.backend is not host.backend or job.transports[host] is not transport:
            return False
        self._enclosing_round()
        tensor.storage.settle()
        topic = _topic_of_one(what, tensor.dims, tensor.dtype, False) + self.purpose
        if not self.group.offer(topic, board.offer, tensor):
            return False
        self.stats.exchanges += 1
        self.stats.bytes_sent += 4 * tensor.size
        return True

    def _sum_counts(self, tensors: Sequence[Raw], agreement: Round) -> int | None:
        """The host waits for the sums. If one does not fit in int32, it only returns that one.

        The upper and lower 16 bits are summed apart, which cannot wrap on up to 32,768 ranks.
        """
        if self.group.size == 1:
            return None
        arrays = [each.to_array().reshape(-1) for each in tensors]
        halves = [
            from_array([array >> 16, array & 0xFFFF], each.device(), kInt)
            for each, array in zip(tensors, arrays, strict=True)
        ]
        self._start_each(exchanges.dense, halves, agreement)
        sums = [each.to_array().astype(np.int64) for each in halves]
        totals = [(upper << 16) + lower for upper, lower in sums]
        for total in totals:
            if (misfits := total[total != total.astype(np.int32)]).size:
                return int(misfits[0])
        for each, total in zip(tensors, totals, strict=True):
            each.copy_from_array(total)
        return None

    def mean(self, tensor: Raw, what: str) -> None:
        """In float32, since float16 may hold a mean and not the sum."""
        if self._sum_at_once(tensor, what):
            tensor /= self.group.size
            return
        with self._begin(what, [tensor]) as agreement:
            packed, ranks = Packed([tensor], kFloat32), self.contributors

            def divide() -> None:
                packed.vector /= ranks
                packed.unpack()

            then(self.start(exchanges.dense, [packed.vector], agreement), divide, [packed.own])

    def sum_local(self, tensor: Raw, what: str) -> None:
        """Among the ranks of this host. All ranks agree on it, so a mismatch fails them all."""
        with self._begin(what, [tensor]) as agreement:
            self.require_active(agreement, range(self.group.size))
            self._start_packed(exchanges.dense, [Packed([tensor], tensor.dtype)], agreement, True)

    def extreme(self, tensor: Raw, function: str, what: str) -> None:
        """Each rank compares all the tensors, because NCCL and MPI may each lose a NaN."""
        own = Raw(tensor)
        rows = empty(own.backend, (self.group.size * own.size,), own.dtype)
        agreement, work = self.gather(own, rows, what)

        def compare() -> None:
            best, *others = (rows.window(rank * own.size, own.dims) for rank in agreement.active())
            own.CopyData(best)
            for other in others:
                combine(function, own, other, own)

        then(work, compare, [own])

    def sum_sparse(
        self, tensors: Sequence[Raw], residual: Raw | None, exchange: SparseSum, what: str
    ) -> None:
        """The tensors count as one vector. The ranks' thresholds may differ."""
        choice = "by threshold" if exchange.top is None else f"top {exchange.top}"
        with self._begin(f"{what} ({choice})", tensors) as agreement:
            if tensors:
                lists = [tensors] if residual is None else [tensors, [residual]]
                self._start_packed(exchange, [Packed(each, kFloat32) for each in lists], agreement)

    def gather(self, own: Raw, rows: Raw, what: str) -> tuple[Round, Work]:
        with self._begin(what, [own]) as agreement:
            copy_unless_same(rows.window(self.group.rank * own.size, own.dims), own)
            return agreement, self.start(exchanges.Share(), [rows], agreement)

    def scatter_sum(self, terms: Raw, own: Raw, mean: bool, what: str) -> None:
        rank, ranks, own = self.group.rank, self.group.size, Raw(own)
        if terms.dtype == kInt and ranks > 1:  # Only a whole sum tells all ranks of an overflow.
            self.sum([total := terms.Clone()], what)
            own.CopyData(total.as_row_major().window(rank * own.size, own.dims))
            return
        with self._begin(what, [terms]) as agreement:
            self.require_active(agreement, range(ranks))
            terms = Packed([terms], kFloat32 if mean else terms.dtype).vector
            part = terms.window(rank * own.size, own.dims)
            total = own
            if ranks == 1:
                copy_unless_same(own, part)
                return
            if own.dtype != terms.dtype or (own.storage is part.storage and not is_same(own, part)):
                total = part.empty_like()
            work = self.start(exchanges.ScatterSum(), [total], agreement, [terms])
            if mean or total is not own:
                then(work, partial(combine, "divide", total, ranks if mean else 1, own), [own])

    def broadcast(self, tensors: Sequence[Raw], root: int, what: str) -> None:
        """Overwrite the tensors with those of one rank."""
        with self._begin(f"{what} from rank {root}", tensors) as agreement:
            self.require_active(agreement, [root])
            self._start_each(exchanges.Broadcast(root), tensors, agreement)

    def broadcast_array(self, array: NDArray[Any], root: int, what: str) -> None:
        """The same for a row-major host array of any type."""
        words = Raw((-(-array.nbytes // 4),), create_cpu_device(), kInt)
        content = array.reshape(-1).view(np.uint8)
        if self.group.rank == root:
            words.write().view(np.uint8)[: array.nbytes] = content
        self.broadcast([words], root, what)
        content[:] = words.read().view(np.uint8)[: array.nbytes]

    def _start_each(
        self, exchange: Described, tensors: Sequence[Raw], agreement: Round, half: bool = False
    ) -> None:
        """Once for each device and type. With `half`, float16 tensors go with float32 ones."""
        kinds: dict[tuple[object, int], list[Raw]] = {}
        for each in tensors:
            kinds.setdefault((each.backend, kFloat32 if half else each.dtype), []).append(each)
        for (_, dtype), alike in kinds.items():
            # With blocks of its own, a tensor is rounded as it would be alone.
            self._start_packed(exchange, [Packed(alike, dtype, BLOCK if half else 1)], agreement)

    def _start_packed(
        self, exchange: Described, packs: list[Packed], agreement: Round, local: bool = False
    ) -> None:
        work = self.start(exchange, [pack.vector for pack in packs], agreement, local=local)
        for pack in packs:
            if pack.copies:
                work = then(work, pack.unpack, [own for own, _ in pack.copies])


def raw_of(tensor: Any) -> Raw:
    raw = unwrap(tensor)
    if not isinstance(raw, Raw):
        raise ArgumentError(f"expected a tensor, not {type(tensor).__name__}")
    return raw


def check_floats(tensors: list[Raw], residual: Raw | None = None, name: str = "") -> None:
    """The arguments of a half or sparse sum. The caller knows the residual by this name."""
    everything = tensors if residual is None else [*tensors, residual]
    if any(each.dtype == kInt for each in everything):
        raise ArgumentError("the tensors must be floats, not int32")
    if len(devices := {str(each.device()) for each in everything}) > 1:
        raise ArgumentError(f"the tensors are on {' and '.join(sorted(devices))}")
    if residual is None:
        return
    if residual.size != (size := sum(each.size for each in tensors)):
        raise ArgumentError(f"the {name} has {residual.size} elements, but needs {size}")
    if any(each.storage is residual.storage for each in tensors):
        raise ArgumentError(f"the {name} shares its memory with a tensor to be summed")


@lru_cache(256)
def _topic_of_one(what: str, dims: tuple[int, ...], dtype: int, on_gpu: bool) -> str:
    return f"{what} of {NUMPY_TYPES[dtype].name} {dims} on {'a GPU' if on_gpu else 'the CPU'}"


def _topic(what: str, tensors: Sequence[Raw]) -> str:
    shapes = [(t.dims, t.dtype, t.device().id() >= 0) for t in tensors]
    if len(tensors) == 1:
        return _topic_of_one(what, *shapes[0])
    size = sum(each.size for each in tensors)
    return f"{what} of {len(tensors)} tensors, {size} elements, shapes #{fingerprint(shapes)}"
