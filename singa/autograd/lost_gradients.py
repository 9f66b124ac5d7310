"""What is said when a gradient would be lost or wrong. SINGA's own ways get a warning."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from singa._core import mode
from singa._core.backward import Schedule
from singa._core.graph import Node
from singa.errors import GradientWarning, GraphError
from singa.ops import checks
from singa.tensor import Tensor, history
from singa.tensor.history import Cut

if TYPE_CHECKING:
    from singa.autograd.operator import Operator

_CURE = "Write the step in `with autograd.record():`"
_said: set[tuple[Cut, str]] = set()
_filters: object = None


def _warn_once(line: Cut, topic: str, message: str) -> None:
    """Once for a line, even under the filter "always"; but anew in each `catch_warnings`."""
    global _filters
    if _filters is not warnings.filters:
        _filters = warnings.filters
        _said.clear()
    if (line, topic) not in _said:
        warnings.warn_explicit(message, GradientWarning, line.filename, line.lineno)
        _said.add((line, topic))


def _name(operator: Operator) -> str:
    return getattr(operator, "what", type(operator).__name__)


def check_input(operator: Operator, x: Tensor) -> Cut | None:
    """For an input that has been cut, or written to since it was computed."""
    if cut := history.lost_at(x):
        _warn_once(
            cut,
            "cut",
            f"no gradient flows back through {cut}, where Tensor's own operators or functions cut"
            f" the history of a result that goes on into {_name(operator)}. {_CURE}, which"
            " differentiates them, or call detach() first if that is meant.",
        )
    elif x.origin is not None and _is_outdated(x):
        problem = (
            f"an input of {_name(operator)} was overwritten after {_name(x.creator)} computed it,"
            " through another tensor on its memory, so its gradient would be wrong. Write into a"
            " clone() instead, or call detach() on the input."
        )
        if mode.records():
            raise GraphError(problem)
        _warn_once(Cut.here(), "outdated", problem)
    return None if x.stores_grad else x._cut


def _is_outdated(x: Tensor) -> bool:
    node, storage = x.origin.node, x.data.storage
    matters = (node.learns or storage in history.given_history) and not node.not_differentiable
    return bool(matters and node.written < storage.last_write != x._own_write)


def check_constant(what: str, role: str, value: Any) -> None:
    """For an argument to which an operator gives no gradient."""
    if isinstance(value, Tensor) and mode.keeps() and history.has_history(value):
        line = history.lost_at(value) or Cut.here()
        cure = f"{_CURE} for one" if role == "target" else "Compute it with other operators for one"
        _warn_once(
            line,
            role,
            f"the {role} of {what} depends on parameters, but no gradient flows back through"
            f" {line}. {cure}, or call detach() on it if that is meant.",
        )


def setting(what: str, role: str, value: Any) -> float:
    """An operator's number, which may be given as a Tensor."""
    check_constant(what, role, value)
    return checks.number(what, role, value)


def check_loss(loss: Tensor) -> None:
    """Before a backward pass."""
    node: Node | None = loss.origin and loss.origin.node
    if node is not None and node.cut is not None and node.cut.is_gradient:
        _warn_once(
            node.cut,
            "gradient",
            f"the loss depends on a gradient taken at {node.cut}, which counts as a constant: there"
            " are no second derivatives. Call detach() on it if that is meant.",
        )
    if node is not None and node.learns:
        if cut := history.lost_at(loss):
            _warn_once(
                cut, "cut", f"the loss's gradient ignores the write at {cut}. {_CURE} to have it."
            )
    elif cut := loss._cut or (node.cut if node else None):
        cause = "detach()" if cut.is_meant else "Tensor's own operators or functions"
        cure = "" if cut.is_meant else f" {_CURE}, which differentiates them."
        raise GraphError(f"the loss reaches no parameter: {cause} cut its history at {cut}.{cure}")
    elif node is None and not loss.stores_grad:
        raise GraphError(f"the loss reaches no parameter: it has no history. {_CURE}.")
    elif node is not None and node.is_explicit:
        cause = node.not_differentiable or "all that it depends on is data, frozen or detached"
        raise GraphError(f"the loss reaches no parameter: {cause}")


def check_saved_values(schedule: Schedule) -> None:
    if node := schedule.spoiled():
        problem = (
            f"a tensor that {_name(node.operator)} needs for its gradient was overwritten after"
            " the forward pass had used it, by a write in place or by an optimizer's step. Write"
            " into a clone(), or differentiate before the write."
        )
        if node.is_explicit:
            raise GraphError(problem)
        _warn_once(Cut.here(), "overwritten", problem)


def check_parameters(schedule: Schedule) -> None:
    """Clearing `requires_grad` is how PyTorch freezes a parameter, and SINGA does not."""
    for parameter in schedule.parameters:
        if not parameter.requires_grad:
            _warn_once(
                Cut.here(),
                "requires_grad",
                f"the parameter {parameter.name} gets a gradient although its requires_grad is"
                " False. To leave it as it is, freeze() its layer or clear its stores_grad.",
            )


def check_modes(schedule: Schedule) -> None:
    """Before an optimizer that was not told its parameters takes all that it finds."""
    if schedule.mixes_modes():
        _warn_once(
            Cut.here(),
            "modes",
            "this step also updates the parameters of a layer that is in eval(). To leave them,"
            " freeze() it or call it in `with autograd.no_grad():`. If they are to learn, name"
            " them in the optimizer's params=.",
        )
