"""The transport for host tensors: a thread that runs one exchange after another over a wire."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from numpy.typing import NDArray

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kInt
from singa.dist.codec import HostCodec
from singa.dist.group import Deadline, Group, Round
from singa.dist.transport import Exchange, Link, Stats, Transport, Work

Array = NDArray[Any]
Check = Callable[[], None]

CODEC = HostCodec()


class Wire(ABC):
    """Blocking collectives over vectors that are not empty. `check` raises if a wait is in vain."""

    name: str

    @abstractmethod
    def sum(self, values: Array, check: Check) -> None:
        """In place, of float32, float16 or int32."""

    @abstractmethod
    def gather(self, own: Array, rows: Array, check: Check) -> None:
        """Fill a row from each rank, in an order that all ranks share."""

    def close(self) -> None:  # noqa: B027
        """Called when the process exits."""


class _HostLink(Link):
    def __init__(self, size: int, wire: Wire, check: Check, stats: Stats) -> None:
        super().__init__(size, CODEC)
        self._wire, self._check, self._stats = wire, check, stats

    def sum(self, values: Array) -> None:
        self._wire.sum(values, self._check)
        self._stats.bytes_sent += values.nbytes

    def gather(self, own: Array) -> Array:
        gathered = CODEC.new(self.size * own.size, kInt)
        self._wire.gather(own, gathered.reshape(self.size, -1), self._check)
        self._stats.bytes_sent += own.nbytes
        return gathered


class _Outcome(Future[None]):
    def __init__(self, group: Group, stats: Stats) -> None:
        super().__init__()
        self._group, self.stats = group, stats

    def wait(self) -> None:
        with self.stats.waiting():
            self._group.noticed |= self.exception() is not None
            self.result()


class HostTransport(Transport):
    def __init__(self, group: Group, wire: Wire) -> None:
        self.name, self.wire = wire.name, wire
        self._group = group
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Python would wait for an executor's thread before our exit hook could stop it.
        self._thread = threading.Thread(target=self._serve, name="singa-exchange", daemon=True)
        self._thread.start()

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        outcome, vectors = _Outcome(self._group, stats), [CODEC.vector(each) for each in tensors]
        self._queue.put(partial(self._run, exchange, vectors, agreement, outcome))
        return outcome

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self.wire.close()

    def _serve(self) -> None:
        while run := self._queue.get():
            run()
            del run  # It holds the tensors.

    def _run(
        self, exchange: Exchange, vectors: list[Array], agreement: Round, outcome: _Outcome
    ) -> None:
        group = self._group
        try:
            agreement.values()
            check = partial(group.check, Deadline(group.rank, agreement.topic))
            if group.failure:  # An earlier exchange may have stopped half way.
                check()
            if vectors[0].size:
                exchange(_HostLink(group.size, self.wire, check, outcome.stats), *vectors)
        except BaseException as error:
            group.abandon(f"rank {group.rank} failed in {agreement.topic}: {error}")
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
