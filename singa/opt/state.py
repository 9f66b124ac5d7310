"""What all optimizers share: the names of their parameters, and the state kept under them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from singa._runtime.weak import WeakIdDict
from singa.opt.attributes import is_built_in
from singa.opt.settings import Settings
from singa.opt.skipping import Skips
from singa.state import Shard
from singa.tensor import Tensor, from_numpy, to_numpy

_BUILT_IN_STATES = "moments", "running_average", "history", "m", "v"
_BY_PARAMETER = "names", "last_updated", "_configs"


class State(Settings):
    """It keeps no parameter alive, and a parameter's entries in the `state_names` go with it."""

    state_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold a tensor for each parameter, by its name."""
    names: WeakIdDict[Tensor, str]
    last_updated: WeakIdDict[Tensor, int]
    _restored: Sequence[Tensor] = ()
    _updating = _states_are_lent = False
    _orphans: tuple[str, ...] = ()
    """The names of parameters that have died, until their states are dropped."""

    def __init__(self) -> None:
        Settings.__init__(self)
        self.names = WeakIdDict(on_drop=self._drop_state)
        self.last_updated = WeakIdDict()
        self._taken_names: set[str] = set()
        self._copies: dict[str, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {k: dict(v) for k in _BY_PARAMETER if (v := vars(self).get(k))}
        state.pop("_restored", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "names" in state:
            # Copied without its model, it is still good for `get_states`.
            self._restored = list(state["names"])
            self.names = WeakIdDict(state["names"], self._drop_state)
            self.last_updated = WeakIdDict(state.get("last_updated", ()))
            self._configs = WeakIdDict(state["_configs"])

    @cached_property
    def _skipped(self) -> Skips:
        return Skips()

    def name_of(self, parameter: Tensor, wanted: str | None = None) -> str:
        """The parameter's name, made unique: the layers of a plain class all call theirs W."""
        name, self.last_updated[parameter] = self.names.by_id.get(id(parameter)), self.iter
        if name is None:
            name = first = parameter.name if wanted is None else wanted
            # Counting from 1 each time would be quadratic. An older pickle has no such attribute.
            counts = vars(self).setdefault("_copies", {})
            copies = counts.get(first, 1)
            while name in self._taken_names:
                name = f"{first}#{(copies := copies + 1)}"
            self.names[parameter], counts[first] = name, copies
            self._taken_names.add(name)
        return name

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        """The same for many, with no call for those that have one."""
        if type(self).name_of is not State.name_of or self.names.missing(parameters):
            return [self.name_of(each) for each in parameters]
        identities = list(map(id, parameters))
        self.last_updated.by_id.update(dict.fromkeys(identities, self.iter))
        return list(map(self.names.by_id.__getitem__, identities))

    def parameters_in_use(self) -> list[Tensor]:
        """Those of its last step: not those of a layer that the program has since replaced."""
        recent = self.iter - 1
        return [p for p in self.names if p.stores_grad and self.last_updated.get(p, -2) >= recent]

    def rename(self, names: Mapping[Tensor, str]) -> None:
        """Give the parameters the names under which an earlier run kept their states."""
        self.names = WeakIdDict(names, self._drop_state)
        self._taken_names, self._copies = set(names.values()), {}
        self.last_updated.update(dict.fromkeys(self.last_updated.missing(names), -2))  # Never.

    def _drop_state(self, *names: str) -> None:
        """The names stay taken: ranks collect garbage at different moments, and must name alike."""
        self._orphans += names
        if self._updating:
            return
        orphans, self._orphans = self._orphans, ()
        for kind in self.state_names:
            states = vars(self).get(kind, {})
            if self._states_are_lent:  # What `get_states` gave must stay whole.
                states = vars(self)[kind] = dict(states)
            for name in orphans:
                states.pop(name, None)
        self._states_are_lent = False

    def get_states(self) -> dict[str, Any]:
        self._take_writes()
        if self.state_names and self._taken_names and not self.names:
            warnings.warn(
                f"{type(self).__name__} has dropped its state along with the parameters that it"
                " trained; call get_states while their model exists",
                RuntimeWarning,
                stacklevel=2,
            )
        self._states_are_lent = True
        states = {name: getattr(self, name) for name in self.state_names}
        skipped = {"skipped_steps": self._skipped.total} if self._skipped.total else {}
        return {"step_counter": self.iter} | states | skipped

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Take copies of what `get_states` gave. Only the counter is required."""
        counter = states["step_counter"]
        step = int(np.asarray(to_numpy(counter) if isinstance(counter, Tensor) else counter).item())
        copies = {
            kind: {name: _copy_of(each) for name, each in states[kind].items()}
            for kind in self.state_names
            if kind in states
        }
        skipped = int(states.get("skipped_steps", 0))
        unused = (states.keys() & _BUILT_IN_STATES) - {*self.state_names}
        if unused and self.state_names and is_built_in(type(self)):
            message = f"set_states: {min(unused)} is another optimizer's state, and is not used"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._take_writes()
        self._go_to(step)
        self._skipped.restore(skipped)
        vars(self).update(copies)


def _copy_of(state: Any) -> Tensor | Shard:
    if isinstance(state, Shard):
        return replace(state, values=state.values.clone())
    return state.clone() if isinstance(state, Tensor) else from_numpy(state)
