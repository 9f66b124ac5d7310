"""The end of `join()`: every optimizer that took steps catches up with the rank that took most."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import count
from numbers import Real
from operator import setitem
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singa import state
from singa._portable import sharing
from singa._runtime.weak import WeakIdDict
from singa.dist.collectives import Collectives
from singa.dist.control.group import Group
from singa.dist.job import Job
from singa.layer.replication import owners_around
from singa.opt.base import is_bookkeeping
from singa.tensor import Tensor, to_numpy

if TYPE_CHECKING:
    from singa.opt.distributed import DistOpt


class _Entry(NamedTuple):
    value: Any
    assign: Callable[[Any], None]
    declaration: state.Kind
    """What is undeclared counts as shared only if the steps change it."""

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

    def __init__(self, job: Job) -> None:
        self.numbers: WeakIdDict[DistOpt, int] = WeakIdDict()
        self.joining: list[DistOpt] = []
        """Those whose `join()` the program is in."""
        self._next_number = count()
        self.before: dict[int, dict[str, object]] = {}
        """Of those that have stepped in this `join()`: the digests of what they held before."""
        job.group.on_abort = self._mark_half_applied

    def _mark_half_applied(self) -> None:
        """Their steps returned once the updates were queued, and those now get unfinished sums."""
        for member, _ in self.numbers.items():
            member.opt.half_applied = True

    def note_step(self, member: DistOpt) -> None:
        number = self.numbers.get(member)
        if number is None:
            number = self.numbers[member] = next(self._next_number)
        if self.joining and number not in self.before:
            entries = _entries(member, state.Undeclared()).items()
            self.before[number] = {path: each.digest() for path, each in entries}

    def stepped(self) -> list[DistOpt]:
        return [member for member, number in self.numbers.items() if number in self.before]

    def follow(self, leader: int, group: Group) -> None:
        """All ranks call this."""
        alive = {number: member for member, number in self.numbers.items()}
        said = group.gather("catching up", [list(alive), list(self.before), Group.step])
        stepped = {number for _, numbers, _ in said for number in numbers}
        # The garbage collectors free a dropped optimizer at different moments.
        for number in sorted(stepped.intersection(*(numbers for numbers, _, _ in said))):
            _follow(alive[number], leader, self.before.get(number, {}))
        Group.step = said[leader][2]


members_of = cache(Members)


def _follow(member: DistOpt, leader: int, before: dict[str, object]) -> None:
    collectives = member.communicator.collectives
    tensors = member.replicas.shared()
    collectives.broadcast([each.data for each in tensors], leader, "catching up")
    # These first: an optimizer takes the steps that it has missed, which may change the rest.
    unsaved = _entries(member, state.UNSAVED).items()
    counts = {path: each for path, each in unsaved if each.kind() == "number"}
    _copy_state(collectives, counts, leader, before)
    _copy_state(collectives, _entries(member), leader, before)
    sharing.share(_declared(member, tensors), tensors, collectives, leader)


def _declared(member: DistOpt, tensors: list[Tensor]) -> dict[str, sharing.Attribute]:
    """Of its strategy, its layers and the program's optimizer. These may have changed in form."""
    attributes = {
        path: each
        for path, each in sharing.shared_attributes("optimizer", member.opt).items()
        if not (is_bookkeeping(each.name) or each.name in member.opt.state_names)
    }
    for path, owner in ({"strategy": member._strategy} | owners_around(tensors)).items():
        attributes |= sharing.shared_attributes(path, owner)
    return attributes


def _copy_state(
    collectives: Collectives, entries: dict[str, _Entry], leader: int, before: dict[str, object]
) -> None:
    leads = collectives.group.rank == leader
    offer = {
        path: [each.kind(), np.asarray(each.value).item() if each.kind() == "number" else None]
        for path, each in entries.items()
        if not leads or each.declaration != state.Undeclared() or each.digest() != before.get(path)
    }
    said = collectives.group.gather("catching up", offer)
    tensors = []
    for path, (kind, number) in sorted(said[leader].items()):
        if any(theirs.get(path, [None])[0] != kind for theirs in said):
            continue
        value, assign, _ = entries[path]
        if isinstance(value, Tensor):
            tensors.append(value.data)
        elif isinstance(value, np.ndarray):
            collectives.broadcast_array(copy := np.array(value, order="C"), leader, "catching up")
            value[...] = copy
        elif number != value:
            assign(type(value)(number) if isinstance(value, np.number) else number)
    collectives.broadcast(tensors, leader, "catching up")


def _entries(member: DistOpt, only: state.Kind | None = None) -> dict[str, _Entry]:
    """The tensors, arrays and numbers that the ranks share, by paths that mean the same on all."""
    names: dict[Any, Any] = member.opt.names.by_id
    entries, seen = dict[str, _Entry](), dict[int, object]()

    def visit(path: str, value: Any, assign: Any, declared: state.Kind) -> None:
        if isinstance(value, Real) and assign:
            entries[path] = _Entry(value, assign, declared)
        if id(value) in seen:
            return
        seen[id(value)] = value
        if _is_data(value):
            entries[path] = _Entry(value, assign, declared)
        elif state.is_owner(value):
            for name, kind in state.declared(value, unsaved=True).items():
                if isinstance(kind, state.Shared | state.Undeclared):
                    own, put = state.present(value, name), partial(object.__setattr__, value, name)
                    visit(f"{path}/{name}", own, put, kind)
        elif isinstance(value, Mapping | list | tuple):
            for key, each in list(
                value.items() if isinstance(value, Mapping) else enumerate(value)
            ):
                # State may be kept by parameter, or by the parameter's id.
                place = names.get(id(key) if isinstance(key, Tensor) else key, key)
                if isinstance(place, str | int):
                    store = partial(setitem, value, key) if hasattr(value, "__setitem__") else None
                    visit(f"{path}/{place}", each, store, declared)

    with warnings.catch_warnings():  # An optimizer may have outlived one model and met another.
        warnings.filterwarnings("ignore", ".* has dropped its state")
        visit("", member, None, state.Shared())
    return {path: each for path, each in entries.items() if only in (None, each.declaration)}


def _is_data(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not value.dtype.hasobject
    return isinstance(value, Tensor) and not value.is_empty()
