"""Python accepts an assignment to any attribute, even one that the layer never reads."""

import warnings
from typing import Any, ClassVar

from singa.layer.base import Layer
from singa.tensor import Tensor

_FREEZING = dict.fromkeys(
    ("trainable", "requires_grad", "stores_grad"), "use freeze() or unfreeze()"
)


class BuiltIn(Layer):
    """Applies, refuses or warns of an assignment to what looks like a setting.

    A program's subclass is not checked, since its own code may read any attribute.
    """

    _absent: ClassVar[dict[str, str]] = {}
    """What other libraries' layers have, and what to do here."""
    _sizes: ClassVar[tuple[str, ...]] = ()
    """What is read only when the parameters are made."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] == "_" or not type(self).__module__.startswith("singa."):
            super().__setattr__(name, value)
            return
        own = [tensor for _, tensor in self._own_tensors(statistics=True)]
        cure = self._absent.get(name) or _FREEZING.get(name)
        if cure and not any(value is each for each in own):  # A second name does no harm.
            raise AttributeError(f"{type(self).__name__} has no {name}; {cure}")
        if name in self._sizes and name in vars(self) and self._is_too_late(name, value):
            warnings.warn(
                f"{type(self).__name__}.{name} has no effect once the parameters exist;"
                " make a new layer",
                RuntimeWarning,
                stacklevel=2,
            )
        if not (name in vars(self) and self._applies(name, value)):
            super().__setattr__(name, value)

    def _is_too_late(self, name: str, value: Any) -> bool:
        return self._initialized and bool(value != vars(self)[name])

    def _applies(self, name: str, value: Any) -> bool:
        """Bring up to date what was derived from the attribute. Returns whether that has set it."""
        return False


class Weighted(BuiltIn):
    """A layer with a `W`, and a `b` if it has a `bias`."""

    _absent: ClassVar = {"weight": "its weights are W"}
    b: Tensor | None

    def _is_too_late(self, name: str, value: Any) -> bool:
        """A program that has replaced W may bring the sizes up to date."""
        own = vars(self)
        if name == "bias":
            return "b" in own and own["b"] is None and value is True and not own["bias"]
        return "W" in own and value != own[name] and value not in own["W"].shape

    def _applies(self, name: str, value: Any) -> bool:
        b = vars(self).get("b")
        if name == "bias" and isinstance(value, Tensor) and value is not b:
            raise AttributeError(f"{type(self).__name__}.bias is a flag; the tensor is b")
        if name == "bias" and not value and b is not None:
            self.b = None
        return False
