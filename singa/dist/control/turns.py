"""Work that is done once and in order, each piece by the first thread that needs it."""

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from singa.dist.control.peers import Peers


class _Piece(Protocol):
    @property
    def topic(self) -> str: ...


T = TypeVar("T", bound=_Piece)


class Turns(Generic[T]):
    """The pieces are numbered from 1. None can be resumed, so one that raises fails the job."""

    def __init__(self, run: Callable[[T], None], peers: Peers) -> None:
        self._run, self._peers, self._running = run, peers, False
        self.added = self.done = 0
        self.undone: dict[int, T] = {}
        # One for each piece, so that no thread waits for a later piece than it needs.
        self._locks: dict[int, threading.RLock] = {}

    def add(self, piece: T) -> None:
        number = self.added + 1
        self.undone[number], self._locks[number], self.added = piece, threading.RLock(), number

    def finish(self, last: int) -> None:
        while (number := self.done + 1) <= last:
            with self._locks.get(number) or threading.RLock():  # A done piece has none.
                if self.done >= number:  # Another thread was quicker.
                    continue
                if self._running:
                    rank = self._peers.rank
                    self._peers.fail(f"a signal handler of rank {rank} waits within an exchange")
                piece = self.undone[number]
                try:
                    self._running = True
                    self._run(piece)
                    self._running, self.done = False, number
                except BaseException as error:
                    self._peers.abandon_after(error, piece.topic)
                    self._running = False
                    raise
                del self.undone[number], self._locks[number]
