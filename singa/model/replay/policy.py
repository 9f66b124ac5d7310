"""Which calls of a step are worth a graph, and the warning for those that cannot have one."""

import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from singa.model.replay.plan import Replay
from singa.model.replay.ranks import Ranks
from singa.model.replay.values import Call

MOST_GRAPHS = 8
_MOST_REMEMBERED = 256
# Rehearsals and captures are slower than eager steps, so replays must pay for them.
_MOST_CREDIT, _COST, _EARNED_BY_A_REPLAY = 128, 4, 1


class Policy:
    def __init__(self, step: Callable[..., Any], name: str) -> None:
        self._step, self._name = step, name
        self._plans: dict[Hashable, Replay] = {}
        """The last used comes last."""
        self._fallback_reasons: dict[Hashable, str] = {}
        """First calls create parameters and states, so a reason counts when it comes again."""
        self._refused: set[Hashable] = set()
        self._credit, self._unsteady = _MOST_CREDIT, ""
        self._ranks = Ranks([])
        self._warned = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(args, kwargs)
        if (call.inputs and call.backend is None) or call.key in self._refused:
            return self._eagerly(call)
        if call.fallback_reason:
            return self._eagerly(call, call.fallback_reason if call.backend else None)
        plan = self._current_plan(call)
        reason = (plan.ranks if plan else self._ranks).fallback_reason()
        if plan and plan.overlaps(call):
            reason = "it writes to memory that an argument shares with another tensor"
        if reason:
            return self._eagerly(call, reason)
        if not (plan and plan.graph):
            if self._credit < _COST:
                return self._eagerly(call, self._unsteady)
            if plan is None:
                return self._rehearse(call)
        assert plan.rehearsal.backend is not None
        plan.rehearsal.backend.report_errors()
        if not plan.ranks.agree():
            return self._eagerly(call)
        if plan.graph is None:
            return self._prepare(plan, plan.capture, call)
        self._credit = min(self._credit + _EARNED_BY_A_REPLAY, _MOST_CREDIT)
        return plan.replay(call)

    def _current_plan(self, call: Call) -> Replay | None:
        plan = self._plans.pop(call.key, None)
        if plan is None:
            self._unsteady = "its arguments' shapes or values keep changing"
            return None
        for x in call.inputs:  # Now, since making room for one releases the graph.
            x.data.storage.compute()
        if change := plan.guards.state.change():
            self._unsteady = f"{change} keeps changing"
        elif plan.ranks.left_behind or (plan.graph and plan.graph.released):
            self._unsteady = "its graph keeps being released, here or on another rank"
        else:
            self._plans[call.key] = plan
            return plan
        _discard(plan)
        return None

    def _rehearse(self, call: Call) -> Any:
        plan = Replay(self._step, call)
        self._ranks = plan.ranks
        if reason := plan.ranks.fallback_reason():
            return self._eagerly(call, reason)
        if len(self._plans) >= MOST_GRAPHS:
            _discard(self._plans.pop(next(iter(self._plans))))
        return self._prepare(plan, plan.rehearse, call)

    def _prepare(self, plan: Replay, take_step: Callable[[Call], Any], call: Call) -> Any:
        self._credit -= _COST
        self._plans.pop(call.key, None)
        results = take_step(call)
        if plan.rehearsal.backend is None:  # It has no use for a GPU.
            self._refused.add(call.key)
        elif plan.fallback_reason is None:
            self._plans[call.key] = plan
            if plan.graph:
                self._fallback_reasons.pop(call.key, None)
        elif self._fallback_reasons.get(call.key) == plan.fallback_reason:
            self._refused.add(call.key)
            self._warn(plan.fallback_reason)
        else:
            self._fallback_reasons[call.key] = self._unsteady = plan.fallback_reason
        for memory in self._fallback_reasons, self._refused:
            if len(memory) > _MOST_REMEMBERED:
                memory.clear()
        return results

    def _eagerly(self, call: Call, reason: str | None = None) -> Any:
        if reason:
            self._warn(reason)
        return self._step(*call.args, **call.kwargs)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"{self._name} runs eagerly, not as a CUDA graph: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=_level_of_program())


def _discard(plan: Replay) -> None:
    if plan.graph:
        plan.graph.release()


def _level_of_program() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("singa."):
        level, frame = level + 1, frame.f_back
    return level
