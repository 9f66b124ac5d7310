"""A chain of layers."""

from collections.abc import Callable, Iterator
from typing import Any

from singa.errors import ArgumentError
from singa.layer.base import Layer


class Sequential(Layer):
    """Each layer, or function, takes the result of the one before. Their names are 0, 1, ..."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self._layers: tuple[Callable[..., Any], ...] = ()
        for each in layers:
            self.append(each)

    def append(self, layer: Callable[..., Any]) -> None:
        self._put(len(self._layers), layer)

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        if isinstance(index, slice):
            raise ArgumentError(f"Sequential replaces one layer at a time, not {index}")
        self._put(range(len(self._layers))[index], layer)

    def __setattr__(self, name: str, value: Any) -> None:
        """Code that replaces layers by their names must reach the chain too."""
        if name.isdecimal() and int(name) < len(vars(self).get("_layers", ())):
            self._put(int(name), value)
        else:
            super().__setattr__(name, value)

    def _put(self, index: int, layer: Callable[..., Any]) -> None:
        if not callable(layer) or isinstance(layer, type):
            raise ArgumentError(f"Sequential takes layers, one to an argument, not {layer!r:.80}")
        super().__setattr__(str(index), layer)
        self._layers = (*self._layers[:index], layer, *self._layers[index + 1 :])

    def __getitem__(self, index: int | slice) -> Any:
        """A slice is a tuple, since a new Sequential would rename the layers in it."""
        return self._layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True  # An empty one is the identity, not a missing layer.

    def forward(self, x: Any) -> Any:
        for each in self:
            x = each(x)
        return x
