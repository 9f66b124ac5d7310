"""Sums of a program's tensors over the ranks.

Those of floats return at once, and each storage's gate orders every later use.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import NUMPY_TYPES, empty, from_array, kFloat32, kInt
from singa._core.tensor import Tensor as Raw
from singa.device import create_cpu_device
from singa.dist import uneven
from singa.dist.control.group import Round
from singa.dist.job import Job
from singa.dist.transport import exchanges, tracing
from singa.dist.transport.base import Stats, Work
from singa.dist.transport.codec import BLOCK
from singa.dist.transport.exchanges import Described, Selection
from singa.errors import ArgumentError
from singa.profiling import timing


def fingerprint(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=6).hexdigest()


def lay_out(tensors: Sequence[Raw], dtype: int, alignment: int) -> tuple[Raw, list[int]]:
    """A vector with room for the tensors, and where each starts. The gaps are zeros."""
    padded = (-(-each.size // alignment) * alignment for each in tensors[:-1])
    starts = list(accumulate(padded, initial=0))
    vector = empty(tensors[0].backend, (starts[-1] + tensors[-1].size,), dtype)
    if alignment > 1:
        vector.SetFloatValue(0)
    return vector, starts


class Collectives:
    newest: ClassVar["Collectives | None"] = None
    """What a layer uses that needs the other ranks."""

    def __init__(self, job: Job) -> None:
        self.job, self.group = job, job.group
        self.stats = Stats()
        self._active = self.group.size
        Collectives.newest = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Collectives":
        return self

    @property
    def contributors(self) -> int:
        """How many ranks added to the latest sums: all, except within `join()`."""
        return self._active if self.job.uneven else self.group.size

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Around checks of arguments, so that ranks whose own are good do not wait for this one."""
        try:
            yield
        except ArgumentError as error:
            if self.group.size > 1 and not self.group.failure:
                self.group.propose(f"{what} with a bad argument ({error})")
            raise ArgumentError(f"{what}: {error}") from None

    @contextmanager
    def all_or_nothing(
        self, topic: str, tensors: Sequence[Raw], value: Any = None
    ) -> Iterator[Round]:
        """Propose some exchanges. A rank that starts only part of them is out of step for good."""
        for device in dict.fromkeys(each.device() for each in tensors):
            self.job.transport(device)  # Opening one takes rounds of its own.
        agreement = self.group.propose(topic, value, optional=True)
        if self.job.uneven:
            self._active = len(agreement.active())
        try:
            yield agreement
        except BaseException as error:
            if self.group.size > 1:  # A rank that is alone has nobody to be out of step with.
                rank, kind = self.group.rank, type(error).__name__
                self.group.abandon(f"rank {rank} raised {kind} in {topic}: {error}")
            raise
        if not tensors:
            agreement.values()

    def start(self, exchange: Described, vectors: Sequence[Raw], agreement: Round) -> Work:
        transport = self.job.transport(vectors[0].device())
        if self.job.uneven:
            uneven.announce(self.job, exchange, vectors[0])
        start = partial(transport.start, tracing.traced(exchange, vectors[0]), vectors, agreement)
        if timing.times_operations():
            name = f"exchange of {vectors[0].size} elements"
            with timing.operation(name, communication=True):
                work = start(self.stats)
                work.wait()
        else:
            work = start(self.stats)
        if self.group.size > 1:
            self.stats.exchanges += 1
        return _gate(work, vectors)

    def sum(self, tensors: Sequence[Raw], what: str, half: bool = False) -> list[Work]:
        """One exchange for each device and type.

        Integers stay exact, even with `half`. If a sum of theirs does not fit, all ranks raise, and
        no tensor changes.
        """
        counts = [each for each in tensors if each.dtype == kInt and self.group.size > 1]
        others = [each for each in tensors if each.dtype != kInt] if counts else tensors
        with self.all_or_nothing(f"{what} of {_describe(tensors)}", tensors) as agreement:
            totals = self._wide_sums(counts, agreement)
            misfits = [
                misfit for total in totals for misfit in total[total != total.astype(np.int32)][:1]
            ]
            if not misfits:
                for each, total in zip(counts, totals, strict=True):
                    each.copy_from_array(total)
                works = self._start_sums(others, agreement, half)
        if misfits:
            raise ArgumentError(
                f"{what}: a sum over the ranks is {misfits[0]:,}, which does not fit in int32."
                " Count in larger units, or in float32"
            )
        return works

    def _start_sums(self, tensors: Sequence[Raw], agreement: Round, half: bool) -> list[Work]:
        kinds: dict[tuple[object, int], list[Raw]] = {}
        for each in tensors:
            dtype = kFloat32 if half and each.dtype != kInt else each.dtype
            kinds.setdefault((each.backend, dtype), []).append(each)
        works = []
        for (_, dtype), alike in kinds.items():
            is_half = half and dtype != kInt
            # With blocks of its own, a tensor is rounded as it would be alone.
            packed = _Packed(alike, dtype, BLOCK if is_half else 1)
            exchange: Described = exchanges.HalfSum() if is_half else exchanges.dense
            works.append(self._start_packed(exchange, [packed], agreement))
        return works

    def _wide_sums(self, tensors: Sequence[Raw], agreement: Round) -> list[NDArray[np.int64]]:
        """The true sums of int32 tensors, for which the host waits.

        The upper and lower 16 bits are summed apart, which cannot wrap on up to 32,768 ranks.
        """
        arrays = [each.to_array().reshape(-1) for each in tensors]
        halves = [
            from_array([array >> 16, array & 0xFFFF], each.device(), kInt)
            for each, array in zip(tensors, arrays, strict=True)
        ]
        self._start_sums(halves, agreement, half=False)
        sums = [each.to_array().astype(np.int64) for each in halves]
        return [(upper << 16) + lower for upper, lower in sums]

    def _sum_with_zeros(self, tensors: Sequence[Raw], what: str) -> None:
        """Only one rank's terms are not zeros, so no integer can overflow."""
        with self.all_or_nothing(f"{what} of {_describe(tensors)}", tensors) as agreement:
            self._start_sums(tensors, agreement, half=False)

    def sum_sparse(
        self, tensors: Sequence[Raw], residual: Raw | None, selection: Selection, what: str
    ) -> list[Work]:
        """The tensors count as one vector."""
        size = sum(each.size for each in tensors)
        topic = f"{what} ({selection.describe(size)}) of {_describe(tensors)}"
        with self.all_or_nothing(topic, tensors) as agreement:
            if not tensors:
                return []
            lists = [tensors] if residual is None else [tensors, [residual]]
            packs = [_Packed(each, kFloat32, 1) for each in lists]
            return [self._start_packed(exchanges.SparseSum(selection, size), packs, agreement)]

    def broadcast(self, tensors: Sequence[Raw], root: int, what: str) -> None:
        """Overwrite the tensors with those of one rank."""
        values = [each.Clone() for each in tensors]
        if self.group.rank != root:
            for value in values:
                value.SetFloatValue(-0.0)  # Adding it changes no number, so a sum broadcasts.
        self._sum_with_zeros(values, what)
        for own, value in zip(tensors, values, strict=True):
            own.CopyData(value)

    def broadcast_array(self, array: NDArray[Any], root: int, what: str) -> None:
        """The same for a row-major host array of any type."""
        words = Raw((-(-array.nbytes // 4),), create_cpu_device(), kInt)
        content = array.reshape(-1).view(np.uint8)
        if self.group.rank == root:
            words.write().view(np.uint8)[: array.nbytes] = content
        self._sum_with_zeros([words], what)
        content[:] = words.read().view(np.uint8)[: array.nbytes]

    def _start_packed(self, exchange: Described, packs: list["_Packed"], agreement: Round) -> Work:
        work = self.start(exchange, [pack.vector for pack in packs], agreement)
        copies = [pair for pack in packs for pair in pack.copies]
        return _gate(_Unpacking(work, copies), [own for own, _ in copies]) if copies else work


def _gate(work: Work, tensors: Sequence[Raw]) -> Work:
    for storage in {each.storage for each in tensors}:
        storage.defer(work)
    return work


def _describe(tensors: Sequence[Raw]) -> str:
    shapes = [(t.dims, NUMPY_TYPES[t.dtype].name, t.device().id() >= 0) for t in tensors]
    if len(tensors) == 1:
        dims, dtype, on_gpu = shapes[0]
        return f"{dtype} {dims} on {'a GPU' if on_gpu else 'the CPU'}"
    size = sum(each.size for each in tensors)
    return f"{len(tensors)} tensors, {size} elements, shapes #{fingerprint(shapes)}"


class _Packed:
    """Tensors as one vector, in logical order: the tensor itself where it can be, else a copy."""

    def __init__(self, tensors: Sequence[Raw], dtype: int, alignment: int) -> None:
        self.vector = tensors[0]
        self.copies: list[tuple[Raw, Raw]] = []
        if len(tensors) > 1 or self.vector.dtype != dtype or not self.vector.is_row_major():
            self.vector, starts = lay_out(tensors, dtype, alignment)
            for each, start in zip(tensors, starts, strict=True):
                if each.size:
                    copy = self.vector.window(start, each.dims)
                    copy.CopyData(each)
                    self.copies.append((Raw(each), copy))


class _Unpacking:
    """An exchange of copies, which go back when it is first waited for."""

    def __init__(self, work: Work, copies: list[tuple[Raw, Raw]]) -> None:
        self._work, self._copies = work, copies

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> None:
        if self._copies:
            self._work.wait()
            copies, self._copies = self._copies, []  # Writing to each comes back here, by its gate.
            for original, copy in copies:
                original.CopyData(copy)
