"""A chain of layers."""

from collections.abc import Iterator

from singa import layer
from singa.tensor import Tensor


class Sequential(layer.Layer):
    """Its layers are the attributes "0", "1" and so on, so that `get_params` finds them."""

    def __init__(self, *layers: layer.Layer) -> None:
        self._layers = layers
        for index, each in enumerate(layers):
            setattr(self, str(index), each)

    def __iter__(self) -> Iterator[layer.Layer]:
        return iter(self._layers)

    def forward(self, x: Tensor) -> Tensor:
        for each in self:
            x = each(x)
        return x
