"""Timing of training steps, behind `Device.SetVerbosity` and `Device.PrintTimeProfiling`,
and the hooks that feed both that and the timeline.

A timed span waits for its device at both ends, so a verbosity slows a GPU down and work that would
overlap runs in turn. At verbosity 0 nothing is waited for, with or without a timeline.
"""

from __future__ import annotations

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING

from singa.errors import ArgumentError

if TYPE_CHECKING:
    from singa.profiling.timeline import Recorder

_OFF, _PHASES, _OPERATIONS, _COMMUNICATION = range(4)
_NOTHING = nullcontext()

active = True
"""Whether operations may be timed. Hot loops test this before they build an operation's name.

It starts as true, so that the first of them has SINGA_TIMELINE read.
"""

_step: _StepTimes | None = None
_recorder: Recorder | None = None
_variable_read = False


def timeline() -> Recorder | None:
    if not _variable_read:
        record_to(os.environ.get("SINGA_TIMELINE"))
    return _recorder


def record_to(path: str | None) -> Recorder | None:
    """Whatever SINGA_TIMELINE says."""
    global active, _recorder, _variable_read
    _forget_timeline()
    if path:
        from singa.profiling.timeline import Recorder

        _recorder = Recorder(path)
    active, _variable_read = bool(_step or _recorder), True
    return _recorder


def _forget_timeline() -> None:
    global active, _recorder, _variable_read
    if _recorder:
        _recorder.disown()
    active, _recorder, _variable_read = True, None, False


os.register_at_fork(after_in_child=_forget_timeline)


class Profiler:
    """One device's settings and totals."""

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self._synchronize = synchronize
        self._in_step = False
        self.reset()

    def reset(self) -> None:
        self._verbosity, self._skip = _OFF, 5
        self._forget()

    def _forget(self) -> None:
        self._steps_seen = self._steps_timed = 0
        self._seconds: defaultdict[tuple[str, int], float] = defaultdict(float)

    def set_verbosity(self, verbosity: int) -> None:
        if verbosity not in (_OFF, _PHASES, _OPERATIONS, _COMMUNICATION):
            raise ArgumentError(
                "SetVerbosity: expected 0 (off), 1 (forward and backward), 2 (each operation)"
                f" or 3 (communication), not {verbosity!r}"
            )
        if verbosity != self._verbosity:
            self._verbosity = verbosity
            self._forget()

    def set_skip(self, steps: int) -> None:
        if operator.index(steps) < 0:
            raise ArgumentError(f"SetSkipIteration: cannot skip {steps} steps")
        self._skip = steps

    def step(self) -> AbstractContextManager[None]:
        """Around one training step. A step that raises, or lies within another, is not counted."""
        counted = (
            self._counted_step()
            if self._verbosity and not self._in_step and not _step
            else _NOTHING
        )
        return _both(recorder.step(), counted) if (recorder := timeline()) else counted

    @contextmanager
    def _counted_step(self) -> Iterator[None]:
        self._steps_seen += 1
        self._in_step = True
        try:
            with self._timed_step() if self._steps_seen > self._skip else _NOTHING:
                yield
        finally:
            self._in_step = False

    @contextmanager
    def _timed_step(self) -> Iterator[None]:
        global active, _step
        step = _StepTimes(self._verbosity, self._synchronize)
        start = step.now()
        active, _step = True, step
        try:
            yield
        finally:
            active, _step = _recorder is not None, None
        spans = step.spans
        if step.verbosity == _PHASES:
            backward = sum(seconds for name, seconds in spans if name == "backward")
            forward = step.now() - start - backward
            spans = [("Forward Propagation Time", forward), ("Backward Propagation Time", backward)]
        # The nth operation of a name is the same one in every step, whatever threads interleave.
        occurrences: Counter[str] = Counter()
        for name, seconds in spans:
            self._seconds[name, occurrences[name]] += seconds
            occurrences[name] += 1
        self._steps_timed += 1

    def report(self) -> str:
        """The means over the timed steps, in SINGA's words."""
        if not self._verbosity:
            return ""
        lines = ["", "Time Profiling:"]
        for index, ((name, _), seconds) in enumerate(self._seconds.items()):
            label = name if self._verbosity == _PHASES else f"OP_ID{index}. {name}"
            lines.append(f"{label} : {seconds / self._steps_timed:g} sec")
        if not self._steps_timed:
            lines.append(
                f"No step was timed: a Model ran {self._steps_seen} training steps on this device,"
                f" and the first {self._skip} are skipped (SetSkipIteration)."
            )
        return "\n".join(lines) + "\n"


class _StepTimes:
    def __init__(self, verbosity: int, synchronize: Callable[[], None]) -> None:
        self.verbosity = verbosity
        self.spans: list[tuple[str, float]] = []
        self.in_phase = False
        self._synchronize = synchronize

    def now(self) -> float:
        self._synchronize()
        return perf_counter()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self.spans.append((name, self.now() - start))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.in_phase = True
        try:
            with self.span(name):
                yield
        finally:
            self.in_phase = False


def phase(name: str) -> AbstractContextManager[None]:
    """Time spent outside `phase("backward")` counts as forward. Of nested ones the outer counts."""
    step, recorder = _step, timeline()
    timed = (
        step.phase(name) if step and step.verbosity == _PHASES and not step.in_phase else _NOTHING
    )
    return _both(recorder.backward(), timed) if recorder and name == "backward" else timed


def times_operations() -> bool:
    return _step is not None and _step.verbosity != _PHASES


def operation(
    name: str, communication: bool = False, evaluating: bool = False
) -> AbstractContextManager[None]:
    """Around an operator, the "update" or an exchange. It has the same name in every step."""
    step, recorder = _step, timeline()
    timed: AbstractContextManager[None] = _NOTHING
    if step and (
        step.verbosity == _OPERATIONS or (step.verbosity == _COMMUNICATION and communication)
    ):
        timed = step.span(name)
    if recorder is None or communication:  # An exchange records itself, where it runs.
        return timed
    return _both(
        recorder.span(name) if name == "update" else recorder.operator(name, evaluating), timed
    )


def waiting() -> AbstractContextManager[None]:
    """Around the program's wait for other ranks."""
    return _recorder.span("wait") if _recorder else _NOTHING


def _both(
    outer: AbstractContextManager[None], inner: AbstractContextManager[None]
) -> AbstractContextManager[None]:
    return outer if inner is _NOTHING else _nested(outer, inner)


@contextmanager
def _nested(
    outer: AbstractContextManager[None], inner: AbstractContextManager[None]
) -> Iterator[None]:
    with outer, inner:
        yield
