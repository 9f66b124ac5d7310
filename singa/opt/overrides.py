"""What holds for a subclass's own methods, even if the program calls them itself.

Their arithmetic is not recorded, and they update nothing but the optimizer's `params`.
"""

import functools
from collections.abc import Callable
from inspect import getattr_static
from types import FunctionType
from typing import Any

from singa._core import mode
from singa.opt.attributes import is_built_in
from singa.tensor import Tensor

_METHODS = "apply", "update", "update_all", "step"


def wrap_overrides(kind: type) -> None:
    if is_built_in(kind):
        return
    for name in _METHODS:
        method = getattr_static(kind, name, None)
        # Ours need no wrapper, and those that are wrapped have singa's globals too.
        if (
            isinstance(method, FunctionType)
            and method.__globals__.get("__package__") != __package__
        ):
            setattr(kind, name, _wrapped(method, name))


def _wrapped(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: object, *args: Any, **kwargs: Any) -> Any:
        if name == "step" and (args or kwargs):  # As in `step(closure)`, which computes a loss.
            return method(self, *args, **kwargs)
        if name in ("apply", "update") and (chosen := vars(self).get("_chosen")) is not None:
            given = kwargs.get("param", kwargs.get("param_value"))
            parameter = next((each for each in (given, *args) if isinstance(each, Tensor)), None)
            if not vars(self).get("_updating") and parameter and parameter not in chosen:
                return None
        with mode.no_grad():
            return method(self, *args, **kwargs)

    return call
