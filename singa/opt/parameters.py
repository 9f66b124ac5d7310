"""An optimizer's `params`: the parameters that it updates, of which some may not exist yet."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

from singa._runtime import serials
from singa._runtime.weak import WeakIdDict
from singa.errors import ArgumentError
from singa.layer.base import Layer
from singa.layer.discovery import within
from singa.layer.node import all_layers
from singa.tensor import Tensor


class Parameters:
    """Tensors, and layers that are searched again when a parameter is new. All are held weakly."""

    def __init__(self, params: object, what: str) -> None:
        parts = list(flattened(params, what))
        if not parts:
            raise ArgumentError(
                f"{what} is empty. Lazy layers have no parameters until their first call,"
                " so pass the layers themselves, or compile the model first."
            )
        self.__setstate__({"parts": parts})
        self._search()  # A Sequential that was made only for this call is about to die.
        self._warn_of_lazy_siblings(what)

    def __getstate__(self) -> dict[str, list[object]]:
        return {"parts": [*self._holders, *self._members()]}

    def __setstate__(self, state: dict[str, list[object]]) -> None:
        parts = state["parts"]
        self._holders = WeakIdDict((each, None) for each in parts if not isinstance(each, Tensor))
        self._is_member = WeakIdDict((each, True) for each in parts if isinstance(each, Tensor))
        self._searched_at: int | None = None

    def __contains__(self, parameter: Any) -> bool:
        is_member = self._is_member.by_id.get(id(parameter))
        if is_member is None:
            if self._searched_at != serials.count:
                self._search()
            is_member = self._is_member.setdefault(parameter, False)
        return is_member

    def __iter__(self) -> Iterator[Tensor]:
        self._search()
        return iter(self._members())

    def __repr__(self) -> str:
        return f"Parameters({[each.name for each in self]})"

    def end_step(self) -> None:
        """One search serves all of a step's new parameters, but layers may change between steps."""
        self._searched_at = None

    def _warn_of_lazy_siblings(self, what: str) -> None:
        """`get_params()` of a network that has not run lists only the layers that are not lazy."""
        if self._holders:
            return
        for root in all_layers:
            layers = list(root._layer_tree())
            built = [[tensor for _, tensor in each._own_tensors(False)] for each in layers]
            pairs = zip(layers, built, strict=True)
            lazy = [each for each, own in pairs if not own and each._awaits_initialize()]
            tensors = [tensor for own in built for tensor in own]
            if lazy and tensors and all(each in self._is_member for each in tensors):
                return warnings.warn(
                    f"{what} lacks the parameters that {lazy[0].name or 'the network'} will make at"
                    " its first call. Pass the layers themselves, or compile the model first.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _members(self) -> list[Tensor]:
        return [each for each, is_member in self._is_member.items() if is_member]

    def _search(self) -> None:
        searched: set[int] = set()
        for holder in self._holders:
            if id(holder) not in searched:
                found = within(holder)
                searched.update(map(id, found.layers))
                self._holders.update((each, None) for each in found.layers)
                self._is_member.update((held.tensor, True) for held in found.states)
        self._searched_at = serials.count


def flattened(params: object, what: str) -> Iterator[object]:
    """The tensors, layers and other holders of layers, out of any lists and dicts."""
    if isinstance(params, Tensor | Layer):
        yield params
    elif isinstance(params, Iterable) and not isinstance(params, str):
        for each in params.values() if isinstance(params, Mapping) else params:
            yield from flattened(each, what)
    elif isinstance(params, MethodType):
        raise ArgumentError(f"{what} got the method {params.__name__}; call it")
    elif (found := within(params)).states or found.layers:
        if hasattr(params, "__weakref__"):
            yield params
        else:
            yield from (*found.layers, *(held.tensor for held in found.states))
    else:
        raise ArgumentError(
            f"{what} takes tensors, layers, and lists or dicts of them, not {type(params).__name__}"
        )
