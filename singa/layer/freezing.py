"""Frozen layers, behind `Layer.freeze` and `Layer.unfreeze`.

A frozen parameter loses `stores_grad`, so the engine, optimizers and exchanges never meet it.
Its layer remembers it, which keeps it in checkpoints.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from singa._core import mode
from singa.layer.discovery import within
from singa.layer.node import LayerNode
from singa.tensor import Tensor


def freeze(root: LayerNode, spared: Container[int] = ()) -> None:
    states, _, _, layers, _ = within(root)
    for each in layers:
        if id(each) not in spared and each._frozen_parameters is None:
            each._frozen_parameters = ()
    for _, tensor, owner in states:
        learns = tensor.stores_grad and id(tensor) not in spared
        if learns and owner is not None and owner._frozen_parameters is not None:
            tensor.stores_grad = False
            owner._frozen_parameters += (tensor,)
    # Any of the layers that share a parameter may be the one that is unfrozen.
    frozen = {tensor for each in layers for tensor in each._frozen_parameters or ()}
    for each in layers:
        if each._frozen_parameters is not None:
            own = {value for value in vars(each).values() if isinstance(value, Tensor)}
            each._frozen_parameters += tuple((own & frozen) - set(each._frozen_parameters))


def unfreeze(root: LayerNode) -> None:
    for each in within(root).layers:
        for tensor in each._frozen_parameters or ():
            tensor.stores_grad = True
        each._frozen_parameters = None


@contextmanager
def freezing_what_appears(root: LayerNode) -> Iterator[None]:
    """Around a frozen layer's `initialize`. What the program has unfrozen stays so."""
    states, _, _, layers, _ = within(root)
    frozen = {tensor for each in layers for tensor in each._frozen_parameters or ()}
    known = [*layers, *(held.tensor for held in states if held.tensor in frozen)]
    yield
    freeze(root, spared={id(each) for each in known})


def drop_activations(results: object) -> None:
    """Free what was kept for a backward pass, in all that led here and has nothing to learn."""
    if not mode.keeps():
        return
    tensors = results if isinstance(results, tuple | list) else [results]
    unvisited = [each.origin.node for each in tensors if isinstance(each, Tensor) and each.origin]
    while unvisited:
        node = unvisited.pop()
        if not node.learns and not node.not_differentiable:
            node.operator.release()
            node.not_differentiable = "it is part of a frozen layer, or comes before one"
            unvisited += [edge.origin.node for edge in node.edges if edge.origin]
