"""What `print(layer)` shows: the tree, with each tensor's shape and each layer's count."""

from collections import defaultdict
from collections.abc import Iterator

from singa.layer.base import Layer
from singa.layer.discovery import Link, within
from singa.tensor import Tensor


def summary(root: Layer) -> str:
    found = within(root)
    kinds = {held.tensor: "buffer" for held in found.buffers}
    kinds |= {held.tensor: "statistic" for held in found.states}
    kinds |= {each: "" if each.stores_grad else "frozen" for each in found.parameters}
    below: dict[int, list[Link]] = defaultdict(list)
    for link in found.links:
        if isinstance(link.value, Tensor) and link.value in kinds:
            below[id(link.owner)].append(link)
        elif isinstance(link.value, Layer) and link.value is not root:
            # A list may hold again what its layer has by name.
            shown = (each.value is link.value for each in below[id(link.owner)])
            if link.holder is link.owner or not any(shown):
                below[id(link.owner)].append(link)

    def parameters(layer: Layer) -> Iterator[Tensor]:
        for link in below[id(layer)]:
            if link.path == link.first_path and isinstance(link.value, Layer):
                yield from parameters(link.value)
            elif isinstance(link.value, Tensor) and link.value in found.parameters:
                yield link.value

    def rows(layer: Layer, label: str, indent: str) -> Iterator[tuple[str, str, str]]:
        own = set(parameters(layer))
        lazy = layer._awaits_initialize() and not below[id(layer)]
        count = f"{sum(each.size() for each in own):,}" if own else ""
        yield f"{indent}{label}{type(layer).__name__}", count, "has not run" * lazy
        indent += "  "
        for link in sorted(below[id(layer)], key=lambda link: isinstance(link.value, Layer)):
            value, name = link.value, link.local_path
            if link.path != link.first_path:
                yield f"{indent}{name}", "", f"same as {link.first_path}"
            elif isinstance(value, Layer):
                yield from rows(value, f"{name}: ", indent)
            else:
                count = f"{value.size():,}" * (value in found.parameters)
                yield f"{indent}{name} {value.shape}", count, kinds[value]

    table = list(rows(root, "", ""))
    left, right = (max(len(row[column]) for row in table) for column in (0, 1))
    lines = [f"{name:{left}}  {count:>{right}}  {note}".rstrip() for name, count, note in table]
    every = set(parameters(root))
    total, trained = sum(p.size() for p in every), sum(p.size() for p in every if p.stores_grad)
    return "\n".join([*lines, f"{total:,} parameters, {trained:,} trainable"] if every else lines)
