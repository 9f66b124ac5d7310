"""What each rank has been doing, for the report of a failure."""

from collections import defaultdict, deque
from collections.abc import Iterable

_TOPICS_KEPT = 3
Began = tuple[int, int, str]
"""The number of a round, the rank's step, and the topic."""


def naming(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


class History:
    def __init__(self, size: int) -> None:
        self.hosts = ["an unknown host"] * size
        self.of_all: deque[Began] = deque(maxlen=_TOPICS_KEPT)
        self.of_rank: list[deque[Began]] = [deque(maxlen=_TOPICS_KEPT) for _ in range(size)]

    def report(self) -> str:
        alike = defaultdict(list)
        for rank, (host, own) in enumerate(zip(self.hosts, self.of_rank, strict=True)):
            rounds = {began[0]: began for began in (*self.of_all.copy(), *own.copy())}
            last = sorted(rounds.values())[-_TOPICS_KEPT:]
            alike[host, last[-1][1] if last else 0, tuple(each[2] for each in last)].append(rank)
        lines = []
        for (host, step, topics), ranks in alike.items():
            lines.append(f"  {naming(ranks)} on {host}, at step {step}, last began:")
            lines += [f"    {topic}" for topic in topics]
        return "\n".join(lines)
