"""Comparing the ranks' signatures of their rounds, across a network."""

import threading
from collections import deque
from typing import Any

import numpy as np

from singa._core.shm import DIFFERENT, SAME
from singa.dist.control.group import Group
from singa.dist.transport.host import Array, Check
from singa.dist.transport.network import Network

_MOST_AHEAD = 16


class Signatures:
    """They have a network of their own, so that they need not queue behind data.

    The ranks sum them in parts of 16 bits, which cannot wrap on up to 32,768 ranks.
    """

    def __init__(self, group: Group, network: Network) -> None:
        self._group, self._rounds, self._network = group, group.rounds, network
        self._sent: deque[tuple[Any, Array, Array]] = deque()
        self._last_sent = self._last_promised = group.rounds.done
        self._sending = threading.RLock()
        group.send_ahead = self._send

    def _send(self, last: int) -> None:
        with self._sending:
            self._last_promised = max(self._last_promised, last)
            while self._last_sent < min(last, self._rounds.done + _MOST_AHEAD):
                self._last_sent += 1
                signature = self._rounds.undone[self._last_sent].signature
                total = np.array([signature], np.uint64).view(np.uint16).astype(np.int32)
                expected = total * self._network.size
                self._sent.append((self._network.start_sum(total), total, expected))

    def compare(self, signature: int, check: Check) -> int:
        self._send(self._rounds.done + 1)
        request, total, expected = self._sent.popleft()
        self._network.finish(request, check)
        return SAME if (total == expected).all() else DIFFERENT

    def close(self) -> None:
        """A sum that was sent ahead must end, even if the program never asked for its outcome."""
        try:
            self._group.see_out(self._last_promised)
        finally:
            self._network.close()
