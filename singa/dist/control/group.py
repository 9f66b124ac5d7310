"""The control group: small messages by which ranks meet, agree and learn of each other's end.

Every rank takes part in the same rounds in the same order. In a round each has a topic, which says
what it is about to do, and perhaps a value. The ranks first compare 64-bit signatures of these. If
all are equal, each rank knows what the others said, and no message is sent. Otherwise, or if the
wait for a signature is long, each spells its round out to all the others.
"""

from __future__ import annotations

import hashlib
import json
import signal
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NoReturn, Protocol

from singa._core.shm import DIFFERENT, SAME, SUMMED
from singa._runtime import environment
from singa.dist.control.history import History, naming
from singa.dist.control.waiting import POLL_SECONDS
from singa.errors import DistributedError

_LONGEST_GAP_SECONDS = 1

IDLE = "waiting in join()"
"""The topic of a rank that goes along with whatever optional round the others begin."""

_UNEVEN = "Do all ranks have the same number of batches? If they cannot, use `with sgd.join():`."
_STANDING_IN = "Within join(), ranks can stand in only for steps like those they have taken."


class Channel(ABC):
    """Ordered messages between any two ranks."""

    rank: int
    size: int

    @abstractmethod
    def send(self, peer: int, message: bytes) -> None:
        """It never blocks. A message has no newline. One to a peer that has gone is dropped."""

    @abstractmethod
    def receive(self, timeout: float) -> list[tuple[int, bytes | None]]:
        """What has arrived, by sender. None says that the sender's process has ended."""

    @abstractmethod
    def close(self) -> None: ...

    def backlog(self) -> set[int]:
        """The peers whose messages have not all left. They go on only in `send` and `receive`."""
        return set()

    def orphaned(self) -> bool:
        """Whether the process that started this rank has been killed, and left it running."""
        return False

    def suspect(self, silent: set[int]) -> None:  # noqa: B027
        """The watchdog misses these ranks' heartbeats. The launcher may know why."""

    def signal(self, peer: int, number: int) -> None:  # noqa: B027
        """Send a signal to a rank's process, unless a launcher sees to the end of the ranks."""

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


class Comparer(Protocol):
    def compare(self, signature: int, check: Callable[[], None]) -> int:
        """Wait for all ranks, and return `DIFFERENT`, `SAME` or `SUMMED`, as all of them do."""

    def close(self) -> None: ...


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


class Group:
    """Once anything has failed, the group stays failed, and tells the other ranks why."""

    step: ClassVar[int] = 0
    """How many backward passes this process has begun."""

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
        """On rank 0, gets what `send_events` sends."""
        self.on_abort: Callable[[], None] = lambda: None
        """Called when a GPU's exchanges are cut short. What is queued behind them runs anyway."""
        self.comparer: Comparer | None = None
        """Until the ranks have opened one, they spell out every round."""
        self._rounds = self._compared = 0
        self._uncompared: deque[Round] = deque()
        self._comparing: int | None = None
        """The thread that is comparing the first of those."""
        self._turns = threading.Condition()
        self._arrived: dict[int, dict[int, tuple[str, Any]]] = defaultdict(dict)
        self._departed: dict[int, int] = {}
        """With the last round in which each compared its signature."""
        self._gone: set[int] = set()
        """Those of the departed whose processes are known to have ended."""
        self._heard: set[int] = set()
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    # Rounds.

    def propose(self, topic: str, value: Any = None, optional: bool = False) -> Round:
        """Start the next round, without waiting for the others. The value must suit JSON."""
        if self.failure:
            self.fail(self.failure)
        round_ = Round(self, self._rounds + 1, topic, value, optional)
        self._rounds += 1
        self.history.of_rank[self.rank].append((round_.number, round_.step, topic))
        self._uncompared.append(round_)
        return round_

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value."""
        return self.propose(topic, value).values()

    def refuse(self, topic: str) -> None:
        """Take part in a round and do not wait for it. Ranks that do wait for it fail."""
        round_ = self.propose(topic)
        round_.is_refusal = True
        self._spell_out(round_)

    def offer(self, topic: str, send: Callable[[int, Any], bool], data: Any) -> bool:
        """Try for a whole round now: `send` has this data ride with the signature.

        Unless this returns True, the caller must go on to propose the topic.
        """
        if self._compared < self._rounds or self.failure or not send(_signature_of(topic), data):
            return False
        self._compared = self._rounds = self._rounds + 1
        self.history.of_all.append((self._rounds, self.step, topic))
        return True

    def compare_up_to(self, last: Round) -> None:
        """Whichever thread needs a round compares it, and first those before it, which may fail."""
        while round_ := self._take_turn(last):
            try:
                self._compare(round_)
            except BaseException as error:  # A comparison cannot be resumed.
                if self.peers:
                    kind = type(error).__name__
                    self.abandon(f"rank {self.rank} raised {kind} in {round_.topic}: {error}")
                raise
            finally:
                with self._turns:
                    self._comparing = None
                    self._turns.notify_all()

    def _take_turn(self, last: Round) -> Round | None:
        if last.number <= self._compared:
            return None
        with self._turns:
            while last.number > self._compared:
                if self._comparing is None:
                    self._comparing = threading.get_ident()
                    return self._uncompared[0]
                if self._comparing == threading.get_ident():
                    self.fail(f"a signal handler of rank {self.rank} waits within an exchange")
                self._turns.wait()
        return None

    def _compare(self, round_: Round) -> None:
        if self.failure:
            self.fail(self.failure)
        if self.comparer:
            check = partial(self._await_signatures, round_, Deadline(self.rank, round_.topic))
            verdict = self.comparer.compare(_signature(round_.topic, round_.text), check)
        else:
            verdict = DIFFERENT if self.peers else SAME
        round_.summed = verdict == SUMMED
        if verdict != DIFFERENT:
            self.history.of_all.append((round_.number, round_.step, round_.topic))
        elif not round_.is_refusal:
            self._spell_out(round_)
            round_.said = self._collect(round_)
            round_.topic = next((topic for topic, _ in round_.said if topic != IDLE), IDLE)
        self._uncompared.popleft()
        self._compared = round_.number
        self._arrived.pop(round_.number, None)

    def _await_signatures(self, round_: Round, deadline: Deadline) -> None:
        self.require_no_failure()
        arrived = self._arrived[round_.number]
        if arrived or deadline.is_long:
            self._spell_out(*self._uncompared.copy())
        if len(arrived) == self.size and not round_.is_refusal:
            self._require_one_topic(round_, arrived)
        self._require_present(
            round_, {peer for peer, last in self._departed.copy().items() if last < round_.number}
        )
        self.hold_to(deadline, {peer for peer in self.peers if peer not in arrived} or self.silent)

    def _spell_out(self, *rounds: Round) -> None:
        with self._turns:
            for each in [each for each in rounds if not each.is_spelled_out]:
                each.is_spelled_out = True
                self._file(self.rank, each.number, each.step, each.topic, each.value)
                self._tell(self.peers, "round", each.number, each.step, each.topic, each.text)

    def _collect(self, round_: Round) -> list[tuple[str, Any]]:
        """What each rank says in a round that is spelled out."""
        arrived, deadline = self._arrived[round_.number], None
        while len(arrived) < self.size or (self.channel.backlog() and not self.failure):
            self._listen(POLL_SECONDS)
            # In this order, since a rank's farewell follows its last message.
            departed, failure = set(self._departed), self.failure
            missing = {peer for peer in self.peers if peer not in arrived}
            if missing and failure:
                self.fail(failure)
            self._require_present(round_, missing & departed)
            if awaited := missing or self.channel.backlog():
                deadline = deadline or Deadline(self.rank, round_.topic)
                self.hold_to(deadline, awaited)
        self._require_one_topic(round_, arrived)
        return [arrived[rank] for rank in range(self.size)]

    def _require_present(self, round_: Round, absent: set[int]) -> None:
        if absent:
            self._fail_with_report(
                f"{naming(absent)} exited while rank {self.rank} was waiting in {round_.topic}."
                f" {_UNEVEN}"
            )

    def _require_one_topic(self, round_: Round, said: dict[int, tuple[str, Any]]) -> None:
        parties = defaultdict(list)
        for rank in range(self.size):
            parties[said[rank][0]].append(rank)
        if len(parties) - (round_.optional and IDLE in parties) <= 1:
            return
        doings = "; ".join(f"{naming(ranks)} began {topic}" for topic, ranks in parties.items())
        hint = _STANDING_IN if IDLE in parties else _UNEVEN
        self._fail_with_report(f"the ranks disagree: {doings}. {hint}")

    # Failure.

    def check(self, deadline: Deadline) -> None:
        """For a transport to call while it waits: raises if the wait is in vain."""
        self.require_no_failure()
        if deadline.is_long:
            self._spell_out(*self._uncompared.copy())
        self.hold_to(deadline, self.silent)

    def require_no_failure(self) -> None:
        self._listen(0)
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
            self._tell(self.peers, "failure", reason)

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

    def say_farewell(self) -> None:
        """Say that this rank has done its part in every round that it proposed."""
        self._tell(self.peers, "farewell", self._compared)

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
        self._tell(peers | self._departed.keys() - self._gone, "beat")

    # Messages.

    def send_events(self, events: list[str]) -> None:
        """A part of this rank's timeline."""
        self._tell([0], "events", events)

    def _tell(self, peers: Iterable[int], *message: Any) -> None:
        encoded = json.dumps(message).encode()
        with self._sending:
            if not self.has_left:
                for peer in peers:
                    self.channel.send(peer, encoded)
            self.has_left |= message[0] == "farewell"

    def _file(self, rank: int, number: int, step: int, topic: str, value: Any) -> None:
        if rank != self.rank:
            self.history.of_rank[rank].append((number, step, topic))
        if number > self._compared:  # Or the signatures were equal.
            self._arrived[number][rank] = topic, value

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


class Round:
    def __init__(self, group: Group, number: int, topic: str, value: Any, optional: bool) -> None:
        self._group, self.number, self.step = group, number, group.step
        self.topic, self.value, self.optional = topic, value, optional
        self.text = "null" if value is None else json.dumps(value)
        self.within: Round | None = None
        """The round of the training step that this one belongs to."""
        self.said: list[tuple[str, Any]] | None = None
        """Each rank's topic and value, unless all were the same."""
        self.summed = False
        """Whether every rank's data rode with its signature, so that the sum is complete."""
        self.is_spelled_out = self.is_refusal = False

    def confirm(self) -> None:
        """Wait for all ranks, and raise unless they all have this topic, or may be idle and are."""
        self._group.compare_up_to(self)

    def values(self) -> list[Any]:
        self.confirm()
        return [value for _, value in self.said] if self.said else [self.value] * self._group.size

    def active(self) -> list[int]:
        """The ranks that are not idle."""
        self.confirm()
        said = self.said or [(self.topic, None)] * self._group.size
        return [rank for rank, (topic, _) in enumerate(said) if topic != IDLE]


def _signature(topic: str, text: str) -> int:
    digest = hashlib.blake2b(f"{text}\n{topic}".encode(errors="backslashreplace"), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


@lru_cache(256)
def _signature_of(topic: str) -> int:
    return _signature(topic, "null")
