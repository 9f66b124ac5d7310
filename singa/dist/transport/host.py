"""The transport for host tensors: a thread that runs one exchange after another over a wire."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kInt
from singa.dist.control.group import Group, Round
from singa.dist.control.turns import Turns
from singa.dist.control.waiting import EXCHANGE_THREAD, Bell, Deadline
from singa.dist.transport.base import Exchange, Link, Stats, Transport, Work
from singa.dist.transport.codec import HostCodec

Array = NDArray[Any]
Check = Callable[[], None]

CODEC = HostCodec()
_HEAD_START_SECONDS = 1e-3
"""Outside a step, the program may wait for each sum at once. Waking for every one only slows it."""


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


@dataclass(slots=True, eq=False)
class _Task:
    """An exchange, from its start to its outcome."""

    transport: "HostTransport"
    number: int
    due: float
    """When the thread takes it up, unless the program has come to wait for it."""
    exchange: Exchange
    vectors: list[Array]
    agreement: Round
    stats: Stats
    error: BaseException | None = None

    @property
    def topic(self) -> str:
        return self.agreement.topic

    def wait(self) -> None:
        if self.number > self.transport.tasks.done:
            self.stats.wait_for(self.transport.tasks.finish, self.number)
        if self.error:
            self.transport.group.noticed = True
            raise self.error


class HostTransport(Transport):
    """If the thread has not begun an exchange, its waiter runs it, and saves two hand-overs."""

    def __init__(self, group: Group, wire: Wire) -> None:
        self.name, self.wire, self.group = wire.name, wire, group
        self._head_start = wire.head_start
        self.tasks: Turns[_Task] = Turns(self._run, group)
        self._bell, self._closing = Bell(), False
        self._alarm = math.inf
        """When the thread will wake by itself."""
        self._latest_due = 0.0
        # Python would wait for an executor's thread before our exit hook could stop it.
        self._thread = threading.Thread(target=self._serve, name=EXCHANGE_THREAD, daemon=True)
        self._thread.start()

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        due = time.monotonic() + (self._head_start if agreement.within else _HEAD_START_SECONDS)
        vectors = list(map(CODEC.vector, tensors))
        task = _Task(self, self.tasks.added + 1, due, exchange, vectors, agreement, stats)
        self.tasks.add(task)
        self._latest_due = due
        if due < self._alarm:
            self._bell.ring()
        return task

    def disown(self, error: Exception) -> None:
        for task in self.tasks.undone.values():
            task.error = error
        self.tasks.done = self.tasks.added

    def close(self) -> None:
        self._closing = True
        self._bell.ring()
        self._thread.join()
        self.wire.close()

    def _serve(self) -> None:
        """Waking takes the program's core. So while exchanges keep coming, it needs no bell."""
        while not self._closing:
            self._alarm = math.inf  # While it looks, a new task must ring.
            first, now = self.tasks.undone.get(self.tasks.done + 1), time.monotonic()
            due = first.due if first else self._latest_due
            if first and due <= now:
                self.tasks.finish(first.number)
            else:
                self._alarm = due if due > now else math.inf
                self._bell.nap(self._alarm - now)
        self.tasks.finish(self.tasks.added)

    def _run(self, task: _Task) -> None:
        group, agreement, vectors = self.group, task.agreement, task.vectors
        try:
            task.vectors = []
            agreement.confirm()
            check = partial(group.check, Deadline(group.rank, task.topic))
            if group.failure:  # An earlier exchange may have stopped half way.
                check()
            if agreement.summed:
                task.stats.bytes_sent += vectors[0].nbytes
            elif vectors[0].size:
                task.exchange(_HostLink(group, self.wire, check, task.stats), *vectors)
        except BaseException as error:
            task.error, self.failed = error, True
            group.abandon(f"rank {group.rank} failed in {task.topic}: {error!s}")
