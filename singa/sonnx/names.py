"""ONNX connects nodes by name, so no two values may share one."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = (), prefix: str = "") -> None:
        self._taken = set(taken)
        self._prefix = prefix
        self._clashes: Counter[str] = Counter()

    def new(self, preferred: str) -> str:
        name = preferred = self._prefix + preferred
        while name in self._taken:
            self._clashes[preferred] += 1
            name = f"{preferred}_{self._clashes[preferred]}"
        self._taken.add(name)
        return name
