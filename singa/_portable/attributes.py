"""What an owner keeps in its attributes, as data for a file."""

from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from singa import state
from singa._portable.tree import Boxed, random_state_from
from singa._runtime.weak import WeakIdDict
from singa.device import Device
from singa.errors import DataError
from singa.layer.base import Layer
from singa.layer.discovery import walk
from singa.tensor import Tensor

_DEEPEST = 16


class NotPortableError(Exception):
    """The value has a part that no file can stand for, such as a function."""


def stands_alone(value: object) -> bool:
    """Whether it declares all of its state. A layer's parameters are saved only with the model."""
    return state.is_owner(value) and not isinstance(value, Layer)


class Translator:
    """The model's tensors and their ids go by path, so that they come back as the live ones."""

    def __init__(
        self, tensors: Mapping[str, Tensor], cached: Mapping[str, Tensor], device: Device
    ) -> None:
        """The `cached` ones are no state, so what is kept under them is left out."""
        self.tensors, self._device = {**tensors, **cached}, device
        self.paths = {id(tensor): path for path, tensor in self.tensors.items()}
        self._keys = set(map(id, tensors.values()))

    def portable(
        self, value: Any, of_owner: Callable[[Any], Any] | None = None, depth: int = 0
    ) -> Any:
        inner = partial(self.portable, of_owner=of_owner, depth=depth + 1)
        if depth > _DEEPEST:
            raise NotPortableError("is nested too deeply")
        if of_owner and stands_alone(value):
            return of_owner(value)
        if isinstance(value, Tensor):
            return Boxed("state", self.paths[id(value)]) if id(value) in self.paths else value
        if isinstance(value, int) and value in self.paths:
            return Boxed("id", self.paths[value])
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return value
        if isinstance(value, bool | int | float | str | np.random.Generator | state.Shard | None):
            return value
        if isinstance(value, np.random.RandomState):
            return Boxed("RandomState", value.get_state(legacy=False))
        if isinstance(value, Mapping):
            # A key that is a tensor of no model is a parameter that the program has replaced.
            keys = [key for key in value if not isinstance(key, Tensor) or id(key) in self._keys]
            return {inner(key): inner(value[key]) for key in keys}
        if type(value) in (list, tuple):
            return type(value)(map(inner, value))
        if isinstance(value, deque):
            return Boxed("deque", [[*map(inner, value)], value.maxlen])
        if isinstance(value, set):
            return Boxed("set", [*map(inner, value)])
        raise NotPortableError(f"holds a {type(value).__name__}, which cannot be saved")

    def is_portable(self, value: Any) -> bool:
        try:
            self.portable(value)
        except NotPortableError:
            return False
        return True

    def is_same(self, value: Any, saved: Any) -> bool:
        return (
            isinstance(value, int | float | str) and type(value) is type(saved) and value == saved
        )

    def holds_numbers(self, value: Any) -> bool:
        """Whether arrays or tensors beside the model's would be lost with it."""
        links = walk([value], lambda _, __, each: not isinstance(each, Layer))
        return any(
            hasattr(type(link.value), "__dlpack__") and id(link.value) not in self.paths
            for link in links
        )

    def live(
        self, saved: Any, like: Any = None, device: Device | None = None, on_host: bool = False
    ) -> Any:
        """The inverse of `portable`. `like` is what the attribute has now, and lends its type."""
        device = device or self._device
        inner = partial(self.live, device=device, on_host=on_host)
        match saved:
            case Tensor() if not on_host:
                if id(like) in self.paths:  # Format 1 held copies of the parameters.
                    return like
                saved.to_device(like.device if isinstance(like, Tensor) else device)
            case Boxed("state", path):
                return self.tensors[path]
            case Boxed("id", path):
                return id(self.tensors[path])
            case Boxed("RandomState", state):
                return random_state_from(state)
            case Boxed("deque", [items, longest]):
                return deque(inner(items), longest)
            case Boxed("set", items):
                return set(inner(items))
            case Boxed(kind, _):
                raise DataError(f"it has a {kind!r:.80} where none can be")
            case dict():
                return self._live_dict(
                    saved, like if isinstance(like, MutableMapping) else {}, inner
                )
            case list() | tuple():
                alike = isinstance(like, list | tuple) and len(like) == len(saved)
                pairs = zip(saved, like if alike else [None] * len(saved), strict=True)
                return type(saved)(inner(each, own) for each, own in pairs)
        return saved

    def _live_dict(
        self, saved: dict[Any, Any], like: MutableMapping[Any, Any], live: Callable[..., Any]
    ) -> Any:
        # A copy of another mapping may share its entries with the program's.
        result = copy(like) if isinstance(like, dict | UserDict | WeakIdDict) else {}
        result.clear()
        make = like.default_factory if isinstance(like, defaultdict) else None
        for name, value in saved.items():
            key = self.live(name)
            own = make() if make and key not in like else like.get(key)
            if isinstance(name, Boxed):
                result[key] = live(value, own, device=self.tensors[name.content].device)
            else:
                result[key] = live(value, own)
        return result


def put(owner: object, name: str, value: Any) -> None:
    """A container is refilled, since the program may hold it too."""
    own, kind = getattr(owner, "__dict__", {}).get(name), type(value)
    if isinstance(own, list | deque) and type(own) is kind:
        own.clear()
        own.extend(value)
    elif isinstance(own, MutableMapping | set) and (
        type(own) is kind or (kind is dict and isinstance(own, Mapping))
    ):
        own.clear()
        own.update(value)
    else:
        object.__setattr__(owner, name, value)
