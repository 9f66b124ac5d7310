"""What `print(layer)` shows: the tree, with each tensor's shape and each layer's count."""

from collections import defaultdict
from collections.abc import Iterator

from singa.layer.discovery import Link, within
from singa.layer.node import LayerNode
from singa.tensor import Tensor


def summary(root: LayerNode) -> str:
    tree = _Tree(root)
    table = list(tree.rows(root, "", ""))
    left, right = (max(len(row[column]) for row in table) for column in (0, 1))
    lines = [f"{name:{left}}  {count:>{right}}  {note}".rstrip() for name, count, note in table]
    every = set(tree.parameters(root))
    total, trained = sum(p.size() for p in every), sum(p.size() for p in every if p.stores_grad)
    return "\n".join([*lines, f"{total:,} parameters, {trained:,} trainable"] if every else lines)


class _Tree:
    def __init__(self, root: LayerNode) -> None:
        found = within(root)
        kinds = {held.tensor: "buffer" for held in found.buffers}
        kinds |= {held.tensor: "statistic" for held in found.states}
        kinds |= {each: "" if each.stores_grad else "frozen" for each in found.parameters}
        below: dict[int, list[Link]] = defaultdict(list)
        for link in found.links:
            if isinstance(link.value, Tensor) and link.value in kinds:
                below[id(link.owner)].append(link)
            elif isinstance(link.value, LayerNode) and link.value is not root:
                # A list may hold again what its layer has by name.
                shown = (each.value is link.value for each in below[id(link.owner)])
                if link.holder is link.owner or not any(shown):
                    below[id(link.owner)].append(link)
        self._below, self._kinds, self._parameters = below, kinds, found.parameters

    def parameters(self, layer: LayerNode) -> Iterator[Tensor]:
        for link in self._below[id(layer)]:
            if link.path == link.first_path and isinstance(link.value, LayerNode):
                yield from self.parameters(link.value)
            elif isinstance(link.value, Tensor) and link.value in self._parameters:
                yield link.value

    def rows(self, layer: LayerNode, label: str, indent: str) -> Iterator[tuple[str, str, str]]:
        """Each has a name, a count and a note."""
        own, links = set(self.parameters(layer)), self._below[id(layer)]
        lazy = layer._awaits_initialize() and not links
        count = f"{sum(each.size() for each in own):,}" if own else ""
        yield f"{indent}{label}{type(layer).__name__}", count, "has not run" * lazy
        indent += "  "
        for link in sorted(links, key=lambda link: isinstance(link.value, LayerNode)):
            value, name = link.value, link.local_path
            if link.path != link.first_path:
                yield f"{indent}{name}", "", f"same as {link.first_path}"
            elif isinstance(value, LayerNode):
                yield from self.rows(value, f"{name}: ", indent)
            else:
                count = f"{value.size():,}" * (value in self._parameters)
                yield f"{indent}{name} {value.shape}", count, self._kinds[value]
