"""The transport for host tensors: a thread that runs one exchange after another over a wire."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.shm import DIFFERENT, SAME
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kInt
from singa.dist.control.group import Deadline, Group, Round
from singa.dist.control.waiting import EXCHANGE_THREAD
from singa.dist.transport.base import Exchange, Link, Stats, Transport, Work
from singa.dist.transport.codec import HostCodec

Array = NDArray[Any]
Check = Callable[[], None]

CODEC = HostCodec()
_ASIDE_SECONDS = 1e-3


class Wire(ABC):
    """Blocking collectives over vectors that are not empty. `check` raises if a wait is in vain.

    A wire needs only `sum` and `gather`. The others, which are those of `Link`, follow from them.
    """

    name: str
    head_start = 0.0
    """For so many seconds, an exchange of a training step is left to the program's own wait."""

    @abstractmethod
    def sum(self, values: Array, check: Check) -> None:
        """In place, of float32, float16 or int32."""

    def gather(self, own: Array, rows: Array, check: Check) -> None:
        """Fill a row from each rank, in an order that all ranks share."""
        raise NotImplementedError(f"{type(self).__name__} has neither gather nor share")

    def share(self, rows: Array, rank: int, check: Check) -> None:
        order, gathered = np.empty((len(rows), 1), np.int32), np.empty_like(rows)
        self.gather(np.array([rank], np.int32), order, check)
        self.gather(rows[rank], gathered, check)
        rows[order[:, 0]] = gathered

    def broadcast(self, values: Array, root: int, rank: int, check: Check) -> None:
        bits = values.view(f"i{values.itemsize}")  # A sum of floats may lose the sign of a zero.
        total = bits.astype(np.int32) if rank == root else np.zeros(bits.shape, np.int32)
        self.sum(total, check)
        bits[...] = total

    def scatter_sum(self, rows: Array, own: Array, rank: int, check: Check) -> None:
        total = rows.copy()
        self.sum(total.reshape(-1), check)
        own[...] = total[rank]

    def compare(self, signature: int, check: Check) -> int:
        """As `Comparer.compare`. The sums of 16 bits cannot wrap on up to 32,768 ranks."""
        own = np.array([1, *np.array([signature], np.uint64).view(np.uint16)], np.int32)
        self.sum(total := own.copy(), check)
        return SAME if (total == total[0] * own).all() else DIFFERENT

    def close(self) -> None:  # noqa: B027
        """Called when the process exits."""


class _HostLink(Link):
    def __init__(self, group: Group, wire: Wire, check: Check, stats: Stats) -> None:
        super().__init__(group.size, CODEC)
        self._rank, self._wire, self._check, self._stats = group.rank, wire, check, stats

    def sum(self, values: Array) -> None:
        self._wire.sum(values, self._check)
        self._stats.bytes_sent += values.nbytes

    def broadcast(self, values: Array, root: int) -> None:
        self._wire.broadcast(values, root, self._rank, self._check)
        self._stats.bytes_sent += values.nbytes * (root == self._rank)

    def share(self, rows: Array) -> None:
        self._wire.share(rows.reshape(self.size, -1), self._rank, self._check)
        self._stats.bytes_sent += rows.nbytes // self.size

    def scatter_sum(self, values: Array, own: Array) -> None:
        self._wire.scatter_sum(values.reshape(self.size, -1), own, self._rank, self._check)
        self._stats.bytes_sent += values.nbytes - own.nbytes

    def gather(self, own: Array) -> Array:
        rows = CODEC.new(self.size * own.size, kInt)
        rows.reshape(self.size, -1)[self._rank] = own
        self.share(rows)
        return rows


class _Task:
    """An exchange, from its start to its outcome."""

    def __init__(
        self,
        transport: "HostTransport",
        exchange: Exchange,
        vectors: list[Array],
        agreement: Round,
        stats: Stats,
    ) -> None:
        self._transport, self._exchange, self._vectors = transport, exchange, vectors
        self._agreement, self._stats = agreement, stats
        self._done = False
        self.due = time.monotonic() + transport.head_start if agreement.within else 0
        self._error: BaseException | None = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def done(self) -> bool:
        return self._done

    def wait(self) -> None:
        if not self._done:
            with self._stats.waiting():
                self._transport.finish(self)
        if self._error:
            self._transport.group.noticed = True
            raise self._error

    def disown(self, error: Exception) -> None:
        self._done, self._error = True, error

    def run(self) -> None:
        group, agreement = self._transport.group, self._agreement
        try:
            agreement.confirm()
            check = partial(group.check, Deadline(group.rank, agreement.topic))
            if group.failure:  # An earlier exchange may have stopped half way.
                check()
            if agreement.summed:
                self._stats.bytes_sent += self._vectors[0].nbytes
            elif self._vectors[0].size:
                link = _HostLink(group, self._transport.wire, check, self._stats)
                self._exchange(link, *self._vectors)
        except BaseException as error:
            self._error, self._transport.failed = error, True
            group.abandon(f"rank {group.rank} failed in {agreement.topic}: {error!s}")
        finally:
            self._transport.tasks.popleft()
            self._done, self._vectors = True, []
            self.unfinished.release()


class HostTransport(Transport):
    def __init__(self, group: Group, wire: Wire) -> None:
        self.name, self.wire, self.group = wire.name, wire, group
        self.head_start = wire.head_start
        self.tasks: deque[_Task] = deque()
        """The unfinished ones, of which only the first may be running."""
        self._helper: int | None = None
        self._running = threading.Lock()
        self._helped = self._closing = False
        self._needed = threading.Event()
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Python would wait for an executor's thread before our exit hook could stop it.
        self._thread = threading.Thread(target=self._serve, name=EXCHANGE_THREAD, daemon=True)
        self._thread.start()

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        task = _Task(self, exchange, [CODEC.vector(each) for each in tensors], agreement, stats)
        self.tasks.append(task)
        if self._calls.empty():
            self._calls.put(None)
        return task

    def finish(self, task: _Task) -> None:
        """If the thread has not begun, its waiter does the work, and saves two hand-overs."""
        if self._helper == threading.get_ident():
            self.group.fail(f"a signal handler of rank {self.group.rank} waits within an exchange")
        if self._running.acquire(blocking=False):
            try:
                self._helper, self._helped = threading.get_ident(), True
                while not task.done():
                    self.tasks[0].run()
            finally:
                self._helper = None
                self._running.release()
        else:
            self._needed.set()
            with task.unfinished:
                self._needed.clear()

    def disown(self, error: Exception) -> None:
        for task in self.tasks:
            task.disown(error)

    def close(self) -> None:
        self._closing = True
        self._needed.set()
        self._calls.put(None)
        self._thread.join()
        self.wire.close()

    def _serve(self) -> None:
        while not self._closing or self.tasks:
            if pause := self._pause():
                self._needed.wait(pause)
            elif not self.tasks:
                self._calls.get()
            elif self._running.acquire(blocking=False):
                try:
                    if self.tasks:
                        self.tasks[0].run()
                finally:
                    self._running.release()
            else:
                time.sleep(_ASIDE_SECONDS)

    def _pause(self) -> float:
        """For how long the thread leaves the next exchange to the program."""
        if self._needed.is_set():
            return 0
        if self._helped:  # It may wait for each sum at once. Waking for every one only slows it.
            self._helped = False
            return _ASIDE_SECONDS
        with suppress(IndexError):
            return max(0, self.tasks[0].due - time.monotonic())
        return 0
