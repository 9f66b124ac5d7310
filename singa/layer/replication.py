"""Which tensors the ranks must hold alike, beside the parameters that a step trains.

A step sees only a loss, so the layers around its parameters are looked up among all that exist.
"""

import gc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from singa import state
from singa.dist.step.replicas import Network
from singa.layer.base import Layer
from singa.layer.discovery import Holdings, holdings, inside, within
from singa.layer.node import LayerNode, all_layers
from singa.tensor import Tensor


def network_of(root: Layer) -> Network:
    return _network(type(root).__name__, within(root), trainable=True)


def declared_tensors(layers: Iterable[LayerNode]) -> dict[Tensor, state.Kind]:
    """Without a declaration, a parameter is shared and a running statistic is each rank's own."""
    owners: list[Any] = [each for each in layers if state.is_owner(each)]
    kinds = ((getattr(o, n, None), kind) for o in owners for n, kind in state.declared(o).items())
    return {value: kind for value, kind in kinds if isinstance(value, Tensor)}


def _network(kind: str, found: Holdings, trainable: bool) -> Network:
    shared, statistics, declared = {}, {}, declared_tensors(found.layers)
    declared_buffers = [held for held in found.buffers if held.tensor in declared]
    for path, tensor, owner in (*found.states, *declared_buffers):
        frozen = owner is not None and owner._frozen_parameters is not None
        if tensor in declared and not tensor.stores_grad:
            if declared[tensor] == state.Shared():
                shared[path] = tensor
        elif tensor not in found.parameters and not frozen:
            statistics[path] = tensor
        elif trainable or not tensor.stores_grad:
            shared[path] = tensor
    return Network(kind, shared, statistics)


def _outermost() -> Iterator[tuple[LayerNode, Holdings]]:
    layers, inner = list(all_layers), set[int]()
    for each in layers:
        children = each._child_layers.items()
        inner.update(id(child) for name, child in children if name not in each._back_links)
    # Without asking: the `get_params` of a layer that has nothing to do with the step may raise.
    roots = [
        (each, holdings(each, inside(each), ask=False)) for each in layers if id(each) not in inner
    ]
    inner.update(id(each) for _, found in roots for each in found.layers[1:])
    return ((root, found) for root, found in roots if id(root) not in inner)


def _has_frozen_parameters(layer: LayerNode) -> bool:
    own = (tensor for _, tensor in layer._own_tensors(statistics=False))
    return bool(layer._frozen_parameters) or any(not each.stores_grad for each in own)


def networks_around(parameters: Sequence[Tensor]) -> list[Network]:
    """Those that hold these parameters, and the frozen ones that have run.

    What can be trained is left out, since it is adopted at its own first update.
    """
    wanted, networks = set(parameters), []
    if any(map(_has_frozen_parameters, all_layers)):
        gc.collect()  # Or a network that the program has dropped would count on some ranks.
    for root, found in _outermost():
        trained = any(held.tensor in wanted for held in found.states)
        if trained or any(
            each._initialized and _has_frozen_parameters(each) for each in found.layers
        ):
            kind = f"{'trained ' * trained}{type(root).__name__}"
            networks.append(_network(kind, found, trainable=False))
    return networks


def synchronised_statistics(parameters: Sequence[Tensor]) -> list[Tensor]:
    """What the layers that have these parameters declare to be shared, in their order."""
    statistics: dict[Tensor, list[Tensor]] = {}
    for each in filter(state.is_owner, all_layers):
        if each._initialized:
            shared = [t for t, kind in declared_tensors([each]).items() if kind == state.Shared()]
            for parameter in within(each).parameters:
                statistics.setdefault(parameter, []).extend(shared)
    return list(dict.fromkeys(t for each in parameters for t in statistics.get(each, ())))


def owners_around(parameters: Sequence[Tensor]) -> dict[str, Any]:
    """The layers that declare state in these parameters' networks, by keys that all ranks share."""
    numbers, owners = {each: n for n, each in enumerate(parameters)}, {}
    for _, found in _outermost() if any(map(state.is_owner, all_layers)) else ():
        if trained := [numbers[held.tensor] for held in found.states if held.tensor in numbers]:
            for n, each in enumerate(filter(state.is_owner, found.layers)):
                owners[f"{type(each).__name__} {n} of network {min(trained)}"] = each
    return owners
