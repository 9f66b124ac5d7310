"""A rank's peers: its messages to them, and what it knows of their failures and departures."""

import json
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from singa.dist.control.channel import Channel
from singa.dist.control.history import History
from singa.dist.control.waiting import POLL_SECONDS, Deadline
from singa.errors import DistributedError


class Peers(ABC):
    """Once anything has failed, the group stays failed, and tells the other ranks why."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.rank, self.size = channel.rank, channel.size
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.history = History(self.size)
        self.failure: str | None = None
        self.noticed = False
        """Whether the program has met the failure as an exception."""
        self.has_left = False
        self.blocked_until: Deadline | None = None
        """Set while the program is in a call that cannot be interrupted."""
        self.silent: set[int] = set()
        """The ranks whose heartbeats the watchdog misses."""
        self.take_events: Callable[[list[str]], None] = lambda events: None
        """On rank 0, gets what the others tell as "events"."""
        self.on_abort: Callable[[], None] = lambda: None
        """Called when a GPU's exchanges are cut short. What is queued behind them runs anyway."""
        self._departed: dict[int, int] = {}
        """With the last round in which each compared its signature."""
        self._gone: set[int] = set()
        """Those of the departed whose processes are known to have ended."""
        self._heard: set[int] = set()
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    # Failure.

    def require_no_failure(self, seconds: float = 0) -> None:
        """It listens for news of one for so long."""
        end = time.monotonic() + seconds
        self._listen(0)
        while not self.failure and time.monotonic() < end:
            self._listen(POLL_SECONDS)
        if self.failure:
            self.fail(self.failure)

    @contextmanager
    def blocking(self, topic: str) -> Iterator[None]:
        """Around a call that waits for other ranks and cannot be interrupted."""
        outer, self.blocked_until = self.blocked_until, Deadline(self.rank, topic)
        try:
            yield
        finally:
            self.blocked_until = outer

    def abandon(self, reason: str) -> None:
        if not threading.current_thread().name.startswith("singa-"):
            self.noticed = True
        if not self.failure:
            self.failure = reason
            self.tell(self.peers, "failure", reason)

    def abandon_after(self, error: BaseException, topic: str) -> None:
        if self.peers:  # A rank that is alone has nobody to be out of step with.
            self.abandon(f"rank {self.rank} raised {type(error).__name__} in {topic}: {error}")

    def fail(self, reason: str) -> NoReturn:
        self.abandon(reason)
        raise DistributedError(reason) from None

    def _fail_with_report(self, reason: str) -> NoReturn:
        self.fail(f"{reason}\n{self.history.report()}")

    def hold_to(self, deadline: Deadline, awaited: Iterable[int]) -> None:
        try:
            deadline.check(awaited)
        except DistributedError as error:
            self._fail_with_report(str(error))

    # Leaving.

    def end_unresponsive(self) -> None:
        """After a failure. A stopped rank cannot end itself, and its parent may wait for it.

        One that is only woken meets the failure as all others do.
        """
        for peer in self.present():
            self.channel.signal(peer, signal.SIGKILL if peer in self.silent else signal.SIGCONT)

    def await_farewells(self) -> bool:
        """Whether all the others leave in good order too. They may have long work of their own."""
        while self.present() and not self.failure:
            self._listen(POLL_SECONDS)
        return not self.failure

    def linger(self) -> None:
        """Stay for as long as the channel needs this rank."""
        while self.present() and (self.channel.lingers or self.channel.backlog()):
            self._listen(POLL_SECONDS)

    # For the watchdog.

    def present(self) -> list[int]:
        return [peer for peer in self.peers if peer not in self._departed]

    def take_heard(self) -> set[int]:
        """The ranks that have sent anything since the last call."""
        self._listen(0)
        heard = self._heard.copy()
        self._heard -= heard
        return heard

    def beat(self, peers: set[int]) -> None:
        """A rank that lingers after its farewell answers nothing, but listens."""
        self.tell(peers | self._departed.keys() - self._gone, "beat")

    # Messages.

    def tell(self, peers: Iterable[int], *message: Any) -> None:
        encoded = json.dumps(message).encode()
        with self._sending:
            if not self.has_left:
                for peer in peers:
                    self.channel.send(peer, encoded)
            self.has_left |= message[0] == "farewell"

    @abstractmethod
    def _file(self, rank: int, number: int, step: int, topic: str, value: Any) -> None:
        """Take what a rank says in a round."""

    def _listen(self, timeout: float) -> None:
        # If another thread is listening, it files what arrives for this one too.
        if not self._receiving.acquire(timeout=min(timeout, 0.001)):
            return
        try:
            for peer, message in self.channel.receive(timeout):
                self._heard.add(peer)
                match None if message is None else json.loads(message):
                    case ["round", number, step, topic, text]:
                        self._file(peer, number, step, topic, json.loads(text))
                    case ["failure", reason]:
                        self.failure = self.failure or reason
                    case ["events", events]:
                        self.take_events(events)
                    case ["farewell", compared]:
                        self._departed[peer] = compared
                    case None:
                        self._note_end(peer)
        finally:
            self._receiving.release()

    def _note_end(self, peer: int) -> None:
        if peer not in self._departed and not self.failure:
            self.failure = f"rank {peer} was killed or has crashed\n{self.history.report()}"
        self._departed.setdefault(peer, 0)
        self._gone.add(peer)
