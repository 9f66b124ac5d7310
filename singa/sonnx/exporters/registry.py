"""The table of exporters.

An exporter takes the builder, the operator and its inputs. It returns the output, or a list of
them, which the caller converts to the type that was recorded.
"""

from collections.abc import Callable
from typing import TypeVar

from singa.autograd.operator import Operator
from singa.sonnx.builder import Wire
from singa.sonnx.values import OPSET

Exporter = Callable[..., Wire | list[Wire]]
Function = TypeVar("Function", bound=Exporter)

EXPORTERS: dict[type[Operator], Exporter] = {}
_OPSETS: dict[Exporter | None, int] = {}


def exports(*kinds: type[Operator], since: int = OPSET) -> Callable[[Function], Function]:
    """`since` is the first opset that has the nodes which the function writes."""

    def register(function: Function) -> Function:
        EXPORTERS.update(dict.fromkeys(kinds, function))
        _OPSETS[function] = since
        return function

    return register


def exporter_of(operator: Operator) -> Exporter | None:
    """None for a program's own operator, or for its subclass of ours that computes otherwise."""
    kind = type(operator)
    for base in kind.__mro__:
        if base in EXPORTERS:
            return EXPORTERS[base] if kind.forward is base.forward else None
    return None


def opset_of(operator: Operator) -> int:
    return _OPSETS.get(exporter_of(operator), OPSET)
