"""Finding the layers and tensors that an object holds, registered or not."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from singa.autograd.operator import Operator
from singa.layer.base import Layer
from singa.tensor import Tensor

_OPAQUE_PARTS = "singa.opt.", "singa.dist.", "singa.device", "singa.datasets."


def held_states(root: object) -> dict[str, Tensor]:
    """Parameters and running statistics, each under the shortest path that leads to it.

    The search goes through attributes, lists, dicts and closures, but not into optimizers.
    """
    states: dict[Tensor, str] = {}
    seen: dict[int, object] = {id(root): root}
    unvisited = deque([("", root)])
    while unvisited:
        prefix, holder = unvisited.popleft()
        listed = _listed_states(holder)
        for name, value in _contents(holder):
            if isinstance(value, Tensor):
                if value.stores_grad or value in listed:
                    states.setdefault(value, f"{prefix}{name}")
            elif id(value) not in seen and not isinstance(value, str | bytes | int | float):
                seen[id(value)] = value
                unvisited.append((f"{prefix}{name}.", value))
    return {path: tensor for tensor, path in states.items()}


def _listed_states(holder: object) -> set[Tensor]:
    if not isinstance(holder, Layer):
        return set()
    if holder._overrides("get_params", "get_states") and not holder._awaits_initialize():
        return set(holder.get_states().values())
    return {tensor for _, tensor in holder._own_tensors(statistics=True)}


def _contents(holder: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(holder, WeakValueDictionary):  # It holds nothing.
        return
    if isinstance(holder, Mapping):
        yield from ((key, value) for key, value in holder.items() if isinstance(key, str | int))
    elif isinstance(holder, list | tuple | deque):
        yield from enumerate(holder)
    elif isinstance(holder, FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # Never assigned.
                yield name, cell.cell_contents
        yield from enumerate(holder.__defaults__ or ())
    elif isinstance(holder, MethodType):
        yield "self", holder.__self__
    elif isinstance(holder, partial):
        yield from [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    elif isinstance(holder, Layer):
        yield from holder._child_layers.items()
        yield from (item for item in vars(holder).items() if item[0] != "_sublayers")
    elif not _is_opaque(holder):
        yield from getattr(holder, "__dict__", {}).items()


def _is_opaque(value: object) -> bool:
    return isinstance(value, type | ModuleType | Operator) or any(
        base.__module__.startswith(_OPAQUE_PARTS) for base in type(value).__mro__
    )
