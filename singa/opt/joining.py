"""The end of `join()`: every optimizer that took steps catches up with the rank that took most."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import count
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singa._runtime.weak import WeakIdDict
from singa.dist.collectives import Collectives
from singa.dist.control.group import Group
from singa.dist.job import Job
from singa.opt.base import Optimizer, is_bookkeeping
from singa.opt.schedules import DecayScheduler
from singa.tensor import Tensor, to_numpy

if TYPE_CHECKING:
    from singa.opt.distributed import DistOpt

_DEEPEST = 6


class _Entry(NamedTuple):
    holder: Any
    key: Any
    value: Any
    declared: bool
    """Whether `get_states` gives it. Anything else is state only if the steps change it."""

    def kind(self) -> str:
        if isinstance(self.value, Real):
            return "number"
        return f"{type(self.value).__name__} {self.value.shape} {self.value.dtype}"

    def digest(self) -> object:
        if isinstance(self.value, Real):
            return self.value
        value = to_numpy(self.value) if isinstance(self.value, Tensor) else self.value
        return zlib.crc32(value.tobytes())


class Members:
    """The DistOpts of one job, numbered by their first steps, which all ranks take together."""

    _of_job: WeakIdDict[Job, Members] = WeakIdDict()

    def __init__(self) -> None:
        self.numbers: WeakIdDict[DistOpt, int] = WeakIdDict()
        self.joining: list[DistOpt] = []
        """Those whose `join()` the program is in."""
        self._next_number = count()
        self._before: dict[int, dict[str, object]] = {}
        """Of those that have stepped in this `join()`: the digests of what they held before."""

    @classmethod
    def of(cls, job: Job) -> Members:
        members: Members | None = cls._of_job.get(job)
        if members is None:
            members = cls._of_job[job] = cls()
            job.group.on_abort = members._mark_half_applied
        return members

    def _mark_half_applied(self) -> None:
        """Their steps returned once the updates were queued, and those now get unfinished sums."""
        for member, _ in self.numbers.items():
            member.opt.half_applied = True

    def note_step(self, member: DistOpt) -> None:
        number = self.numbers.get(member)
        if number is None:
            number = self.numbers[member] = next(self._next_number)
        if self.joining and number not in self._before:
            entries = _entries(member.opt).items()
            self._before[number] = {path: e.digest() for path, e in entries if not e.declared}

    def begin_join(self) -> None:
        self._before = {}

    def stepped(self) -> list[DistOpt]:
        return [member for member, number in self.numbers.items() if number in self._before]

    def follow(self, leader: int, group: Group) -> None:
        """All ranks call this."""
        alive = {number: member for member, number in self.numbers.items()}
        said = group.gather("catching up", [list(alive), list(self._before), Group.step])
        stepped = {number for _, numbers, _ in said for number in numbers}
        # The garbage collectors free a dropped optimizer at different moments.
        for number in sorted(stepped.intersection(*(numbers for numbers, _, _ in said))):
            _follow(alive[number], leader, self._before.get(number, {}))
        Group.step = said[leader][2]


def _follow(member: DistOpt, leader: int, before: dict[str, object]) -> None:
    collectives, optimizer = member.communicator.collectives, member.opt
    consistency = member.scheduler.consistency
    parameters = [each.data for each in member.replicas.shared()]
    collectives.broadcast(parameters, leader, "catching up")
    own = [optimizer.iter, member.partial.calls, consistency.steps, optimizer._skipped.counts()]
    said = collectives.group.gather("catching up", own)
    steps, member.partial.calls, consistency.steps, skips = said[leader]
    optimizer._skipped.restore(*skips)
    while optimizer.iter < steps:  # A subclass refreshes its schedules there.
        earlier = optimizer.iter
        optimizer.step()
        optimizer.iter = max(optimizer.iter, earlier + 1)
    _copy_state(collectives, _entries(optimizer), leader, before)


def _copy_state(
    collectives: Collectives, entries: dict[str, _Entry], leader: int, before: dict[str, object]
) -> None:
    leads = collectives.group.rank == leader
    offer = {
        path: [each.kind(), np.asarray(each.value).item() if each.kind() == "number" else None]
        for path, each in entries.items()
        if not leads or each.declared or each.digest() != before.get(path)
    }
    said = collectives.group.gather("catching up", offer)
    tensors = []
    for path, (kind, number) in sorted(said[leader].items()):
        if any(theirs.get(path, [None])[0] != kind for theirs in said):
            continue
        holder, key, value, _ = entries[path]
        if isinstance(value, Tensor):
            tensors.append(value.data)
        elif isinstance(value, np.ndarray):
            collectives.broadcast_array(copy := np.array(value, order="C"), leader, "catching up")
            value[...] = copy
        elif not leads:
            holder[key] = type(value)(number) if isinstance(value, np.number) else number
    collectives.broadcast(tensors, leader, "catching up")


def _entries(optimizer: Optimizer) -> dict[str, _Entry]:
    """Its tensors, arrays and numbers, by paths that mean the same on all ranks."""
    names = optimizer.names.by_id

    def walk(path: str, holder: Any, declared: bool, depth: int) -> Iterator[tuple[str, _Entry]]:
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            # A subclass may keep its state by parameter, or by the parameter's id.
            name = names.get(id(key) if isinstance(key, Tensor) else key, key)
            if not isinstance(name, str | int):
                continue
            inner = vars(value) if isinstance(value, DecayScheduler) else value
            if _is_data(value) or (isinstance(value, Real) and not isinstance(holder, tuple)):
                yield f"{path}/{name}", _Entry(holder, key, value, declared)
            elif isinstance(inner, dict | list | tuple) and depth < _DEEPEST:
                yield from walk(f"{path}/{name}", inner, declared, depth + 1)

    states = optimizer.get_states() if names else {}
    entries = {p: e for p, e in walk("states", states, True, 0) if _is_data(e.value)}
    listed = {id(each.value) for each in entries.values()}
    for path, each in walk("", vars(optimizer), False, 0):
        attribute = path.split("/")[1]
        is_own = attribute == "default_config" or not is_bookkeeping(attribute)
        if is_own and id(each.value) not in listed:
            entries[path] = each
    return entries


def _is_data(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not value.dtype.hasobject
    return isinstance(value, Tensor) and not value.is_empty()
