"""A layer as a node in the tree of names: what the modules that walk layers know of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from singa._runtime.weak import WeakIdDict
from singa.tensor import Tensor

all_layers: WeakIdDict[LayerNode, None] = WeakIdDict()
"""Every layer that exists, in the order of their creation."""


class LayerNode:
    """`Layer` is its only subclass, and builds its public methods on those modules."""

    sep = "."
    parameter_names: ClassVar[tuple[str, ...]] = ()
    statistic_names: ClassVar[tuple[str, ...]] = ()

    # Class-level defaults, since subclasses may call `__init__` late or never.
    name: str | None = None
    _layer_path = ""
    _parameter_serial: int | None = None
    _initialized = False
    _own_mode = _inherited_mode = 0  # Why it evaluates: see `modes`.
    _building = False  # Whether a program's `__init__` or `initialize` is running.
    _buffer_paths: frozenset[str] = frozenset()
    _cached_inputs: frozenset[str] = frozenset()  # The attributes in which a call keeps its inputs.
    _back_links: frozenset[str] = frozenset()  # The attributes that refer to a layer above.
    _nests = False  # Whether it is part of a classic network, whose `get_params` nests.
    _frozen_parameters: tuple[Tensor, ...] | None = None  # None unless the layer is frozen.

    def get_params(self) -> dict[str, Any]:
        raise NotImplementedError

    def get_states(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def set_params(self, parameters: Mapping[str, Any] | None = None, **nested: Any) -> None:
        raise NotImplementedError

    def set_states(self, states: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def _overrides(self, *methods: str) -> bool:
        """Whether the program's class has its own version of one of these methods."""
        raise NotImplementedError

    def _awaits_initialize(self) -> bool:
        return not self._initialized and self._overrides("initialize")

    @property
    def _child_layers(self) -> dict[str, LayerNode]:
        layers: dict[str, LayerNode] = vars(self).setdefault("_sublayers", {})
        return layers

    def _move_layer(self, path: str, nests: bool) -> None:
        if not self._initialized:  # Tensors made early are named as if made at the first call.
            for attribute, tensor in self._own_tensors(statistics=True):
                if tensor.name == self._path_to(attribute):
                    tensor.name = f"{path}{self.sep}{attribute}"
        self.name = self._layer_path = path
        self._nests = nests or type(self)._nests
        for name, child in self._child_layers.items():
            child._move_layer(self._path_to(name), self._nests)

    def _path_to(self, attribute: str) -> str:
        return f"{self._layer_path}{self.sep}{attribute}" if self._layer_path else attribute

    def _is_fresh(self, attribute: str, tensor: Tensor) -> bool:
        return tensor.name == attribute and attribute in self.parameter_names + self.statistic_names

    def _layer_tree(self) -> Iterator[LayerNode]:
        yield self
        for child in self._child_layers.values():
            yield from child._layer_tree()

    def _own_tensors(self, statistics: bool) -> Iterator[tuple[str, Tensor]]:
        for attribute in self.parameter_names + (self.statistic_names if statistics else ()):
            if isinstance(tensor := getattr(self, attribute, None), Tensor):
                yield attribute, tensor

    def _separate_namesakes(self) -> None:
        """Layers that had their names before they joined this tree may bring equal ones."""
        bearers: dict[str, dict[Tensor, str]] = defaultdict(dict)
        for each in self._layer_tree():
            for attribute, value in vars(each).items():
                if isinstance(value, Tensor):
                    bearers[value.name].setdefault(value, each._path_to(attribute))
        for namesakes in bearers.values():
            if len(namesakes) > 1:
                for tensor, path in namesakes.items():
                    tensor.name = path


def is_constant(tensor: Tensor) -> bool:
    """Inside `record()`, even `count + 1` has an origin, though no parameter went into it."""
    node = tensor.origin and tensor.origin.node
    return node is None or not (node.learns or node.not_differentiable)
