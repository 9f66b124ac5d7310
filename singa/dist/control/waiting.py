"""Waiting for other ranks, without taking the core from the program."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

POLL_SECONDS = 0.02
EXCHANGE_THREAD = "singa-exchange"
program_waits = bytearray(1)
"""A flag that compiled code can read without the GIL."""

_TRIES_BETWEEN_NAPS = 8  # MPI moves only some tens of kilobytes at a try.
# Released when the program begins to wait. An Event is not safe in signal handlers, and
# SimpleQueue.get can miss a short timeout and block for good.
_nap = threading.Lock()


@contextmanager
def program_waiting() -> Iterator[None]:
    program_waits[0] = True
    if _nap.locked():
        with suppress(RuntimeError):  # Another thread was quicker.
            _nap.release()
    try:
        yield
    finally:
        program_waits[0] = False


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
            _nap.acquire(timeout=min(max((now - start) / 16, 3e-4), 1e-3))
        elif now - start < 5e-4:
            os.sched_yield()
        else:
            time.sleep(min((now - start) / 8, longest_nap))
