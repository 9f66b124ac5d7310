"""The blocks that say whether a thread's operations are differentiated."""

from contextlib import ContextDecorator
from typing import Any

from singa._core import mode

__all__ = ["no_grad", "record"]


class _Block(ContextDecorator):
    """Each also decorates a function."""

    _scope: mode.Scope

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._scope.__exit__(*exception)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class record(_Block):
    """Differentiate everything that this thread computes in the block, Tensor's operators included.

    It needs no `autograd.training`. Dropout and batch norm train, except in a layer in `eval()`.
    """

    def __init__(self) -> None:
        self._scope = mode.record()


class no_grad(_Block):
    """What this thread computes in the block has no history, and nothing is kept for a backward."""

    def __init__(self) -> None:
        self._scope = mode.no_grad()
