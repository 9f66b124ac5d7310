"""Sums over the ranks. They return at once; the storage's gate orders every later use."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from singa._core.tensor import NUMPY_TYPES, empty
from singa._core.tensor import Tensor as Raw
from singa.dist.group import Group, Round
from singa.dist.job import Job
from singa.dist.transport import Transport, Work


def fingerprint(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=6).hexdigest()


@contextmanager
def all_or_nothing(group: Group, topic: str) -> Iterator[Round]:
    """Propose some exchanges. A rank that starts only part of them is out of step for good."""
    agreement = group.propose(topic)
    try:
        yield agreement
    except BaseException as error:
        group.abandon(f"rank {group.rank} raised {type(error).__name__} in {topic}: {error}")
        raise


def start_sum(job: Job, tensors: Sequence[Raw], what: str) -> list[Work]:
    """One exchange for each device and type. The order of the elements is the logical one."""
    kinds: dict[tuple[Transport, object, int], list[Raw]] = {}
    for each in tensors:
        kinds.setdefault((job.transport(each.device()), each.backend, each.dtype), []).append(each)
    shapes = [(each.dims, NUMPY_TYPES[each.dtype].name, each.device().id() >= 0) for each in tensors]
    if len(tensors) == 1:
        dims, dtype, on_gpu = shapes[0]
        topic = f"{what} of {dtype} {dims} on {'a GPU' if on_gpu else 'the CPU'}"
    else:
        size = sum(each.size for each in tensors)
        topic = f"{what} of {len(tensors)} tensors, {size} elements, shapes #{fingerprint(shapes)}"
    with all_or_nothing(job.group, topic) as agreement:
        if not kinds:
            agreement.values()
        return [_start(transport, alike, agreement) for (transport, *_), alike in kinds.items()]


def _start(transport: Transport, tensors: list[Raw], agreement: Round) -> Work:
    if len(tensors) == 1 and tensors[0].is_row_major():
        work = transport.all_reduce(tensors[0], agreement)
    else:
        work = _Packed(transport, tensors, agreement)
    for storage in {each.storage for each in tensors}:
        storage.defer(work)
    return work


class _Packed:
    """A sum of copies, laid end to end, which go back when it is first waited for."""

    def __init__(self, transport: Transport, tensors: list[Raw], agreement: Round) -> None:
        *starts, size = accumulate((each.size for each in tensors), initial=0)
        buffer = empty(tensors[0].backend, (size,), tensors[0].dtype)
        self._pairs = [
            (Raw(each), buffer.window(start, each.dims))
            for each, start in zip(tensors, starts, strict=True)
        ]
        for original, copy in self._pairs:
            copy.CopyData(original)
        self._work = transport.all_reduce(buffer, agreement)

    def done(self) -> bool:
        return self._work.done()

    def wait(self) -> None:
        if self._pairs:
            self._work.wait()
            pairs, self._pairs = self._pairs, []  # Writing to each comes back here, by its gate.
            for original, copy in pairs:
                original.CopyData(copy)
