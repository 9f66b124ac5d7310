"""Resuming, saving while training goes on, and saving before the job is taken away."""

import atexit
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from difflib import get_close_matches
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from singa import state
from singa._portable.attributes import stands_alone
from singa._portable.tree import Snapshot
from singa.checkpoint.ranks import Ranks, Stages
from singa.errors import ArgumentError
from singa.layer.arguments import at_least
from singa.layer.base import Layer
from singa.layer.discovery import held_states
from singa.ops import checks

_SIGNALS = signal.SIGTERM, signal.SIGUSR1
_INTERVALS = "steps", "seconds", "minutes", "hours", "every", "interval", "save_every", "save_steps"


class Stopped(SystemExit):
    """The job got SIGTERM, and has saved. Its status is that of a process which the signal ends."""


class Checkpointer:
    """Loads `path` if it exists. All ranks then call `step` after each training step.

    It saves in the background every so many `steps` or `seconds`, and keeps `keep` checkpoints: the
    newest is `path`, and the older ones are `path.1` and so on. `extra` is as for `save`, but a
    function is called for its value at each save. Without a path it does nothing.
    """

    resumed: dict[str, Any] | None = None
    """What `load` returned, or None if there was no checkpoint."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        model: object,
        optimizer: Any,
        /,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        keep: int = 2,
        **extra: Any,
    ) -> None:
        self._steps = math.inf if steps is None else at_least(1, "Checkpointer: steps", steps)
        self._seconds = math.inf if seconds is None else seconds
        if not checks.number("Checkpointer", "seconds", self._seconds) > 0:
            raise ArgumentError(f"Checkpointer: seconds must be positive, not {seconds!r}")
        for name, value in extra.items() if steps is None and seconds is None else ():
            if isinstance(value, Real) and get_close_matches(name, _INTERVALS, cutoff=0.8):
                raise ArgumentError(f"Checkpointer: {name} would never save; give steps or seconds")
        self._keep = at_least(1, "Checkpointer: keep", keep)
        self._model, self._ranks, self._extra = model, Ranks(optimizer), extra
        self._path = None if path is None else Path(path).absolute()
        self._pool = ThreadPoolExecutor(1, "singa-checkpoint")
        self._running: tuple[Stages, Future[Any]] | None = None
        self._votes: Callable[[], list[Any]] = list
        self._until_vote = 0
        self._signals: set[int] = set()
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._first_states: set[str] | None = None
        if self._path is not None:
            handles = threading.current_thread() is threading.main_thread()  # No other thread may.
            if handles:
                self._succeed_another()
            self._resume(self._path)
            if handles:
                self._handlers = {each: signal.signal(each, self._note) for each in _SIGNALS}
        self._saves, self._steps_since, self._saved_at = 0, 0, time.monotonic()

    def _succeed_another(self) -> None:
        """Only the newest would get a signal, so the files of two would be of different steps."""
        other = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(other, Checkpointer) and other._process == self._process:
            if other._path != self._path:
                raise ArgumentError(
                    f"Checkpointer: that of {other._path} is still open. Close it, or give one"
                    " Checkpointer all the models and optimizers, in lists or dicts"
                )
            other._release()

    def _resume(self, path: Path) -> None:
        owners = {name: each for name, each in self._extra.items() if stands_alone(each)}
        values = {k: v for k, v in self._extra.items() if k not in owners and not _is_function(v)}

        def look() -> bool:
            Snapshot().take({"extra": values})  # Better to fail now than at the first save.
            if self._ranks.rank == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
            return path.exists()

        if any(self._ranks.together("Checkpointer", look)):
            self.resumed = self._ranks.load(path, self._model, owners)
        self._first_states = set(held_states(self._model))

    def _warn_of_late_parameters(self) -> None:
        if self._first_states is not None:
            late, self._first_states = held_states(self._model).keys() - self._first_states, None
            if late:
                warnings.warn(
                    f"Checkpointer: {min(late)} did not exist when it began, so this program"
                    " could not resume. Compile the model first",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def _note(self, number: int, _: object) -> None:
        if os.getpid() == self._process:
            self._signals.add(number)
        # A forked worker takes no steps, so nothing else could terminate it. It must outlive
        # SIGUSR1, which Slurm sends to every process of the job.
        elif number == signal.SIGTERM:
            self._give_back_signals()
            signal.raise_signal(number)

    def step(self) -> None:
        """Saves if one is due. After SIGTERM it then raises `Stopped`, on all ranks."""
        if self._path is None:
            return
        if any(each.communicator.job.uneven for each in self._ranks.distributed):
            raise ArgumentError("Checkpointer: ranks cannot save within join(); step after it")
        self._warn_of_late_parameters()
        self._steps_since += 1
        ready = all(map(state.is_ready, self._ranks.distributed))
        self._until_vote -= ready
        # The votes are those of an earlier step, so that no rank waits for another here.
        votes: list[Any] = []
        if self._until_vote <= 0:
            votes, self._votes = self._votes(), list
        if ready:
            self._answer_signals(votes)
            current = [each for each in votes if each["saves"] == self._saves]
            if self._steps_since >= self._steps or any(each["due"] for each in current):
                self.save(wait=False)
            elif self._running and current and all(each["done"] for each in current):
                (stages, future), self._running = self._running, None
                self._start(stages, self._ranks.advance(stages, future.result))
        if self._until_vote <= 0:
            self._vote("Checkpointer.step")

    def _vote(self, topic: str) -> None:
        own = {
            "signals": list(self._signals),
            "saves": self._saves,
            "due": not self._running and time.monotonic() - self._saved_at >= self._seconds,
            "done": self._running is not None and self._running[1].done(),
        }
        if collectives := self._ranks.collectives:
            topic += ", which all ranks must call"
            agreement = collectives.group.propose(topic, own)
            self._votes = agreement.values
            self._until_vote = self._ranks.staleness
            if self._until_vote:  # Or the next step takes it along.
                collectives.group.send_ahead(agreement.number)
        else:
            self._votes = lambda: [own]

    def _answer_signals(self, votes: list[Any]) -> None:
        if signals := {number for each in votes for number in each["signals"]}:
            self._signals -= signals
            self.save()
            if signal.SIGTERM in signals:
                # A launcher signals its ranks in turn, and a late one must not kill a rank that is
                # already leaving: the launcher would take that for a crash, and drop the output.
                atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
                raise Stopped(128 + signal.SIGTERM)

    def save(self, wait: bool = True) -> None:
        """Save now, once the last save has ended. Without `wait`, only the copying is done now."""
        if self._path is None:
            return
        self.wait()
        extra = {name: each() if _is_function(each) else each for name, each in self._extra.items()}
        stages = self._ranks.saving(
            self._path, self._model, extra, self._keep, streams=wait, refuses_nan=True
        )
        self._saves, self._steps_since, self._saved_at = self._saves + 1, 0, time.monotonic()
        (self._ranks.finish if wait else self._start)(stages, next(stages))

    def _start(self, stages: Stages, work: Callable[[], Any] | None) -> None:
        if not self._ranks.collectives and work:  # No stage has to wait for the next `step`.
            work = partial(self._ranks.finish, stages, work)
        self._running = None if work is None else (stages, self._pool.submit(work))

    def wait(self) -> None:
        """Until the save in the background is on the disk. It raises that save's error."""
        if self._running:
            (stages, future), self._running = self._running, None
            self._ranks.finish(stages, future.result)

    def close(self) -> None:
        """Wait, answer a signal that is left, and give the signals back to their handlers."""
        try:
            if self._path is not None:
                self._votes()
                self.wait()
                self._vote("Checkpointer.close")
                self._answer_signals(self._votes())
        finally:
            self._release()

    def _release(self) -> None:
        self._pool.shutdown()
        self._give_back_signals()

    def _give_back_signals(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an error the other ranks may be anywhere, so nothing waits for them."""
        self.close() if kind is None else self._release()


def _is_function(value: object) -> bool:
    return callable(value) and not (stands_alone(value) or isinstance(value, Layer))
