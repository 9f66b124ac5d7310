"""The control group: small messages by which ranks meet, agree and learn of each other's end.

Every rank takes part in the same rounds in the same order. In a round each has a topic, which says
what it is about to do, and perhaps a value. The ranks first compare 64-bit signatures of these. If
all are equal, each rank knows what the others said, and no message is sent. Otherwise, or if the
wait for a signature is long, each spells its round out to all the others.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, ClassVar, Protocol

from singa._core.shm import DIFFERENT, SAME, SUMMED
from singa.dist.control.channel import Channel
from singa.dist.control.history import naming
from singa.dist.control.peers import Peers
from singa.dist.control.turns import Turns
from singa.dist.control.waiting import POLL_SECONDS, Deadline

IDLE = "waiting in join()"
"""The topic of a rank that goes along with whatever optional round the others begin."""

_UNEVEN = "Do all ranks have the same number of batches? If they cannot, use `with sgd.join():`."
_STANDING_IN = "Within join(), ranks can stand in only for steps like those they have taken."


class Comparer(Protocol):
    def compare(self, signature: int, check: Callable[[], None]) -> int:
        """Wait for all ranks, and return `DIFFERENT`, `SAME` or `SUMMED`, as all of them do."""

    def close(self) -> None:
        """It raises if a comparison that has begun cannot end."""


class Group(Peers):
    step: ClassVar[int] = 0
    """How many backward passes this process has begun."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.comparer: Comparer | None = None
        """Until the ranks have opened one, they spell out every round."""
        self.send_ahead: Callable[[int], None] = lambda last: None
        """Starts to compare the rounds up to this number. None can be called off afterwards."""
        self.rounds: Turns[Round] = Turns(self._compare, self)
        self._arrived: dict[int, dict[int, tuple[str, Any]]] = defaultdict(dict)
        self._spelling = threading.RLock()

    def propose(self, topic: str, value: Any = None, optional: bool = False) -> Round:
        """Start the next round, without waiting for the others. The value must suit JSON."""
        if self.failure:
            self.fail(self.failure)
        round_ = Round(self, self.rounds.added + 1, topic, value, optional)
        self.history.of_rank[self.rank].append((round_.number, round_.step, topic))
        self.rounds.add(round_)
        return round_

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value."""
        return self.propose(topic, value).values()

    def refuse(self, topic: str) -> None:
        """Take part in a round and do not wait for it. Ranks that do wait for it fail."""
        round_ = self.propose(topic)
        round_.is_unwanted = True
        self._spell_out(round_)

    def offer(self, topic: str, send: Callable[[int, Any], bool], data: Any) -> bool:
        """Try for a whole round now: `send` has this data ride with the signature.

        Unless this returns True, the caller must go on to propose the topic.
        """
        rounds = self.rounds
        if rounds.done < rounds.added or self.failure or not send(_signature_of(topic), data):
            return False
        rounds.done = rounds.added = rounds.added + 1
        self.history.of_all.append((rounds.added, self.step, topic))
        return True

    def check(self, deadline: Deadline) -> None:
        """For a transport to call while it waits: raises if the wait is in vain."""
        self.require_no_failure()
        if deadline.is_long:
            self._spell_out(*self.rounds.undone.values())
        self.hold_to(deadline, self.silent)

    def see_out(self, last: int) -> None:
        """Compare the signatures up to this round, but wait for no rank to spell one out."""
        for each in self.rounds.undone.values():
            each.is_unwanted = True
        self.rounds.finish(last)

    def say_farewell(self) -> None:
        """Say that this rank has done its part in every round that it proposed."""
        self.tell(self.peers, "farewell", self.rounds.done)

    def _compare(self, round_: Round) -> None:
        if self.failure:
            self.fail(self.failure)
        verdict = DIFFERENT if self.peers else SAME
        if self.comparer:
            check = partial(self._await_signatures, round_, Deadline(self.rank, round_.topic))
            verdict = self.comparer.compare(round_.signature, check)
        round_.summed = verdict == SUMMED
        if verdict != DIFFERENT:
            self.history.of_all.append((round_.number, round_.step, round_.topic))
        elif not round_.is_unwanted:
            self._spell_out(round_)
            round_.said = self._collect(round_)
            round_.topic = next((topic for topic, _ in round_.said if topic != IDLE), IDLE)
        self._arrived.pop(round_.number, None)

    def _await_signatures(self, round_: Round, deadline: Deadline) -> None:
        self.require_no_failure()
        arrived = self._arrived[round_.number]
        if arrived or deadline.is_long:
            self._spell_out(*self.rounds.undone.values())
        if len(arrived) == self.size and not round_.is_unwanted:
            self._require_one_topic(round_, arrived)
        self._require_present(
            round_, {peer for peer, last in self._departed.copy().items() if last < round_.number}
        )
        self.hold_to(deadline, {peer for peer in self.peers if peer not in arrived} or self.silent)

    def _spell_out(self, *rounds: Round) -> None:
        with self._spelling:
            for each in [each for each in rounds if not each.is_spelled_out]:
                each.is_spelled_out = True
                self._file(self.rank, each.number, each.step, each.topic, each.value)
                self.tell(self.peers, "round", each.number, each.step, each.topic, each.text)

    def _collect(self, round_: Round) -> list[tuple[str, Any]]:
        """What each rank says in a round that is spelled out."""
        arrived, deadline = self._arrived[round_.number], Deadline(self.rank, round_.topic)
        while len(arrived) < self.size or (self.channel.backlog() and not self.failure):
            self._listen(POLL_SECONDS)
            # In this order, since a rank's farewell follows its last message.
            departed, failure = set(self._departed), self.failure
            missing = {peer for peer in self.peers if peer not in arrived}
            if missing and failure:
                self.fail(failure)
            self._require_present(round_, missing & departed)
            if awaited := missing or self.channel.backlog():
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

    def _file(self, rank: int, number: int, step: int, topic: str, value: Any) -> None:
        if rank != self.rank:
            self.history.of_rank[rank].append((number, step, topic))
        if number > self.rounds.done:  # Or the signatures were equal.
            self._arrived[number][rank] = topic, value


class Round:
    """In its `with` block a rank starts its exchanges. One that starts only some is out of step."""

    def __init__(self, group: Group, number: int, topic: str, value: Any, optional: bool) -> None:
        self._group, self.number, self.step = group, number, group.step
        self.topic, self.value, self.optional = topic, value, optional
        self.text = "null" if value is None else json.dumps(value)
        self.signature = _signature_of(topic) if value is None else _signature(topic, self.text)
        self.within: Round | None = None
        """The round of the training step that this one belongs to."""
        self.said: list[tuple[str, Any]] | None = None
        """Each rank's topic and value, unless all were the same."""
        self.summed = False
        """Whether every rank's data rode with its signature, so that the sum is complete."""
        self.is_spelled_out = False
        self.is_unwanted = False
        """Whether this rank takes part, but has no use for what the others say."""

    def __enter__(self) -> Round:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._group.abandon_after(error, self.topic)

    def confirm(self) -> None:
        """Wait for all ranks, and raise unless they all have this topic, or may be idle and are."""
        self._group.rounds.finish(self.number)

    def values(self) -> list[Any]:
        self.confirm()
        return [value for _, value in self.said] if self.said else [self.value] * self._group.size

    def active(self) -> list[int]:
        """The ranks that are not idle."""
        self.confirm()
        said = self.said or [(self.topic, None)] * self._group.size
        return [rank for rank, (topic, _) in enumerate(said) if topic != IDLE]


def _signature(topic: str, text: str = "null") -> int:
    digest = hashlib.blake2b(f"{text}\n{topic}".encode(errors="backslashreplace"), digest_size=8)
    return int.from_bytes(digest.digest(), "little")


_signature_of = lru_cache(256)(_signature)
