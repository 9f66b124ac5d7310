"""Checking and binding the arguments of layers' constructors."""

import operator
from typing import Any

from singa.errors import ArgumentError


def at_least(minimum: int, what: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= minimum:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{what} must be an integer of at least {minimum}, not {value!r}")


def bind(what: str, names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Arguments by name, for the layers whose positions differ between SINGA's versions."""
    if len(args) > len(names):
        raise TypeError(f"{what} takes at most {len(names)} positional arguments")
    bound = dict(zip(names, args, strict=False))
    if twice := bound.keys() & kwargs.keys():
        raise TypeError(f"{what} got two values for {min(twice)!r}")
    return bound | kwargs
