"""A step's arguments and results, as trees whose leaves are tensors and constants."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from singa._core import mode
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda.memory import CupyBackend
from singa.device import get_precision
from singa.tensor import Tensor

CONSTANTS: tuple[type[Any], ...] = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.number,
    np.bool_,
)


def mapped(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(each, leaf) for each in tree])
    if kind is dict:
        return {name: mapped(each, leaf) for name, each in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([mapped(each, leaf) for each in tree])
    return leaf(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(tree, found.append)
    return found


def learns(value: Any) -> bool:
    """Whether it was computed from parameters, and a gradient would flow back to them."""
    return isinstance(value, Tensor) and value.origin is not None and value.origin.node.learns


class Call:
    """Calls with one key can share a graph, whose inputs are filled from their `inputs`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.inputs: list[Tensor] = []
        self._places: dict[int, int] = {}
        self.objects: list[Any] = []
        """Parameters, models and the like. A graph is for these very ones."""
        self.backend: CupyBackend | None = None
        self.fallback_reason: str | None = None
        self.key: Hashable = (
            mode.snapshot(),
            get_precision(),
            self._key_of(args),
            self._key_of(kwargs),
        )

    def _key_of(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, Tensor) and not value.stores_grad:
            return self._key_of_input(value)
        if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_make")):
            return kind, *map(self._key_of, value)
        if kind is dict:
            return kind, *value, *map(self._key_of, value.values())
        if isinstance(value, CONSTANTS):
            return kind, value
        if isinstance(value, np.ndarray | Raw):
            self.fallback_reason = (
                f"an argument is a {kind.__module__}.{kind.__name__}, not a Tensor"
            )
        self.objects.append(value)
        return id(value)

    def _key_of_input(self, x: Tensor) -> object:
        raw = x.data
        backend = raw.backend
        self.inputs.append(x)
        if isinstance(backend, CupyBackend):
            self.backend = backend
        if learns(x):
            self.fallback_reason = "an argument was computed from parameters outside it"
        place = self._places.setdefault(id(x), len(self._places))  # One given twice has one copy.
        return place, backend, backend.precision, raw.dims, raw.strides, raw.dtype, x.requires_grad

    def with_inputs(self, inputs: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        others = dict(zip(map(id, self.inputs), inputs, strict=True))
        args, kwargs = mapped((self.args, self.kwargs), lambda each: others.get(id(each), each))
        return args, kwargs
