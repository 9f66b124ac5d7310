"""The one walk that finds the layers and tensors which an object holds.

It goes through attributes, lists, dicts and closures, but not into optimizers. The paths that it
gives are the names in users' files, so its order must not change.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from singa.autograd.operator import Operator
from singa.backend.settings import Window
from singa.layer.node import LayerNode, all_layers, is_constant
from singa.tensor import Tensor

_OPAQUE_PARTS = "singa.opt.", "singa.dist.", "singa.device", "singa.datasets."
_BOOKKEEPING = "_sublayers", "_frozen_parameters", "_buffer_paths", "_cached_inputs", "_back_links"
_SCALARS = str, bytes, int, float, type(None)
_PLAIN_TYPES = frozenset((*_SCALARS, bool, Window))
_CONTAINERS = Mapping, list, tuple, deque

Follows = Callable[[Any, object, Any], bool]
"""Whether the walk goes from a holder, by this name, to this value."""

declared_only = ContextVar("declared_only", default=False)
"""While set, `get_params` and `get_states` give only what the registered layers list by name."""


class Link(NamedTuple):
    """One step of the walk."""

    path: str
    value: Any
    holder: Any
    owner: LayerNode | None
    """The last layer before the value on that path."""
    local_path: str
    """The part of the path after the owner."""
    first_path: str
    """The shortest path to the same value."""
    by_unusual_key: bool
    """Whether it passes a dict's key that is neither text nor an integer."""


class Held(NamedTuple):
    path: str
    tensor: Tensor
    owner: LayerNode | None


class Holdings(NamedTuple):
    """Each tensor is listed once, under the shortest path that leads to it."""

    states: list[Held]
    """The parameters, frozen or not, and the running statistics."""
    buffers: list[Held]
    """The other tensors that a layer's `__init__` or `initialize` made."""
    parameters: set[Tensor]
    layers: list[LayerNode]
    links: list[Link]

    def cached(self) -> dict[str, Tensor]:
        """The tensors that are no state, by their paths."""
        kept = {held.tensor for held in (*self.states, *self.buffers)}
        tensors = (link for link in self.links if isinstance(link.value, Tensor))
        return {link.path: link.value for link in tensors if link.value not in kept}

    def optional(self) -> set[Tensor]:
        """What a file may lack, since the first release did not look for it."""
        unusual = {link.path for link in self.links if link.by_unusual_key}
        late = [held for held in self.states if held.path in unusual]
        return {held.tensor for held in (*self.buffers, *late)} | self.unused_tables()

    def unused_tables(self) -> set[Tensor]:
        """Those of embeddings that were never called, which the first release had not made yet."""
        return {held.tensor for held in self.states if getattr(held.owner, "_is_unused", False)}


def walk(root: object, follows: Follows | None = None) -> Iterator[Link]:
    """Breadth first. Every link is given, but a value is entered only once."""
    first: dict[int, tuple[str, object]] = {id(root): ("", root)}
    unvisited = deque([Link("", root, None, None, "", "", False)])
    postponed: deque[tuple[Link, object, Any]] = deque()  # So that they rename nothing.
    taken: set[str] = set()

    def link_from(start: Link, name: object, value: Any, unusual: bool) -> Link:
        holder, stem = start.value, f"{start.path}." if start.holder is not None else ""
        path = f"{stem}{name}"
        while path in taken and id(value) not in first:  # As for the keys 1 and "1".
            path += "_"
        taken.add(path)
        owner, local = start.owner, f"{start.local_path}.{name}"
        if isinstance(holder, LayerNode):
            owner, local = holder, str(name)
        known = first.get(id(value))
        link = Link(path, value, holder, owner, local, known[0] if known else path, unusual)
        if not known:
            first[id(value)] = path, value
            if not isinstance(value, Tensor):
                unvisited.append(link)
        return link

    while unvisited or postponed:
        if not unvisited:
            yield link_from(*postponed.popleft(), True)
            continue
        start = unvisited.popleft()
        for place, (name, value) in enumerate(_contents(start.value)):
            if _is_plain(value) or (follows and not follows(start.value, name, value)):
                continue
            if isinstance(name, str | int):
                yield link_from(start, name, value, start.by_unusual_key)
            else:
                postponed.append((start, _spelled(name) or place, value))


def _is_plain(value: object) -> bool:
    """Most of a layer's attributes are numbers and shapes."""
    if type(value) is tuple:
        return _PLAIN_TYPES.issuperset(map(type, value))
    return isinstance(value, _SCALARS)


def _spelled(key: object) -> str:
    """The key as every run of the program writes it, or nothing."""
    if isinstance(key, tuple):
        return "_".join(parts) if all(parts := [*map(_spelled, key)]) else ""
    if isinstance(key, Enum):
        return key.name
    return str(key) if isinstance(key, _SCALARS) or hasattr(key, "__index__") else ""


def _contents(holder: Any) -> Iterator[tuple[object, Any]]:
    """From copies of the containers, since a thread of the program's may be filling one."""
    if isinstance(holder, LayerNode):
        children = holder._child_layers
        yield from list(children.items())
        for name, value in list(vars(holder).items()):
            if type(value) in _PLAIN_TYPES or name in _BOOKKEEPING:
                continue
            if children.get(name) is not value:
                yield name, value
    elif isinstance(holder, list | tuple | deque):
        yield from enumerate(list(holder))
    elif isinstance(holder, Mapping):
        if isinstance(holder, dict | MappingProxyType) or _stores_tensors(holder):
            yield from list(holder.items())
    elif isinstance(holder, FunctionType):
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # Never assigned.
                yield name, cell.cell_contents
        yield from enumerate(holder.__defaults__ or ())
    elif isinstance(holder, MethodType):
        yield "self", holder.__self__
    elif isinstance(holder, partial):
        yield from [("func", holder.func), *enumerate(holder.args), *holder.keywords.items()]
    elif not _is_opaque(holder):
        yield from list(getattr(holder, "__dict__", {}).items())


def _stores_tensors(mapping: Mapping[Any, Any]) -> bool:
    """Other mappings may read their values from a file, or hold them weakly."""

    def follows(holder: Any, name: object, value: Any) -> bool:
        return isinstance(value, LayerNode | Tensor | dict | list | tuple)

    links = walk(getattr(mapping, "__dict__", {}), follows)
    return any(isinstance(link.value, LayerNode | Tensor) for link in links)


def _is_opaque(value: object) -> bool:
    return isinstance(value, type | ModuleType | Operator) or any(
        base.__module__.startswith(_OPAQUE_PARTS) for base in type(value).__mro__
    )


# What the tensors are.


def held_states(root: object) -> dict[str, Tensor]:
    """Parameters and running statistics, by their paths."""
    return {path: tensor for path, tensor, _ in holdings(root).states}


def holdings(root: object, follows: Follows | None = None, ask: bool = True) -> Holdings:
    """With `ask`, what a layer's own `get_params` or `get_states` lists is a state too."""
    links = list(walk(root, follows))
    firsts = [link for link in links if link.path == link.first_path]
    layers = [
        each for each in (root, *(link.value for link in firsts)) if isinstance(each, LayerNode)
    ]
    listed = {id(each): _listed_states(each, ask) for each in layers}
    frozen = {tensor for each in layers for tensor in each._frozen_parameters or ()}
    parameters = frozen | {t for each in layers for _, t in each._own_tensors(statistics=False)}
    states: dict[Tensor, Held] = {}
    buffers: dict[Tensor, Held] = {}
    for path, tensor, holder, owner, local_path, _, _ in links:
        if not isinstance(tensor, Tensor):
            continue
        if trains := tensor.stores_grad and not _is_cached(tensor, owner, local_path):
            parameters.add(tensor)
        if trains or tensor in frozen or tensor in listed.get(id(holder), ()):
            states.setdefault(tensor, Held(path, tensor, owner))
        elif owner is not None and local_path in owner._buffer_paths and _is_buffer(tensor):
            buffers.setdefault(tensor, Held(path, tensor, owner))
    others = [held for tensor, held in buffers.items() if tensor not in states]
    return Holdings(list(states.values()), others, parameters, layers, links)


def _is_cached(tensor: Tensor, owner: LayerNode | None, local_path: str) -> bool:
    """Whether it is an input or an activation, whose gradient the program may want to look at."""
    if tensor.origin is not None and tensor.origin.node.learns:
        return True
    return owner is not None and local_path in owner._cached_inputs


def _is_buffer(tensor: Tensor) -> bool:
    """A running mean that was updated in place is one, whatever history that gave it."""
    return bool(is_constant(tensor) or tensor._own_write) and not tensor.is_empty()


def _listed_states(layer: LayerNode, ask: bool) -> set[Tensor]:
    if ask and layer._overrides("get_params", "get_states") and not layer._awaits_initialize():
        with only_declared():
            return set(layer.get_states().values())
    return {tensor for _, tensor in layer._own_tensors(statistics=True)}


@contextmanager
def only_declared() -> Iterator[None]:
    before = declared_only.set(True)
    try:
        yield
    finally:
        declared_only.reset(before)


def tensors_of(layer: LayerNode) -> dict[str, Tensor]:
    """Those in its own attributes, lists and dicts, by their paths."""
    links = walk(layer, lambda _, __, value: isinstance(value, (Tensor, *_CONTAINERS)))
    return {link.local_path: link.value for link in links if isinstance(link.value, Tensor)}


# Where a layer ends.


def _goes_down(holder: Any, name: object, value: Any) -> bool:
    return isinstance(value, (LayerNode, *_CONTAINERS)) and not _goes_back(holder, name)


def _goes_back(holder: Any, name: object) -> bool:
    return isinstance(holder, LayerNode) and name in holder._back_links


def contains(holder: object, layer: LayerNode) -> bool:
    """Whether attributes, lists and dicts lead down from the holder to the layer."""
    return any(link.value is layer for link in walk(holder, _goes_down))


def inside(root: LayerNode) -> Follows:
    """Keeps a walk out of what holds the layer: its parent, or a trainer that it refers to."""

    @cache
    def contained() -> set[int]:
        return {id(link.value) for link in walk(root, _goes_down)}

    def follows(holder: Any, name: object, value: Any) -> bool:
        if isinstance(holder, LayerNode) and isinstance(value, LayerNode):
            return not _goes_back(holder, name)
        if isinstance(value, (Tensor, *_CONTAINERS, FunctionType, MethodType, partial)):
            return True
        if value is root or not contains(value, root):
            return True
        # Each holds the other. A layer that is given its parent is the younger of the two.
        by_age = (each for each in all_layers if each is value or each is root)
        return id(value) in contained() and next(by_age) is root

    return follows


def within(root: object) -> Holdings:
    """Its holdings, without those of the layers above it."""
    return holdings(root, inside(root) if isinstance(root, LayerNode) else None)
