"""`autograd.Layer`, the base of classic networks, whose subclasses override `__call__`."""

from abc import ABCMeta
from typing import Any

from singa import layer


class Layer(layer.Layer, metaclass=ABCMeta):
    """Its parameters are nested by attribute, where those of `layer.Layer` have dotted names."""

    _nests = True

    def find_sublayers(self) -> list[tuple[str, Any]]:
        return list(self._child_layers.items())

    def set_one_param(self, parameter_name: str, parameter_value: Any) -> None:
        self.set_params(**{parameter_name: parameter_value})


# In classic programs the built-in layers are instances of this class.
for _built_in in (
    layer.BatchNorm2d, layer.Conv2d, layer.Linear, layer.Pooling2d, layer.RNN_Base,
    layer.SeparableConv2d,
):  # fmt: skip
    Layer.register(_built_in)
