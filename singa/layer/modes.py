"""Which layers evaluate, behind `train()` and `eval()`.

A layer's `forward` runs in a scope that its parts inherit. They are marked too, since a program may
call one by itself, as in `teacher.backbone(x)`.
"""

from typing import Any

from singa._core import mode
from singa.layer import discovery
from singa.layer.node import LayerNode


def mark_parts(root: LayerNode, reason: int) -> None:
    """Say why the layers below it evaluate, or with 0 that they no longer do."""
    inside = discovery.inside(root)

    def follows(holder: Any, name: object, value: Any) -> bool:
        evaluates_by_itself = isinstance(value, LayerNode) and value._own_mode
        return not evaluates_by_itself and inside(holder, name, value)

    for link in discovery.walk(root, follows):
        if isinstance(link.value, LayerNode) and link.value is not root:
            if reason:
                vars(link.value)["_inherited_mode"] = reason
            else:  # As it was before, so that a graph's guards see no change.
                vars(link.value).pop("_inherited_mode", None)


def train(layer: LayerNode) -> None:
    """It trains even within a layer that evaluates, and so do parts that it took from one."""
    if layer._inherited_mode:
        vars(layer)["_inherited_mode"] = mode.TRAINS_ANYWAY
    mark_parts(layer, 0)
