"""What a transport is: it runs exchanges beside the computation, in the order of their start."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from singa._core.tensor import Tensor as Raw
from singa.dist.control.group import Round
from singa.dist.control.waiting import program_begins_to_wait, program_waits
from singa.dist.transport.codec import Codec, Vector
from singa.profiling import timing

T = TypeVar("T")


@dataclass
class Stats:
    bytes_sent: int = 0
    exchanges: int = 0
    wait_seconds: float = 0.0

    def wait_for(self, wait: Callable[..., T], *arguments: object) -> T:
        """Make a call in which the program waits for other ranks."""
        start, program_waits[0] = time.perf_counter(), True
        program_begins_to_wait.ring()
        try:
            with timing.waiting():
                return wait(*arguments)
        finally:
            program_waits[0] = False
            self.wait_seconds += time.perf_counter() - start


class Link:
    """What an exchange works with: the collectives, and a codec for the device.

    Here they are those of a world of one, in which a vector is its own sum.
    """

    def __init__(self, size: int, codec: Codec) -> None:
        self.size, self.codec = size, codec

    def sum(self, values: Vector) -> None:
        """In place."""

    def broadcast(self, values: Vector, root: int) -> None:
        """In place."""

    def share(self, rows: Vector) -> None:
        """A vector has an equal part for each rank. Each has filled its own, and gets the rest."""

    def scatter_sum(self, values: Vector, own: Vector) -> None:
        """`own` gets this rank's part of the sum. It is that part of `values`, or lies apart."""

    def gather(self, own: Vector) -> Vector:
        """All ranks' int32 vectors, of one size, end to end."""
        return own


Exchange = Callable[..., None]
"""Takes a link, then a vector for each tensor. See `singa.dist.transport.exchanges`."""


class Work(Protocol):
    def wait(self) -> None:
        """Order all later computation after this work, or raise its error."""


class Transport(ABC):
    name: str
    stuck = False
    """Whether the device has been held in one exchange for all of SINGA_TIMEOUT, and still is."""
    failed = False
    """Whether an exchange has ended in an error, which only waiting for it raises."""

    @abstractmethod
    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        """Start an exchange over row-major tensors, after the computation queued so far.

        Nothing is sent or changed unless the ranks turn out to agree. The caller has passed the
        tensors' gates, and keeps away from them until it has waited.
        """

    def meet(self, agreement: Round, stats: Stats) -> None:  # noqa: B027
        """Called with a step's round before any round within that step is proposed."""

    def close(self) -> None:  # noqa: B027
        """Finish what was started, unless the group has failed."""

    def destroy(self) -> None:  # noqa: B027
        """After `close` and this rank's farewell, release what ranks can only release together."""

    def disown(self, error: Exception) -> None:  # noqa: B027
        """In a forked child: waiting for the rank's unfinished exchanges raises this."""

    def inspect(self) -> None:  # noqa: B027
        """For the watchdog: fail the group if an exchange that no thread watches has gone wrong."""


class _Finished:
    def wait(self) -> None:
        """There is nothing to wait for."""


class NoTransport(Transport):
    """A world of one sends nothing, but still rounds and selects."""

    name = "none"

    def __init__(self, make_codec: Callable[[], Codec]) -> None:
        self._make_codec = make_codec

    def start(
        self, exchange: Exchange, tensors: Sequence[Raw], agreement: Round, stats: Stats
    ) -> Work:
        agreement.confirm()
        codec = self._make_codec()
        if tensors[0].size:
            exchange(Link(1, codec), *map(codec.vector, tensors))
        return _Finished()
