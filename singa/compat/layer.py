"""`autograd.Layer`, the base of classic networks, whose subclasses override `__call__`."""

from collections.abc import Mapping
from typing import Any

from singa import layer


class Layer(layer.Layer):
    """Its parameters are nested by attribute, where those of `layer.Layer` have dotted names."""

    def get_params(self) -> dict[str, Any]:
        return {
            name: value.get_params()
            for name, value in vars(self).items()
            if isinstance(value, layer.Layer)
        }

    def set_params(self, parameters: Mapping[str, Any] | None = None, **named: Any) -> None:
        self.set_states(_dotted({**(parameters or {}), **named}))


def _dotted(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        inner = isinstance(value, Mapping)
        flat |= _dotted(value, f"{prefix}{name}.") if inner else {prefix + name: value}
    return flat
