"""Which tensors the ranks must hold alike, beside the parameters that a step trains.

A step sees only a loss, so the layers around its parameters are looked up among all that exist.
"""

import gc
from collections.abc import Iterator, Sequence

from singa.dist.step.replicas import Network
from singa.layer.base import Layer, all_layers
from singa.layer.discovery import Holdings, holdings, inside, within
from singa.layer.node import LayerNode
from singa.layer.normalization import SyncBatchNorm2d
from singa.tensor import Tensor


def network_of(root: Layer) -> Network:
    return _network(type(root).__name__, within(root), trainable=True)


def _network(kind: str, found: Holdings, trainable: bool) -> Network:
    shared, statistics = {}, {}
    for path, tensor, owner in found.states:
        frozen = owner is not None and owner._frozen_parameters is not None
        if tensor not in found.parameters and not frozen:
            statistics[path] = tensor
        elif trainable or not tensor.stores_grad:
            shared[path] = tensor
    return Network(kind, shared, statistics)


def _outermost() -> Iterator[tuple[Layer, Holdings]]:
    layers, inner = list(all_layers.values()), set[int]()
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
    if any(map(_has_frozen_parameters, list(all_layers.values()))):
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
    """Those of the synchronised batch norms that have these parameters, in their order."""
    statistics: dict[Tensor, tuple[Tensor, Tensor]] = {}
    for each in list(all_layers.values()):
        if isinstance(each, SyncBatchNorm2d) and each._initialized:
            pair = each.running_mean, each.running_var
            statistics |= {each.scale: pair, each.bias: pair}
    return list(dict.fromkeys(t for each in parameters for t in statistics.get(each, ())))
