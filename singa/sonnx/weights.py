"""The tensors of an imported model, as a layer, which is where saving and loading look for them."""

from collections.abc import Collection, Mapping
from typing import Any

from singa.layer import Layer
from singa.tensor import Tensor


class Weights(Layer):
    """They keep their initializers' names. Those not in `fixed` are parameters."""

    def __init__(self, tensors: Mapping[str, Tensor], fixed: Collection[str]) -> None:
        self._attributes: dict[str, bool] = {}
        for name, tensor in tensors.items():
            attribute = name
            while hasattr(self, attribute) or attribute in ("self", "parameters", "_sublayers"):
                attribute += "_"
            vars(self)[attribute] = tensor
            self._attributes[attribute] = name not in fixed

    @property
    def is_frozen(self) -> bool:
        return self._frozen_parameters is not None

    def _listed(self, states: bool) -> dict[str, Tensor]:
        return {
            key: vars(self)[key] for key, trains in self._attributes.items() if trains or states
        }

    def _assign(self, values: Mapping[str, Any], states: bool) -> None:
        listed = self._listed(states).items()
        super().set_params(
            **{key: values[each.name] for key, each in listed if each.name in values}
        )

    def get_params(self) -> dict[str, Tensor]:
        return {each.name: each for each in self._listed(states=False).values()}

    def get_states(self) -> dict[str, Tensor]:
        return {each.name: each for each in self._listed(states=True).values()}

    def set_params(self, parameters: Mapping[str, Any] | None = None, **nested: Any) -> None:
        self._assign({**(parameters or {}), **nested}, states=False)

    def set_states(self, states: Mapping[str, Any]) -> None:
        self._assign(states, states=True)
