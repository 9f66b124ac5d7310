"""A layer's tensors by name, behind `get_params`, `get_states` and their `set_` methods.

A tensor that a registered layer lists goes by the name that it bears. Any other that the walk
finds goes by its path. A layer that overrides these methods answers for all that it holds.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.layer.discovery import Holdings, declared_only, holdings, inside, only_declared, within
from singa.layer.node import LayerNode
from singa.ops import checks
from singa.tensor import Tensor

Copy = tuple[Tensor, Any]

_GETTERS, _SETTERS = ("get_params", "get_states"), ("set_params", "set_states")

_waiting = ContextVar[tuple[int, ...]]("waiting", default=())
"""The ids of the layers that have passed a call on to another, which may hold them in turn."""


def _passing_on(root: LayerNode, method: Callable[..., Any], *arguments: Any) -> Any:
    before = _waiting.set((*_waiting.get(), id(root)))
    try:
        return method(*arguments)
    finally:
        _waiting.reset(before)


def _registered(root: LayerNode, *methods: str) -> Iterator[LayerNode]:
    """The layers below it, depth first, but not those below one that overrides the methods."""
    for name, child in root._child_layers.items():
        if name not in root._back_links:
            yield child
            if not child._overrides(*methods):
                yield from _registered(child, *methods)


def _held(root: LayerNode, *methods: str) -> tuple[Holdings, list[tuple[str, LayerNode]]]:
    """What it holds outside the layers that override the methods, and the unregistered such."""
    is_inside, waiting, closed = inside(root), _waiting.get(), set[int]()

    def follows(holder: Any, name: object, value: Any) -> bool:
        if id(holder) in closed or id(value) in waiting:
            return False
        if value is not root and isinstance(value, LayerNode) and value._overrides(*methods):
            closed.add(id(value))
        return is_inside(holder, name, value)

    found = holdings(root, follows, ask=False)
    registered = {id(each) for each in _registered(root, *methods)} if closed else ()
    return found, [
        (root._path_to(f"{link.path}."), link.value)
        for link in found.links
        if id(link.value) in closed
        and link.path == link.first_path
        and id(link.value) not in registered
        and not link.value._awaits_initialize()
    ]


def _listing(layer: LayerNode, statistics: bool) -> dict[str, Tensor]:
    return layer.get_states() if statistics else layer.get_params()


def named(
    root: LayerNode, statistics: bool, first: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    found = dict(first or {})
    for each in root, *_registered(root, *_GETTERS, *_SETTERS):
        if each is root or not each._overrides(*_GETTERS, *_SETTERS):
            found |= {tensor.name: tensor for _, tensor in each._own_tensors(statistics)}
        elif not (each._awaits_initialize() and each._overrides(*_GETTERS)):
            found |= _passing_on(root, _listing, each, statistics)
    if declared_only.get():
        return found
    listed = {id(each) for each in found.values()}
    for name, tensor in _undeclared(root, statistics):
        if id(tensor) not in listed:
            listed.add(id(tensor))
            while name in found:  # A layer that has moved keeps its tensors' names.
                name += "_"
            found[name] = tensor
    return found


def _undeclared(root: LayerNode, statistics: bool) -> Iterator[tuple[str, Tensor]]:
    held, overriding = _held(root, *_GETTERS, *_SETTERS)
    for path, tensor, _ in (*held.states, *held.buffers):
        if statistics or tensor in held.parameters:
            yield root._path_to(path), tensor
    for prefix, layer in overriding:
        for name, tensor in _passing_on(root, _listing, layer, statistics).items():
            yield prefix + name.removeprefix(layer._path_to("")), tensor


def without_repeats(listing: Any, again: Callable[[], Any]) -> Any:
    """An override may add to its base's result a tensor that the base has found by itself."""
    if declared_only.get() or not isinstance(listing, dict):
        return listing
    counts = Counter(id(each) for each in listing.values() if isinstance(each, Tensor))
    if max(counts.values(), default=0) < 2:
        return listing
    with only_declared():
        declared = again()
    chosen = {id(tensor): name for name, tensor in (*listing.items(), *declared.items())}
    return {name: t for name, t in listing.items() if name in declared or chosen[id(t)] == name}


def nested_parameters(layer: LayerNode) -> dict[str, Any]:
    """As classic programs have them: a dict for each sub-layer."""
    own = dict(layer._own_tensors(statistics=False))
    children = layer._child_layers.items()
    inner = {name: each.get_params() for name, each in children if name not in layer._back_links}
    return {**own, **inner, **_outside_children(layer)}


def _outside_children(layer: LayerNode) -> dict[str, Tensor]:
    if declared_only.get():
        return {}
    is_inside = inside(layer)
    held = holdings(
        layer,
        lambda holder, name, value: (
            all(value is not child for child in layer._child_layers.values())
            and is_inside(holder, name, value)
        ),
    )
    return {path: tensor for path, tensor, _ in held.states if tensor in held.parameters}


# Setting.


def assign_nested(layer: LayerNode, nested: Mapping[str, Any]) -> None:
    copy_all(list(_nested_copies(layer, nested)))


def _nested_copies(layer: LayerNode, nested: Mapping[str, Any]) -> Iterator[Copy]:
    for name, value in nested.items():
        target = getattr(layer, name, None)
        if isinstance(target, LayerNode) and isinstance(value, Mapping):
            yield from _nested_copies(target, value)
        elif isinstance(target, Tensor) or (target := _outside_children(layer).get(name)):
            yield target, value
        else:
            raise ArgumentError(f"{type(layer).__name__} has no parameter {name!r}")


def assign(root: LayerNode, values: Mapping[str, Any], statistics: bool) -> None:
    if not isinstance(values, Mapping):
        raise ArgumentError(f"expected a dict of tensors by name, not {type(values).__name__}")
    root._separate_namesakes()
    by_attribute = {t.name: values[a] for a, t in root._own_tensors(statistics) if a in values}
    values = {**by_attribute, **values}
    copies: dict[Tensor, Any] = {}
    delegates: list[tuple[LayerNode, Mapping[str, Any]]] = []
    for each in root, *_registered(root, *_SETTERS):
        if each is root or not each._overrides(*_SETTERS):
            own = [tensor for _, tensor in each._own_tensors(statistics)]
            if any(tensor.name in values for tensor in own):
                copies |= {tensor: values[tensor.name] for tensor in own}
        elif not each._awaits_initialize():
            names, prefix = each.get_states(), each._path_to("")
            if any(name in names or name.startswith(prefix) for name in values):
                delegates.append((each, values))
    unready = root._nests or root._awaits_initialize()
    listing = named(root, statistics) if unready else _listing(root, statistics)
    given = {t: values[n] for n, t in listing.items() if n in values and isinstance(t, Tensor)}
    for prefix, layer in _held(root, *_SETTERS)[1]:
        if theirs := _share_of(layer, prefix, values, given):
            delegates.append((layer, theirs))
    left = _left_to_overrides(root, [layer for layer, _ in delegates], statistics)
    copies |= {t: value for t, value in given.items() if id(t) not in left and t not in copies}
    copy_all(list(copies.items()), root)
    for each, share in delegates:
        _passing_on(root, each.set_states if statistics else each.set_params, share)


def _share_of(
    layer: LayerNode, prefix: str, values: Mapping[str, Any], given: Mapping[Tensor, Any]
) -> dict[str, Any]:
    """An unregistered layer's values, under the names that it knows."""
    below = (name for name in values if isinstance(name, str) and name.startswith(prefix))
    by_path = {layer._path_to(name.removeprefix(prefix)): values[name] for name in below}
    return by_path | {name: given[t] for name, t in layer.get_states().items() if t in given}


def _left_to_overrides(
    root: LayerNode, delegates: list[LayerNode], statistics: bool
) -> Container[int]:
    """What a layer lists and sets by itself, it may store in another form."""
    with only_declared():
        listings = [each.get_states() for each in delegates]
        if not root._awaits_initialize():
            if statistics and root._overrides("set_states"):
                listings.append(root.get_states())
            elif root._overrides("set_params"):
                listings.append(root.get_params())
    return {id(tensor) for listing in listings for tensor in listing.values()}


def _fits(tensor: Tensor, shape: Shape) -> bool:
    """Whether values of this shape are the tensor's: alike but for unit axes, or flattened."""
    return checks.alike(shape or (1,), tensor.shape) or shape == (tensor.size(),)


def copy_all(copies: list[Copy], root: LayerNode | None = None) -> None:
    """Copy nothing unless every value fits. A buffer of the root's that does not is passed over."""
    for tensor, value in copies:
        if not isinstance(value, Tensor) and not (
            isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        ):
            kind = type(value).__name__
            raise ArgumentError(f"{tensor.name}: expected a Tensor or numeric array, not {kind}")
    misfits = {tensor: value.shape for tensor, value in copies if not _fits(tensor, value.shape)}
    held = within(root).buffers if misfits and root is not None else []
    buffers = {tensor: path for path, tensor, _ in held}
    for tensor, shape in misfits.items():
        if tensor not in buffers:
            raise ArgumentError(f"{tensor.name} has shape {tensor.shape}, not {shape}")
    for tensor, shape in misfits.items():
        warnings.warn(misfit_warning(buffers[tensor], tensor, shape), RuntimeWarning, stacklevel=1)
    for tensor, value in copies:
        if tensor not in misfits:
            tensor.copy_from(value)


def misfit_warning(name: str, buffer: Tensor, shape: Shape) -> str:
    """A buffer's shape may follow the batch's, so this is no error."""
    return f"the buffer {name} keeps its values: it is {buffer.shape}, and the saved one {shape}"
