"""Timing of training steps, behind `Device.SetVerbosity` and `Device.PrintTimeProfiling`.

A timed span waits for its device at both ends, so profiling slows a GPU down and work that would
overlap runs in turn. At verbosity 0 nothing is timed or waited for.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter

from singa.errors import ArgumentError

_OFF, _PHASES, _OPERATIONS, _COMMUNICATION = range(4)
_NOTHING = nullcontext()

active = False
"""Whether a step is being timed. Hot loops test this before they build an operation's name."""

_step: _Step | None = None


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
        return _NOTHING if not self._verbosity or self._in_step or active else self._counted_step()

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
        step = _Step(self._verbosity, self._synchronize)
        start = step.now()
        active, _step = True, step
        try:
            yield
        finally:
            active, _step = False, None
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


class _Step:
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
    step = _step
    if step is None or step.verbosity != _PHASES or step.in_phase:
        return _NOTHING
    return step.phase(name)


def times_operations() -> bool:
    return _step is not None and _step.verbosity != _PHASES


def operation(name: str, communication: bool = False) -> AbstractContextManager[None]:
    """Around one operation, on any thread. It must have the same name in every step."""
    step = _step
    if step is None or step.verbosity not in (_OPERATIONS, _COMMUNICATION):
        return _NOTHING
    return step.span(name) if communication or step.verbosity == _OPERATIONS else _NOTHING
