"""A weak dict that is fast enough for a training step."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakIdDict(MutableMapping[K, V]):
    """An entry lasts as long as its key, and keys are compared by identity.

    Unlike `WeakKeyDictionary`, it lets a loop over parameters read `by_id[id(key)]`, and replace
    that value, with no Python call. `on_drop` is a bound method, which is held weakly, and gets the
    value of each key that dies.
    """

    __slots__ = "__dict__", "__weakref__", "_keys", "_on_drop"  # Graph guards watch only `by_id`.

    def __init__(
        self,
        items: Mapping[K, V] | Iterable[tuple[K, V]] = (),
        on_drop: Callable[[V], None] | None = None,
    ) -> None:
        self.by_id: dict[int, V] = {}
        self._keys: dict[int, weakref.ref[K]] = {}
        self._on_drop = None if on_drop is None else weakref.WeakMethod(on_drop)
        self.update(items)

    def __getitem__(self, key: K) -> V:
        return self.by_id[id(key)]

    def __setitem__(self, key: K, value: V) -> None:
        if id(key) not in self._keys:
            self._keys[id(key)] = weakref.ref(key, partial(_drop, weakref.ref(self), id(key)))
        self.by_id[id(key)] = value

    def __delitem__(self, key: K) -> None:
        del self._keys[id(key)], self.by_id[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self.by_id

    def __iter__(self) -> Iterator[K]:
        """Over a snapshot, since the garbage collector may drop an entry at any time."""
        return iter([key for each in self._keys.copy().values() if (key := each()) is not None])

    def __len__(self) -> int:
        return len(self.by_id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), None, None, iter(self.items())

    def get(self, key: K, default: Any = None) -> Any:
        return self.by_id.get(id(key), default)

    def missing(self, keys: Iterable[K]) -> list[K]:
        """Those of the keys that have no entry."""
        by_id = self.by_id
        return [key for key in keys if id(key) not in by_id]


def _drop(owner: "weakref.ref[WeakIdDict[Any, Any]]", identity: int, _: object) -> None:
    table = owner()
    if table is not None and table._keys.pop(identity, None) is not None:
        value = table.by_id.pop(identity)
        if on_drop := table._on_drop and table._on_drop():
            on_drop(value)
