"""Look-ups, each with what it first gave."""

from collections.abc import Callable
from typing import Any

from singa._core.probes import first_other
from singa.model.replay.values import CONSTANTS

Source = dict[Any, Any] | Callable[[Any], Any]


class Probes:
    def __init__(self) -> None:
        self._probes: list[tuple[Source, Any, Any]] = []
        self._paths: list[str] = []
        self._derived: list[tuple[str, Callable[[], Any], Any]] = []

    def add(self, path: str, source: Source, key: Any) -> Any:
        """Watch, and return, a dict's entry or a function's result."""
        if isinstance(source, dict) and type(source) is not dict:
            source = source.get
        value = _read(source, key)
        self._probes.append((source, key, value))
        self._paths.append(path)
        return value

    def add_derived(self, path: str, make: Callable[[], Any]) -> None:
        """For a value that is a new object each time."""
        self._derived.append((path, make, make()))

    def renew(self) -> None:
        """Take the derived values as they are now."""
        self._derived = [(path, make, make()) for path, make, _ in self._derived]

    def change(self) -> str | None:
        """The path of the first thing that has changed."""
        for path, make, old in self._derived:
            if make() != old:
                return path
        index = -1
        while (index := first_other(self._probes, index + 1)) >= 0:
            source, key, old = self._probes[index]
            try:
                if not _equal_constants(_read(source, key), old):
                    return self._paths[index]
            except (LookupError, AttributeError, ValueError):
                return self._paths[index]
        return None


def _read(source: Source, key: Any) -> Any:
    return source.get(key) if isinstance(source, dict) else source(key)


def _equal_constants(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    if type(new) is tuple:
        pairs = zip(new, old, strict=False)
        return len(new) == len(old) and all(a is b or _equal_constants(a, b) for a, b in pairs)
    return isinstance(new, CONSTANTS) and bool(new == old)
