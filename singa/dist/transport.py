"""How data travels between ranks, beside the computation."""

import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import Tensor as Raw
from singa.dist.group import POLL_SECONDS, Deadline, Group, Round


class Work(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> None:
        """Order all later computation after this work, or raise its error."""


class Transport(ABC):
    name: str

    @abstractmethod
    def all_reduce(self, buffer: Raw, agreement: Round) -> Work:
        """Start summing a row-major tensor in place, after the computation queued so far.

        Nothing is sent unless the ranks turn out to agree. The caller keeps away from the buffer
        until it has waited.
        """

    @abstractmethod
    def close(self) -> None:
        """Finish what was started, unless the group has failed."""


class _Finished:
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """There is nothing to wait for."""


class NoTransport(Transport):
    """In a world of one, every tensor is its own sum."""

    name = "none"

    def all_reduce(self, buffer: Raw, agreement: Round) -> Work:
        agreement.values()
        return _Finished()

    def close(self) -> None:
        """Nothing was opened."""


class _Outcome(Future[None]):
    def wait(self) -> None:
        self.result()


class HostTransport(Transport):
    """Runs a blocking sum on a thread of its own, one buffer after another."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Python would wait for an executor's thread before our exit hook could stop it.
        self._thread = threading.Thread(target=self._serve, name="singa-exchange", daemon=True)
        self._thread.start()

    @abstractmethod
    def sum(self, array: NDArray[Any], while_waiting: Callable[[], None]) -> None:
        """Sum a float32 or int32 vector in place. `while_waiting` raises if a wait is in vain."""

    def all_reduce(self, buffer: Raw, agreement: Round) -> Work:
        outcome = _Outcome()
        self._queue.put(partial(self._exchange, buffer.write().reshape(-1), agreement, outcome))
        return outcome

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while exchange := self._queue.get():
            exchange()
            del exchange  # It holds the buffer.

    def _exchange(self, array: NDArray[Any], agreement: Round, outcome: _Outcome) -> None:
        group = self._group
        try:
            agreement.values()
            check = partial(group.check, Deadline(group.rank, agreement.topic))
            if group.failure:  # An earlier sum may have stopped half way.
                check()
            if array.dtype == np.float16:
                wide = array.astype(np.float32)
                self.sum(wide, check)
                with np.errstate(over="ignore"):
                    array[:] = wide
            elif array.size:
                self.sum(array, check)
        except BaseException as error:
            group.abandon(f"rank {group.rank} failed in {agreement.topic}: {error}")
            outcome.set_exception(error)
        else:
            outcome.set_result(None)


def poll(
    finished: Callable[[], bool],
    while_waiting: Callable[[], None] = lambda: None,
    longest_nap: float = 1e-3,
) -> None:
    """Wait without holding on to a core, and without adding more than an eighth to the wait."""
    start = checked = time.monotonic()
    while not finished():
        now = time.monotonic()
        if now - checked > POLL_SECONDS:
            checked = now
            while_waiting()
        if now - start < 5e-4:
            os.sched_yield()
        else:
            time.sleep(min((now - start) / 8, longest_nap))
