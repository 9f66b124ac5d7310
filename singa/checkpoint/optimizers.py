"""An optimizer's part of a checkpoint. Each setting comes back whole, or not at all and says so."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from singa.checkpoint.attributes import NotPortableError, Translator, put
from singa.checkpoint.tree import Boxed
from singa.errors import ArgumentError, DataError
from singa.opt import DecayScheduler, Optimizer
from singa.opt.base import is_bookkeeping
from singa.tensor import Tensor

Change = Callable[[], object]

_ABSENT = object()


class Saving:
    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self._open: list[object] = []
        self.warnings: list[str] = []

    def optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        paths = self._translator.paths
        for parameter in optimizer.names:
            # Not a layer that the program has since replaced.
            in_use = optimizer.last_updated.get(parameter, -2) >= optimizer.iter - 1
            if id(parameter) not in paths and parameter.stores_grad and in_use:
                raise ArgumentError(
                    f"checkpoint.save: the optimizer trains {parameter.name} {parameter.shape},"
                    " which the model does not hold. Pass an object or a list that holds all"
                    " parameters."
                )
        states = optimizer.get_states()
        # A program's own optimizer may keep state that its `get_states` does not mention.
        others = {
            name: value
            for name, value in vars(optimizer).items()
            if not (name in states or is_bookkeeping(name))
        }
        groups: dict[int, tuple[list[str], dict[str, Any]]] = {}
        for parameter, config in optimizer._configs.items():
            if id(parameter) in paths:
                groups.setdefault(id(config), ([], config))[0].append(paths[id(parameter)])
        return {
            "kind": type(optimizer).__name__,
            "names": {paths[id(p)]: name for p, name in optimizer.names.items() if id(p) in paths},
            "states": states,
            "attributes": self._values(optimizer, others),
            "settings": self._values(optimizer, optimizer.default_config),
            "groups": [[group, self._values(optimizer, own)] for group, own in groups.values()],
            "lr_until_next_step": optimizer._lr_until_next_step,
            "half_applied": optimizer.half_applied,
        }

    def _values(self, owner: object, values: Mapping[str, Any]) -> dict[str, Any]:
        self._open.append(owner)
        saved = {}
        for name, value in values.items():
            try:
                if not any(value is each for each in self._open):  # A link back to its owner.
                    saved[name] = self._value(value)
            except NotPortableError:
                if self._translator.holds_numbers(value):
                    self.warnings.append(
                        f"the checkpoint lacks {type(owner).__name__}.{name}, which has arrays in"
                        " objects that cannot be saved. Keep them in lists and dicts, or give the"
                        " optimizer get_states and set_states."
                    )
        self._open.pop()
        return saved

    def _value(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            return Boxed("optimizer", self.optimizer(value))
        if isinstance(value, DecayScheduler):
            return Boxed("schedule", [type(value).__name__, self._values(value, _parts_of(value))])
        if isinstance(value, list | tuple) and any(isinstance(v, DecayScheduler) for v in value):
            return Boxed("schedules", [*map(self._value, value)])
        return self._translator.portable(value)


def _parts_of(schedule: DecayScheduler) -> dict[str, Any]:
    """`optimizer.lr` of a number is a view of that optimizer's settings."""
    return {name: value for name, value in vars(schedule).items() if name != "_config"}


class _MismatchError(Exception):
    """What was saved is of another kind than what the program has."""


class Loading:
    """Its methods check, and give the changes to make if all else fits too."""

    def __init__(self, translator: Translator, fitting: Callable[[str, Any, str], Tensor]) -> None:
        self._translator, self._fitting = translator, fitting
        self.warnings: list[str] = []

    def optimizer(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> list[Change]:
        kind, tensors = type(optimizer).__name__, self._translator.tensors
        if saved["kind"] != kind:
            raise DataError(
                f"it has the optimizer {saved['kind']}, not {kind}; with None, only the model is"
                " loaded"
            )
        names = {tensors[path]: str(name) for path, name in saved["names"].items()}
        chosen = optimizer._chosen
        if names and chosen is not None and not any(each in chosen for each in names):
            raise DataError(
                f"its {kind} trained {next(iter(saved['names']))} and none of this one's params;"
                " give the optimizers in the order, or under the names, that they were saved with"
            )
        states, attributes = dict(saved["states"]), dict(saved["attributes"])
        self._check_states(optimizer, states, saved["names"])
        if any(
            is_bookkeeping(k) or callable(getattr(type(optimizer), k, None)) for k in attributes
        ):
            raise DataError("its optimizer has attributes where the optimizer keeps other things")
        if saved.get("half_applied"):
            self.warnings.append(
                "it was saved after a step that an exception broke off, so only some of its"
                " parameters have had that step"
            )
        rate = saved.get("lr_until_next_step")
        return [
            partial(optimizer.rename, names),
            partial(optimizer.set_states, states),
            *self._values(f"{kind}.", vars(optimizer), attributes, settings=False),
            partial(_place, optimizer, attributes, names),
            *self._values(f"{kind}.", optimizer.default_config, saved["settings"], settings=True),
            *self._groups(optimizer, saved.get("groups", ())),
            partial(setattr, optimizer, "_lr_until_next_step", rate and float(rate)),
        ]

    def _check_states(
        self, optimizer: Optimizer, states: Mapping[str, Any], names: Mapping[str, Any]
    ) -> None:
        for name in "step_counter", "skipped_steps":
            count = states[name] if name == "step_counter" else states.get(name, 0)
            if isinstance(count, str) or not 0 <= float(count) < 2**63:
                raise DataError(f"its {name} is not a count")
        for entries in (states.get(name, {}) for name in optimizer.state_names):
            if not isinstance(entries, dict) or not all(
                isinstance(key, str) and isinstance(each, Tensor) for key, each in entries.items()
            ):
                raise DataError("its optimizer's states are not tensors")
        for path, name in names.items():
            for part, entries in states.items():
                if isinstance(entries, dict) and isinstance(entries.get(name), Tensor):
                    if part in optimizer.state_names:
                        self._fitting(path, entries[name], f"{part} of ")
                    entries[name].to_device(self._translator.tensors[path].device)

    def _groups(self, optimizer: Optimizer, saved: Any) -> Iterator[Change]:
        for paths, settings in saved:
            group = [self._translator.tensors[path] for path in paths]
            plain = {name: 0 for name, each in settings.items() if not isinstance(each, Boxed)}
            config = plain | optimizer._configs.get(group[0], {})
            yield from self._values(f"the group of {paths[0]}: ", config, settings, settings=True)
            yield partial(optimizer._configs.update, dict.fromkeys(group, config))

    def _values(
        self, what: str, own: dict[str, Any], saved: Mapping[str, Any], settings: bool
    ) -> Iterator[Change]:
        if not all(isinstance(name, str) for name in saved.keys() - own.keys()):
            raise DataError("its optimizer has a setting without a name")
        unsaved = ["clip_norm"] if settings and "clip_norm" in own.keys() - saved.keys() else []
        for name in *saved, *unsaved:
            try:
                if settings and (name not in own or name not in saved):
                    raise _MismatchError
                if not settings and isinstance(own.get(name), str) and own[name] != saved[name]:
                    raise _MismatchError  # It may be a state, or where this run keeps its log.
                yield from list(self._value(own, name, saved[name]))
            except _MismatchError:
                theirs, ours = _shown(saved.get(name, _ABSENT)), _shown(own.get(name, _ABSENT))
                self.warnings.append(
                    f"{what}{name} stays as the program has it, {ours}; it was saved as {theirs}"
                )

    def _value(self, own: dict[Any, Any], name: Any, saved: Any) -> Iterator[Change]:
        mine = own.get(name)
        match saved, mine:
            case Boxed("optimizer", content), Optimizer():
                yield from self.optimizer(mine, content)
            case Boxed("schedule", [kind, parts]), DecayScheduler() if kind == type(mine).__name__:
                yield from self._schedule(mine, parts)
            case dict(), DecayScheduler() if _has_same_parts(mine, saved):
                yield from self._schedule(mine, saved)
            case Boxed("schedules", items), list() | tuple() if len(items) == len(mine):
                for index, (item, each) in enumerate(zip(items, mine, strict=True)):
                    if not isinstance(each, DecayScheduler) and item != each:
                        raise _MismatchError
                    yield from self._value({index: each}, index, item)
            case (Boxed("optimizer" | "schedule" | "schedules", _), _) | (dict(), int() | float()):
                raise _MismatchError
            case _ if self._translator.is_portable(mine):
                yield partial(put, own, name, self._translator.live(saved, mine))
            case None, _:  # The program has since given it a function or a file.
                pass
            case _:
                raise _MismatchError

    def _schedule(self, schedule: DecayScheduler, parts: Mapping[str, Any]) -> Iterator[Change]:
        for name, saved in parts.items():
            if callable(getattr(type(schedule), name, None)):
                raise DataError(f"its schedule's {name} is not what the schedule keeps there")
            yield from self._value(vars(schedule), name, saved)


def _has_same_parts(schedule: DecayScheduler, saved: Mapping[str, Any]) -> bool:
    """Format 1 does not name a schedule's class, and has only its numbers, text and lists."""
    own = _parts_of(schedule)
    if type(schedule).__module__.startswith("singa."):
        return own.keys() == saved.keys()
    return all(name in saved for name, value in own.items() if isinstance(value, int | float | str))


def _place(
    optimizer: Optimizer, attributes: Mapping[str, Any], names: Mapping[Tensor, str]
) -> None:
    """A tensor that is kept under a parameter's name belongs on that parameter's device."""
    held = (vars(optimizer).get(name) for name in attributes)
    for entries in (each for each in held if isinstance(each, dict)):
        for parameter, name in names.items():
            if isinstance(state := entries.get(name), Tensor):
                state.to_device(parameter.device)


def _shown(value: Any) -> str:
    match value:
        case Boxed("schedule", [str(kind), _]):
            return kind[:80]
        case Boxed(kind, _):
            return f"its {kind!s:.80}"
        case dict():
            return f"a schedule or dict of {', '.join(map(str, value)):.200}"
        case bool() | int() | float() | str() | None:
            return f"{value!r:.80}"
    return "unset" if value is _ABSENT else type(value).__name__
