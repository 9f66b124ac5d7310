"""What all optimizers share: the declaration of their state, and the check of a saved one."""

import warnings
from collections.abc import Callable, Container, Mapping
from numbers import Real
from typing import Any

import numpy as np

from singa import state
from singa.errors import DataError
from singa.opt.schedules import DecayScheduler
from singa.opt.state import State
from singa.tensor import Tensor


class _Settings:
    """An optimizer's `default_config`, with its entries as attributes."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.__dict__ = config

    def declare_state(self) -> dict[str, state.Kind]:
        return {
            name: state.Shared() if _is_plain(each) or _is_schedule(each) else state.Undeclared()
            for name, each in vars(self).items()
        }


class Declaration(State):
    """The names that it declares are those in users' files."""

    # Class-level defaults, since subclasses may call `__init__` late or never.
    half_applied = False
    """Whether an exception ended the last step after it had begun to change the parameters."""
    _sharded = False
    _chosen: Container[Tensor] | None = None

    def declare_state(self) -> dict[str, state.Kind]:
        return {
            "_saved_names": state.Shared(),
            "_saved_states": state.Sharded() if self._sharded else state.Shared(),
            "_saved_settings": state.Shared(),
            "_saved_groups": state.Shared(),
            "_saved_schedules": state.Shared(),
            "_lr_until_next_step": state.Shared(),
            "_skipped": state.Shared(),
            "half_applied": state.PerRank(),
            **dict.fromkeys(("_steps_taken", "names", *self.state_names), state.UNSAVED),
        }

    _saved_names = property(lambda self: dict(self.names), lambda self, new: self.rename(new))
    _saved_states = property(lambda self: self.get_states(), lambda self, new: self.set_states(new))
    _saved_settings = property(lambda self: _Settings(self.default_config))

    @property
    def _saved_schedules(self) -> dict[Tensor, dict[str, Any]]:
        """Those of the groups. They are restored only where the program has registered them."""
        groups = (
            (members[0], _those(_is_schedule, own)) for members, own in _groups(self._configs)
        )
        return {first: schedules for first, schedules in groups if schedules}

    @property
    def _saved_groups(self) -> list[tuple[dict[Tensor, None], dict[str, Any]]]:
        return [
            (dict.fromkeys(members), _those(_is_plain, own))
            for members, own in _groups(self._configs)
        ]

    @_saved_groups.setter
    def _saved_groups(self, groups: list[tuple[dict[Tensor, None], dict[str, Any]]]) -> None:
        for members, saved in (each for each in groups if each[0]):
            own = self._configs.get(next(iter(members)), {})
            schedules = _those(_is_schedule, own)
            for name in saved.keys() & schedules.keys():
                message = f"a group's {name} stays as the program has it; it was saved as a number"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._configs.update(dict.fromkeys(members, own | saved | schedules))

    def check_state(self, values: dict[str, Any]) -> list[str]:
        """It also puts what is kept under a parameter's name on that parameter's device."""
        names, states = values["_saved_names"], values["_saved_states"]
        if not all(isinstance(p, Tensor) and isinstance(n, str) for p, n in names.items()):
            raise DataError("its optimizer's names are not those of parameters")
        if names and self._chosen is not None and not any(each in self._chosen for each in names):
            raise DataError(
                f"its {type(self).__name__} trained none of this one's params; give the optimizers"
                " in the order, or under the names, that they were saved with"
            )
        for count in states["step_counter"], states.get("skipped_steps", 0):
            if isinstance(count, str) or not 0 <= float(count) < 2**63:
                raise DataError(f"its optimizer has {count!r:.80} for a count of steps")
        values["_saved_groups"] = [(dict(a), dict(b)) for a, b in values.get("_saved_groups", ())]
        for kind in self.state_names:
            for name, entry in states.get(kind, {}).items():
                if not isinstance(entry, Tensor | state.Shard):
                    raise DataError(f"its optimizer's {kind} of {name!s:.80} is no tensor")
        for kind, entries in (*states.items(), *values.items()):
            for parameter, name in names.items() if isinstance(entries, dict) else ():
                entry = entries.get(name)
                if (
                    kind in self.state_names
                    and entry is not None
                    and entry.shape != parameter.shape
                ):
                    raise DataError(f"its {kind} of {name} is {entry.shape}, not {parameter.shape}")
                if isinstance(entry, Tensor) and not self._sharded:
                    entry.to_device(parameter.device)
        if values.pop("half_applied", False):
            return [
                "it was saved after a step that an exception broke off, so only some of its"
                " parameters have had that step"
            ]
        return []


def _groups(configs: Mapping[Tensor, dict[str, Any]]) -> list[tuple[list[Tensor], dict[str, Any]]]:
    groups: dict[int, tuple[list[Tensor], dict[str, Any]]] = {}
    for parameter, config in configs.items():
        groups.setdefault(id(config), ([], config))[0].append(parameter)
    return list(groups.values())


def _is_schedule(value: object) -> bool:
    return isinstance(value, DecayScheduler)


def _is_plain(value: object) -> bool:
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, Real | np.bool_ | str | None)


def _those(test: Callable[[object], bool], config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in config.items() if test(each)}
