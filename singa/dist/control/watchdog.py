"""A thread that watches the job while the program is busy, or is stuck inside a library."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NoReturn, Protocol

from singa._runtime import environment
from singa.dist.control.group import Group
from singa.dist.control.history import naming
from singa.errors import DistributedError

TICK_SECONDS = 0.25
GRACE_SECONDS = 4
"""How long the program has to meet a failure as an exception, before its process is ended."""

_LONGEST_BEAT_SECONDS = 5
_BEATS_UNTIL_SILENT = 4


class Watched(Protocol):
    """A transport."""

    stuck: bool

    def inspect(self) -> None: ...


class Watchdog:
    """It counts ticks, not seconds, so that a job that was suspended as a whole can go on."""

    def __init__(
        self, group: Group, transports: Callable[[], Iterable[Watched]], chore: Callable[[], None]
    ) -> None:
        self._group, self._transports, self._chore = group, transports, chore
        self._patience = environment.timeout() / TICK_SECONDS
        self._period = max(1, int(min(self._patience / 20, _LONGEST_BEAT_SECONDS / TICK_SECONDS)))
        self._silence = dict.fromkeys(group.peers, 0)
        # A rank gets a beat only when it has answered the last, so a stopped one's line stays free.
        self._answered = set(group.peers)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="singa-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        group, ticks, ignored = self._group, 0, 0
        while not self._stopping.wait(TICK_SECONDS):
            ticks += 1
            if group.channel.orphaned():
                self._end("the process that started the job has ended")
            lost = self._listen()
            group.channel.suspect(group.silent)
            self._chore()
            if ticks % self._period == 0:
                group.beat(self._answered)
                self._answered.clear()
            if lost:
                group.abandon(
                    f"{naming(lost)} has not responded for {environment.timeout():g} s: it is"
                    f" stopped, or the network is down\n{group.history.report()}"
                )
            if deadline := group.blocked_until:
                self._attempt(partial(group.check, deadline))
            transports = list(self._transports())
            for transport in transports:
                self._attempt(transport.inspect)
            stuck = group.blocked_until or any(each.stuck for each in transports)
            helpless = not group.noticed or stuck or (lost and group.has_left)
            if (
                group.failure
                and helpless
                and (ignored := ignored + 1) > GRACE_SECONDS / TICK_SECONDS
            ):
                self._end(group.failure)

    def _attempt(self, check: Callable[[], None]) -> None:
        try:
            check()
        except DistributedError:
            pass  # The group has the reason.
        except Warning as warning:  # The program has made warnings errors.
            self._group.abandon(str(warning))

    def _listen(self) -> list[int]:
        """Returns the ranks that have been silent for all of SINGA_TIMEOUT."""
        heard, present = self._group.take_heard(), self._group.present()
        self._answered |= heard
        self._silence = {peer: 0 if peer in heard else self._silence[peer] + 1 for peer in present}
        quiet = _BEATS_UNTIL_SILENT * self._period
        self._group.silent = {peer for peer, ticks in self._silence.items() if ticks > quiet}
        return [peer for peer in self._group.silent if self._silence[peer] > self._patience]

    def _end(self, reason: str) -> NoReturn:
        with suppress(OSError):
            os.write(2, f"singa: ending rank {self._group.rank}: {reason}\n".encode())
        self._group.end_unresponsive()
        try:  # The program may hold the stream's lock, or be stuck writing to it.
            flushing = threading.Thread(target=sys.stdout.flush, daemon=True)
            flushing.start()  # Python 3.12 may refuse this during exit.
            flushing.join(1)
        finally:
            os._exit(1)
