"""What each rank has been doing, for the report of a failure."""

from collections import defaultdict, deque
from collections.abc import Iterable

_TOPICS_KEPT = 3


def naming(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


class History:
    def __init__(self, size: int) -> None:
        self.hosts = ["an unknown host"] * size
        self.steps = [0] * size
        self._topics: list[deque[str]] = [deque(maxlen=_TOPICS_KEPT) for _ in range(size)]

    def note(self, rank: int, step: int, topic: str) -> None:
        self.steps[rank] = step
        self._topics[rank].append(topic)

    def report(self) -> str:
        alike = defaultdict(list)
        for rank, (host, step) in enumerate(zip(self.hosts, self.steps, strict=True)):
            alike[host, step, tuple(self._topics[rank].copy())].append(rank)
        lines = []
        for (host, step, topics), ranks in alike.items():
            lines.append(f"  {naming(ranks)} on {host}, at step {step}, last began:")
            lines += [f"    {topic}" for topic in topics]
        return "\n".join(lines)
