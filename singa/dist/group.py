"""The control group: small messages by which ranks meet, agree and learn of each other's end.

Every rank takes part in the same rounds in the same order. In a round each sends a topic, which
says what it is about to do, and perhaps a value, to all the others.
"""

from __future__ import annotations

import json
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NoReturn

from singa import _settings
from singa.errors import DistributedError

POLL_SECONDS = 0.02


class Channel(ABC):
    """Ordered messages between any two ranks."""

    rank: int
    size: int

    @abstractmethod
    def send(self, peer: int, message: bytes) -> None:
        """A message has no newline. One to a peer that has gone is dropped."""

    @abstractmethod
    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        """What has arrived, by sender. None says that the sender's process has ended."""

    @abstractmethod
    def close(self) -> None: ...

    lingers = False
    """Whether a rank must take all that was sent to it before it exits."""


class Alone(Channel):
    rank, size = 0, 1

    def send(self, peer: int, message: bytes) -> None:
        raise ValueError(f"a world of one has no rank {peer}")

    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        return []

    def close(self) -> None:
        """There is nobody to part from."""


def naming(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


class Deadline:
    """Warns after a tenth of SINGA_TIMEOUT, and raises after all of it."""

    def __init__(self, rank: int, topic: str) -> None:
        self._rank, self._topic = rank, topic
        self._start = time.monotonic()
        self._limit = _settings.timeout()
        self._warned = False

    def check(self, awaited: Iterable[int] = ()) -> None:
        waited = time.monotonic() - self._start
        if waited < self._limit / 10 or (self._warned and waited < self._limit):
            return
        others = naming(awaited) if awaited else "the other ranks"
        report = f"rank {self._rank} has waited {waited:.1f} s for {others} in {self._topic}"
        if waited >= self._limit:
            raise DistributedError(f"{report}. If such waits are normal, raise SINGA_TIMEOUT.")
        self._warned = True
        warnings.warn(report, RuntimeWarning, stacklevel=1)


class Group:
    """Once anything has failed, the group stays failed, and tells the other ranks why."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.rank, self.size = channel.rank, channel.size
        self.failure: str | None = None
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._rounds = 0
        self._arrived: dict[int, dict[int, tuple[str, Any]]] = defaultdict(dict)
        self._departed: set[int] = set()
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    def propose(self, topic: str, value: Any = None) -> Round:
        """Start the next round, without waiting for the others."""
        if self.failure:
            raise DistributedError(self.failure)
        self._rounds += 1
        self._arrived[self._rounds][self.rank] = topic, value
        self._tell("round", self._rounds, topic, value)
        return Round(self, self._rounds, topic)

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        return self.propose(topic, value).values()

    def collect(self, number: int, topic: str) -> list[Any]:
        arrived, deadline = self._arrived[number], None
        while len(arrived) < self.size:
            self._listen(POLL_SECONDS)
            # In this order, since a rank's farewell follows its last message.
            departed, failure = set(self._departed), self.failure
            missing = {peer for peer in self._peers if peer not in arrived}
            if missing and failure:
                raise DistributedError(failure)
            if missing & departed:
                self.fail(
                    f"{naming(missing & departed)} exited while rank {self.rank} was waiting in"
                    f" {topic}. If it reported no error, do all ranks have the same number of"
                    " batches?"
                )
            if missing:
                deadline = deadline or Deadline(self.rank, topic)
                self._hold_to(deadline, missing)
        del self._arrived[number]
        self._require_one_topic({rank: said for rank, (said, _) in arrived.items()})
        return [arrived[rank][1] for rank in range(self.size)]

    def check(self, deadline: Deadline) -> None:
        """For a transport to call while it waits: raises if the wait is in vain."""
        self._listen(0)
        if self.failure:
            raise DistributedError(self.failure)
        self._hold_to(deadline, ())

    def abandon(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._tell("failure", reason)

    def fail(self, reason: str) -> NoReturn:
        self.abandon(reason)
        raise DistributedError(reason) from None

    def leave(self, linger: bool) -> None:
        """Say that this rank has done its part in every round that it proposed."""
        self._tell("farewell")
        while linger and self.channel.lingers and len(self._departed) < len(self._peers):
            self._listen(POLL_SECONDS)
        self.channel.close()

    def _hold_to(self, deadline: Deadline, awaited: Iterable[int]) -> None:
        try:
            deadline.check(awaited)
        except DistributedError as error:
            self.fail(str(error))

    def _require_one_topic(self, topics: dict[int, str]) -> None:
        parties = defaultdict(list)
        for rank, topic in sorted(topics.items()):
            parties[topic].append(rank)
        if len(parties) > 1:
            doings = "; ".join(f"{naming(ranks)} began {topic}" for topic, ranks in parties.items())
            self.fail(f"the ranks disagree: {doings}")

    def _tell(self, *message: Any) -> None:
        encoded = json.dumps(message).encode()
        with self._sending:
            for peer in self._peers:
                self.channel.send(peer, encoded)

    def _listen(self, timeout: float) -> None:
        # If another thread is listening, it files what arrives for this one too.
        if not self._receiving.acquire(timeout=min(timeout, 0.001)):
            return
        try:
            for peer, message in self.channel.receive(timeout):
                match None if message is None else json.loads(message):
                    case ["round", number, topic, value]:
                        self._arrived[number][peer] = topic, value
                    case ["failure", reason]:
                        self.failure = self.failure or reason
                    case ["farewell"]:
                        self._departed.add(peer)
                    case None if peer not in self._departed:
                        self.failure = self.failure or f"rank {peer} was killed or has crashed"
                        self._departed.add(peer)
        finally:
            self._receiving.release()


class Round:
    def __init__(self, group: Group, number: int, topic: str) -> None:
        self._group, self._number, self.topic = group, number, topic
        self._values: list[Any] | None = None
        self._lock = threading.Lock()

    def values(self) -> list[Any]:
        """Wait for all ranks, and raise unless they all have this topic."""
        with self._lock:
            if self._values is None:
                self._values = self._group.collect(self._number, self.topic)
            return self._values
