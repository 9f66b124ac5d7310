"""Finding the layers and tensors that an object holds, registered or not."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from singa.autograd.operator import Operator
from singa.layer.base import Layer
from singa.tensor import Tensor

_OPAQUE_PARTS = "singa.opt.", "singa.dist.", "singa.device", "singa.datasets."
_BOOKKEEPING = "_sublayers", "_frozen_parameters"


class Held(NamedTuple):
    path: str
    tensor: Tensor
    owner: Layer | None
    """The last layer on that path."""


class Holdings(NamedTuple):
    states: list[Held]
    layers: list[Layer]


def held_states(root: object) -> dict[str, Tensor]:
    """Parameters and running statistics, each under the shortest path that leads to it.

    The search goes through attributes, lists, dicts and closures, but not into optimizers.
    """
    return {path: tensor for path, tensor, _ in holdings(root).states}


def holdings(root: object, outside: Callable[[object], bool] = lambda _: False) -> Holdings:
    """What that search finds, if it does not enter what is `outside`."""
    tensors: list[tuple[Held, bool]] = []
    layers: list[Layer] = []
    seen: dict[int, object] = {id(root): root}
    unvisited: deque[tuple[str, object, Layer | None]] = deque([("", root, None)])
    while unvisited:
        prefix, holder, owner = unvisited.popleft()
        if isinstance(holder, Layer):
            layers.append(owner := holder)
        listed = _listed_states(holder)
        for name, value in _contents(holder):
            if isinstance(value, Tensor):
                is_state = value.stores_grad or value in listed
                tensors.append((Held(f"{prefix}{name}", value, owner), is_state))
            elif id(value) not in seen and not isinstance(value, str | bytes | int | float):
                seen[id(value)] = value
                if not outside(value):
                    unvisited.append((f"{prefix}{name}.", value, owner))
    frozen = {tensor for each in layers for tensor in each._frozen_parameters or ()}
    states: dict[Tensor, Held] = {}
    for held, is_state in tensors:
        if is_state or held.tensor in frozen:
            states.setdefault(held.tensor, held)
    return Holdings(list(states.values()), layers)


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
        yield from (item for item in vars(holder).items() if item[0] not in _BOOKKEEPING)
    elif not _is_opaque(holder):
        yield from getattr(holder, "__dict__", {}).items()


def _is_opaque(value: object) -> bool:
    return isinstance(value, type | ModuleType | Operator) or any(
        base.__module__.startswith(_OPAQUE_PARTS) for base in type(value).__mro__
    )
