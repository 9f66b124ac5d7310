"""Steps that a GPU records once and then replays."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Results = TypeVar("_Results")


def graph(step: Callable[_Arguments, _Results]) -> Callable[_Arguments, _Results]:
    """Mark a function of tensors as a step. For now it runs eagerly, with the same numbers."""
    return step
