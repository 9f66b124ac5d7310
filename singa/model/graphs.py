"""Steps that a GPU captures once, as a CUDA graph, and then replays."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from singa._core.storage import recording
from singa.backend.cuda.memory import CupyBackend
from singa.errors import ArgumentError
from singa.profiling import timing

if TYPE_CHECKING:
    from singa.model.replay.policy import Policy

_Arguments = ParamSpec("_Arguments")
_Results = TypeVar("_Results")


class Graphs:
    """One step's graphs. Without a `__dict__`, searches for a model's tensors do not enter it."""

    __slots__ = "_name", "_policy", "_step"

    def __init__(self, step: Callable[..., Any], name: str) -> None:
        self._step, self._name = step, name
        self._policy: Policy | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        timing.timeline()  # Until it has been looked for, profiling counts as active.
        # A replay has no operations to time, and a step within another is part of that one.
        if not CupyBackend.in_use or timing.active or recording():
            return self._step(*args, **kwargs)
        if self._policy is None:
            from singa.model.replay.policy import Policy

            self._policy = Policy(self._step, self._name)
        return self._policy.call(args, kwargs)


def graph(step: Callable[_Arguments, _Results]) -> Callable[_Arguments, _Results]:
    """Have a GPU replay this function of tensors as a CUDA graph, with eager's numbers.

    On the CPU it just runs. So it does, with one warning, if it cannot be captured.
    """
    if not callable(step) or isinstance(step, type):
        raise ArgumentError(f"graph: expected a function to decorate, not {step!r}")
    graphs = Graphs(step, getattr(step, "__name__", type(step).__name__))

    @functools.wraps(step, updated=())
    def replayed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Results:
        return cast(_Results, graphs.call(args, kwargs))

    # For the copy of a layer that keeps this in an attribute.
    vars(replayed)["__deepcopy__"] = lambda memo: graph(copy.deepcopy(step, memo))
    return replayed
