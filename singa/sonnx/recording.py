"""What a program computed: the calls behind some tensors, and which of their leaves are inputs."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import cast

from singa.autograd.operator import Edge, Node, Origin
from singa.errors import ArgumentError
from singa.tensor import Tensor

Source = Origin | Tensor
"""The output of a call, or a leaf."""

_NOT_RECORDED = "Tensor methods and operators such as * are not recorded outside autograd.record()"


def source_of(x: Tensor | Edge) -> Source:
    origin: Origin | None = x.origin
    source = origin or (x if isinstance(x, Tensor) else x.leaf)
    if source is None:
        raise ArgumentError(
            "to_onnx: a large tensor that the outputs depend on has been freed. Keep the inputs"
            " and constants in variables until the export."
        )
    return source


class Trace:
    """A tensor among `given` that was itself computed is an input too: the graph starts there."""

    def __init__(self, given: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        listed = {source_of(each): each for each in given}
        places = {source: place for place, source in enumerate(listed)}
        self.calls: list[Node] = []
        """Each after those that it reads from."""
        leaves = {
            source: listed.get(source) or cast(Tensor, source)
            for source in self._walk([source_of(each) for each in outputs], listed)
        }
        unused = [each for source, each in listed.items() if source not in leaves]
        self.inputs: dict[Source, Tensor] = {}
        """In the order of their first use."""
        self.places: dict[Source, int] = {}
        """Where each input was in `given`."""
        self.constants: dict[Source, Tensor] = {}
        for source, leaf in leaves.items():
            meant = leaf if source in listed else _stood_in_for(leaf, unused)
            if meant is None or leaf.stores_grad:
                self.constants[source] = leaf
            else:
                self.inputs[source] = leaf
                self.places[source] = places[source_of(meant)]
        if given and len(unused) == len(listed) and not self.inputs:
            raise ArgumentError(
                f"to_onnx: the outputs do not depend on the inputs. {_NOT_RECORDED}"
            )
        if any(each._is_unrecorded and not each._is_state for each in self.constants.values()):
            warnings.warn(
                "to_onnx: a tensor that was computed from a layer's or an operator's result is"
                f" exported as a constant. {_NOT_RECORDED}; call detach() if that is meant",
                RuntimeWarning,
                stacklevel=3,
            )

    def _walk(self, ends: list[Source], listed: Collection[Source]) -> Iterator[Source]:
        """The leaves, depth first and left to right. Graphs are too deep for recursion."""
        seen: set[Node] = set()
        stack: list[Source | Node] = [*reversed(ends)]
        while stack:
            top = stack.pop()
            if isinstance(top, Node):
                self.calls.append(top)
            elif isinstance(top, Tensor) or top in listed:
                yield top
            elif top.node not in seen:
                seen.add(top.node)
                stack += [top.node, *map(source_of, reversed(top.node.edges))]


def _stood_in_for(leaf: Tensor, unused: list[Tensor]) -> Tensor | None:
    """The listed tensor that went unused, if any, whose place a leaf that was not listed takes."""
    if leaf.stores_grad or leaf.serial is not None:  # A parameter, frozen or not.
        return None
    for position, each in enumerate(unused):
        if each.size() == leaf.size():
            del unused[position]
            warnings.warn(
                f"to_onnx: the outputs do not depend on the input {each.shape}, so the model takes"
                f" another tensor {leaf.shape} in its place. {_NOT_RECORDED}",
                RuntimeWarning,
                stacklevel=4,
            )
            return each
    return None
