"""The table of importers.

An importer is a function. Its positional arguments are the node's operands, as `Value`s. Its
keywords are the node's settings under ONNX's names, with the defaults of the model's opset. Many
settings were attributes once and are inputs now; the function gets either, as a list or an array.
It may also ask for `opset`, for `wanted`, which says of each output whether anything reads it, and
for `frozen`, which says whether the model is.

It returns a `Value`, an array for a constant, or a list with one of those for each output.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks

Function = TypeVar("Function", bound=Callable[..., Any])
Numbers = Any  # A list from an attribute, or an array from an input.
Wanted = Sequence[bool]


class Importer(NamedTuple):
    function: Callable[..., Any]
    operands: int | None
    """How many of the inputs are operands; None for all. The rest are settings."""
    keywords: frozenset[str]
    choices: Mapping[str, Collection[Any]]
    """For the attributes of which only some values are supported, those values."""


IMPORTERS: dict[str, Importer] = {}


def imports(op_type: str, **choices: Collection[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        is_variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        operands = None if is_variadic else len(parameters) - len(keywords)
        IMPORTERS[op_type] = Importer(function, operands, keywords, choices)
        return function

    return register


def integers(role: str, values: Numbers | None) -> Shape:
    return () if values is None else checks.integers("its settings", role, values)


def axis_in(rank: int, axis: int) -> int:
    """Counted from the front."""
    if not -rank <= axis < rank:
        raise ArgumentError(f"there is no axis {axis} among {rank}")
    return axis % rank


def axes_in(rank: int, axes: Numbers | None) -> Shape:
    found = tuple(axis_in(rank, axis) for axis in integers("axes", axes))
    if len(set(found)) < len(found):
        raise ArgumentError(f"the axes {found} name one twice")
    return found
