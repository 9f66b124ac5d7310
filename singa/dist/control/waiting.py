"""Waiting for other ranks, without taking the core from the program."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from singa._runtime import environment
from singa.dist.control.history import naming
from singa.errors import DistributedError

POLL_SECONDS = 0.02
EXCHANGE_THREAD = "singa-exchange"

_TRIES_BETWEEN_NAPS = 8  # MPI moves only some tens of kilobytes at a try.
_LONGEST_GAP_SECONDS = 1


class Bell:
    """Ends a thread's nap, or else its next. An Event is not safe in signal handlers."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with suppress(RuntimeError):  # Another thread was quicker.
                self._silent.release()

    def nap(self, seconds: float) -> None:
        self._silent.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))


program_waits = bytearray(1)
"""A flag that compiled code can read without the GIL."""
program_begins_to_wait = Bell()


class Deadline:
    """Warns after a tenth of SINGA_TIMEOUT, and raises after all of it.

    A warning that could name no rank is repeated once it can.
    """

    def __init__(self, rank: int, topic: str) -> None:
        self._rank, self._topic = rank, topic
        self._checked, self._waited = time.monotonic(), 0.0
        self._warned = self._named = False

    @cached_property
    def _limit(self) -> float:
        return environment.timeout()

    @property
    def expired(self) -> bool:
        return self._waited >= self._limit

    @property
    def is_long(self) -> bool:
        """Well before the warning, so that the ranks can first say where they are."""
        return self._waited >= min(self._limit / 40, 1)

    def check(self, awaited: Iterable[int] = ()) -> None:
        # Checks are frequent, so in a long gap this process was suspended, and not waiting.
        before, self._checked = self._checked, time.monotonic()
        waited = self._waited = self._waited + min(self._checked - before, _LONGEST_GAP_SECONDS)
        told = self._named if awaited else self._warned
        if waited < self._limit / 10 or (told and waited < self._limit):
            return
        others = naming(awaited) if awaited else "the other ranks"
        report = f"rank {self._rank} has waited {waited:.1f} s for {others} in {self._topic}"
        if self.expired:
            raise DistributedError(f"{report}. If such waits are normal, raise SINGA_TIMEOUT.")
        self._warned, self._named = True, bool(awaited)
        warnings.warn(report, RuntimeWarning, stacklevel=1)


def poll(
    finished: Callable[[], bool],
    while_waiting: Callable[[], None] = lambda: None,
    longest_nap: float = 1e-3,
) -> None:
    """Wait without holding on to a core, and without adding more than an eighth to the wait.

    While the program computes, the exchange thread only naps, and for longer: each waking takes
    the program's core, and a thread that has yielded it gets it back only after a time slice.
    Such a nap ends when the program begins to wait.
    """
    start = checked = time.monotonic()
    beside_program = threading.current_thread().name == EXCHANGE_THREAD
    while not finished():
        now = time.monotonic()
        if now - checked > POLL_SECONDS:
            checked = now
            while_waiting()
        if beside_program and not program_waits[0]:
            if any(finished() for _ in range(_TRIES_BETWEEN_NAPS)):
                return
            program_begins_to_wait.nap(min(max((now - start) / 16, 3e-4), 1e-3))
        elif now - start < 5e-4:
            os.sched_yield()
        else:
            time.sleep(min((now - start) / 8, longest_nap))
