"""Python accepts an assignment to any attribute, so a misspelt setting would do nothing."""

import sys
import warnings
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import lru_cache
from inspect import get_annotations, unwrap
from numbers import Real
from types import CodeType
from typing import Any

_SETTINGS = """lr momentum dampening weight_decay nesterov rho epsilon beta_1 beta_2 clip_norm
    skip_nonfinite init_value final_value decay_steps decay_rate staircase milestones steps schedule
    params sync_params threshold spars topK corr clipping clip_Value"""
_ELSEWHERE = {
    **dict.fromkeys(("learning_rate", "rate", "base_lr", "initial_lr"), "lr"),
    **dict.fromkeys(("max_norm", "max_grad_norm", "grad_clip", "global_clipnorm"), "clip_norm"),
    **dict.fromkeys(("wd", "decay", "l2"), "weight_decay"),
    "eps": "epsilon",
    "betas": "beta_1",
    "alpha": "rho",
    "gamma": "decay_rate",
    "warmup_steps": "steps",
    "parameters": "params",
    "param_groups": "params",
}
"""What other libraries call them."""
_MEANINGS = {name: name for name in _SETTINGS.split()} | _ELSEWHERE
_PROGRAMS_OWN = "base_lr", "initial_lr", "steps", "warmup_steps", "schedule", "scheduler"
"""Programs keep these on an optimizer for a schedule of their own, so they only warn."""


class Checked:
    """Refuses a new attribute that is named like a setting, unless a subclass's code uses it.

    Programs also keep things of their own on these objects, so another name is accepted: with a
    warning if the value is a number and the class is one of ours.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        kind: type = type(self)
        if name[0] == "_" or name in self.__dict__ or name in known_names(kind):
            object.__setattr__(self, name, value)
        elif not self._set_elsewhere(name, value):
            self._check_new(name, value)
            object.__setattr__(self, name, value)

    def _set_elsewhere(self, name: str, value: Any) -> bool:
        """Whether it is a setting that is not kept in an attribute, and has now been changed."""
        return False

    def _check_new(self, name: str, value: Any) -> None:
        kind, meant = type(self), setting_meant_by(name)
        if is_own := name in _PROGRAMS_OWN and hasattr(self, "lr"):
            meant = None
        # A subclass may copy its keywords into attributes, by names that its code never mentions.
        if meant and (is_built_in(kind) or sys._getframe(2).f_locals.get("self") is not self):
            hint = f"; did you mean {meant}?" if meant != name and hasattr(self, meant) else ""
            raise AttributeError(f"{kind.__name__} has no setting {name}{hint}")
        if is_built_in(kind) and (isinstance(value, Real) or is_own):
            message = f"{kind.__name__} has no setting {name}, so it does not affect training"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("singa.")


def setting_meant_by(name: str) -> str | None:
    close = get_close_matches(name.lower(), _MEANINGS, n=1, cutoff=0.85)
    return _MEANINGS.get(name) or (_MEANINGS[close[0]] if close else None)


def unused_keys(kind: type, keys: Collection[str], settings: Collection[str]) -> list[str]:
    """Those keys of a dict of settings that nothing would read."""
    return [key for key in keys if key not in settings and key not in programs_names(kind)]


@lru_cache(maxsize=256)
def known_names(kind: type) -> frozenset[str]:
    declared = (name for base in kind.__mro__ for name in (*vars(base), *get_annotations(base)))
    return programs_names(kind).union(declared, getattr(kind, "state_names", ()))


@lru_cache(maxsize=256)
def programs_names(kind: type) -> frozenset[str]:
    """What the program's own classes among these define, or mention in their methods."""
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        if not is_built_in(base):
            names.update(vars(base), get_annotations(base))
            for member in vars(base).values():
                function = member.fget if isinstance(member, property) else member
                if callable(function) and (code := getattr(unwrap(function), "__code__", None)):
                    names.update(_mentioned(code))
    return frozenset(names)


def _mentioned(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentioned(constant)
        elif isinstance(constant, str):
            yield constant
