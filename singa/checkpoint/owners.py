"""The state that an owner declares. Each value comes back whole, or not at all and says so."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from singa import state
from singa._portable.attributes import NotPortableError, Translator, put
from singa._portable.tree import KEEP, Boxed, SavedShards
from singa.errors import ArgumentError, DataError
from singa.opt import DecayScheduler, Optimizer
from singa.opt.base import is_bookkeeping

Change = Callable[[], object]

_ABSENT = Boxed("unset", None)


def marked(value: Any, kind: state.Kind | None) -> Any:
    """With what another number of ranks gets, unless that is the mean."""
    if isinstance(kind, state.Sharded):
        return Boxed("sharded", value)
    if isinstance(kind, state.PerRank) and kind.resize != "mean":
        return Boxed(kind.resize, value)
    return value


class Saving:
    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._outer: list[object] = []
        self.owners: set[int] = set()
        self.warnings: list[str] = []

    def owner(self, owner: state.Owner, *apart: object) -> Boxed:
        """Links back to an outer owner are left out, and so are those to the ones saved `apart`."""
        if isinstance(owner, Optimizer):
            self._require_parameters(owner)
        self.owners.add(id(owner))
        outer, self._outer = self._outer, [*self._outer, owner, *apart]
        values, listed = {}, owner.get_states() if isinstance(owner, Optimizer) else ()
        self._warn_of_undeclared(owner)
        for name, kind in state.declared(owner).items():
            what = f"{type(owner).__name__}.{name}"
            if (value := getattr(owner, name, _ABSENT)) is _ABSENT:
                raise ArgumentError(f"checkpoint: {what} is declared, but does not exist")
            if name in listed or any(value is each for each in self._outer):
                continue
            try:
                values[name] = marked(self._translator.portable(value, self._inner), kind)
            except NotPortableError as error:
                if not isinstance(kind, state.Undeclared):
                    raise ArgumentError(f"checkpoint: {what} {error}") from None
                if self._translator.holds_numbers(value):
                    self.warnings.append(
                        f"the checkpoint lacks {what}, which has arrays in objects that cannot be"
                        " saved. Keep them in lists and dicts, or give those objects declare_state."
                    )
        self._outer = outer
        return Boxed("owner", [type(owner).__name__, values])

    def _warn_of_undeclared(self, owner: state.Owner) -> None:
        declared = state.declared(owner, unsaved=True)
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, state.PerParameter) and value and name not in declared:
                self.warnings.append(
                    f"the checkpoint lacks {type(owner).__name__}.{name}; add it to declare_state"
                )

    def _inner(self, owner: state.Owner) -> Boxed:
        if any(owner is each for each in self._outer):
            raise NotPortableError("holds its own owner")
        return self.owner(owner)

    def _require_parameters(self, optimizer: Optimizer) -> None:
        for parameter in optimizer.parameters_in_use():
            if id(parameter) not in self._translator.paths:
                raise ArgumentError(
                    f"checkpoint.save: the optimizer trains {parameter.name} {parameter.shape},"
                    " which the model does not hold. Pass an object or a list that holds all"
                    " parameters."
                )


class _MismatchError(DataError):
    """What was saved is of another kind than what the program has."""


class Loading:
    """Its methods check, and give the changes to make if all else fits too."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._outer: list[object] = []
        self.warnings: list[str] = []

    def owner(self, owner: Any, saved: Boxed, *apart: object, label: str = "") -> list[Change]:
        saved_class, values = saved.content
        own_class, kinds = type(owner).__name__, state.declared(owner)
        if isinstance(owner, Optimizer) and saved_class != own_class:
            raise DataError(
                f"it has the optimizer {saved_class}, not {own_class}; with None, only the model is"
                " loaded"
            )
        if isinstance(owner, DecayScheduler) and saved_class not in (None, own_class):
            raise _MismatchError(f"it has the schedule {saved_class}, not {own_class}")
        label = label if own_class.startswith("_") else own_class
        outer, self._outer = self._outer, [*self._outer, owner, *apart]
        try:
            return [*self._values(owner, kinds, dict(values), label)]
        finally:
            self._outer = outer

    def _values(
        self, owner: Any, kinds: dict[str, state.Kind], saved: dict[str, Any], label: str
    ) -> Iterator[Change]:
        changes: list[Change] = []
        live: dict[str, Any] = {}
        for name in kinds | saved:
            kind = kinds.get(name) or _kind_of_new(owner, name)
            mine = state.present(owner, name) if name in kinds else None if kind else _ABSENT
            value = saved.get(name, _ABSENT)
            if isinstance(value, SavedShards):
                value = value.read(own=isinstance(kind, state.Sharded))
            if value is KEEP or any(mine is each for each in self._outer):
                continue
            try:
                if value is _ABSENT or mine is _ABSENT:
                    if not (isinstance(kind, state.Undeclared) or _are_empty(mine, value)):
                        raise _MismatchError
                elif _holds_owner(mine) or _holds_owner(value) or _is_read_only(owner, name):
                    changes += list(self._owners(mine, value, label))
                elif self._takes(mine, value, kind):
                    on_host = isinstance(kind, state.Sharded)
                    live[name] = self._translator.live(value, mine, on_host=on_host)
            except _MismatchError:
                if isinstance(owner, DecayScheduler) and not isinstance(value, str):
                    raise  # Parts of two schedules make no sense together.
                self.warnings.append(
                    f"{label}.{name} stays as the program has it, {_shown(mine)};"
                    f" it was saved as {_shown(value)}"
                )
        if hasattr(type(owner), "check_state"):
            self.warnings += owner.check_state(live) or ()
        yield from (partial(put, owner, name, value) for name, value in live.items())
        yield from changes

    def _takes(self, mine: Any, saved: Any, kind: state.Kind | None) -> bool:
        if isinstance(kind, state.Undeclared):
            if isinstance(mine, str) and mine != saved:
                raise _MismatchError  # It may be a state, or where this run keeps its log.
            if not self._translator.is_portable(mine):
                if saved is None:  # The program has since given it a function or a file.
                    return False
                raise _MismatchError
        elif isinstance(mine, int | float) and isinstance(saved, str | list | dict):
            raise _MismatchError  # Such as format 1's schedule, where the program has a number.
        return True

    def _owners(self, mine: Any, saved: Any, label: str) -> Iterator[Change]:
        """Owners are not made from a file, so the program must have the same ones in its place."""
        match saved, mine:
            case Boxed("owner", [kind, _]), _ if state.is_owner(mine) and (
                kind == type(mine).__name__ or isinstance(mine, Optimizer)
            ):
                yield from self.owner(mine, saved, label=label)
            case dict(), DecayScheduler() if _has_same_parts(mine, saved):
                yield from self.owner(mine, Boxed("owner", [None, saved]))
            case list() | tuple(), list() | tuple() if len(saved) == len(mine):
                for each, item in zip(mine, saved, strict=True):
                    yield from self._owners(each, item, label)
            case dict(), Mapping() if len(saved) == len(mine):
                for key, item in saved.items():
                    yield from self._owners(mine.get(self._translator.live(key)), item, label)
            case _ if not (_are_empty(mine, saved) or self._translator.is_same(mine, saved)):
                raise _MismatchError


def _is_read_only(owner: object, name: str) -> bool:
    attribute = getattr(type(owner), name, None)
    return isinstance(attribute, property) and attribute.fset is None


def _kind_of_new(owner: object, name: str) -> state.Kind | None:
    """A program's own optimizer or schedule may create attributes in its steps."""
    if not isinstance(owner, Optimizer | DecayScheduler):
        return None
    if callable(getattr(type(owner), name, None)) or (
        isinstance(owner, Optimizer) and is_bookkeeping(name)
    ):
        raise DataError(f"its {name} is not what a {type(owner).__name__} keeps there")
    return state.Undeclared()


def _holds_owner(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Mapping | list | tuple) and depth < 16:
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_owner(each, depth + 1) for each in items)
    return value.kind == "owner" if isinstance(value, Boxed) else state.is_owner(value)


def _are_empty(*values: Any) -> bool:
    """Whether no state is at stake, as between two strategies that keep none."""
    return all(map(_is_empty, values))


def _is_empty(value: Any) -> bool:
    if isinstance(value, Boxed) and value.kind == "owner":
        return not value.content[1]
    if state.is_owner(value):
        return not state.declared(value)
    return value is None or value is _ABSENT or (isinstance(value, Mapping) and not value)


def _has_same_parts(schedule: DecayScheduler, saved: Mapping[str, Any]) -> bool:
    """Format 1 does not name a schedule's class, and has only its numbers, text and lists."""
    own = {name: getattr(schedule, name) for name in state.declared(schedule)}
    if type(schedule).__module__.startswith("singa."):
        return own.keys() == saved.keys()
    return all(name in saved for name, value in own.items() if isinstance(value, int | float | str))


def _shown(value: Any) -> str:
    match value:
        case Boxed("owner", [str(kind), _]) | Boxed(kind, _):
            return f"{kind!s:.80}"
        case dict():
            return f"a schedule or dict of {', '.join(map(str, value)):.200}"
        case bool() | int() | float() | str() | None:
            return f"{value!r:.80}"
    return type(value).__name__
