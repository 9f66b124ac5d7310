"""ONNX connects nodes by name, so no two values may share one."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = (), prefix: str = "") -> None:
        self._taken = set(taken)
        self._prefix = prefix
        self._clashes: Counter[str] = Counter()

    def new(self, wish: str) -> str:
        name = wish = self._prefix + wish
        while name in self._taken:
            self._clashes[wish] += 1
            name = f"{wish}_{self._clashes[wish]}"
        self._taken.add(name)
        return name
