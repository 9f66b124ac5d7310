"""A subclass's arithmetic is not recorded, even if the program calls it inside `record()`."""

import functools
from collections.abc import Callable
from inspect import getattr_static
from types import FunctionType
from typing import Any

from singa._core import mode
from singa.opt.attributes import is_built_in

_METHODS = "apply", "update", "update_all", "step"


def keep_unrecorded(kind: type) -> None:
    if is_built_in(kind):
        return
    for name in _METHODS:
        method = getattr_static(kind, name, None)
        # Ours need no wrapper, and those that are wrapped have singa's globals too.
        if (
            isinstance(method, FunctionType)
            and method.__globals__.get("__package__") != __package__
        ):
            setattr(kind, name, _unrecorded(method, name))


def _unrecorded(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: object, *args: Any, **kwargs: Any) -> Any:
        if name == "step" and (args or kwargs):  # As in `step(closure)`, which computes a loss.
            return method(self, *args, **kwargs)
        with mode.no_grad():
            return method(self, *args, **kwargs)

    return call
