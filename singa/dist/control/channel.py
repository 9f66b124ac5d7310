"""What a launcher gives the control group: a way to send messages to the other ranks."""

from abc import ABC, abstractmethod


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
