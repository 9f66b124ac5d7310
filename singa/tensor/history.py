"""What Tensor's own operations do to the history that differentiation follows.

Inside `autograd.record()` each is handed to its twin, which `singa.autograd` builds from its
operators. Outside, the result has no history, as in SINGA, and remembers the line that cut it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from weakref import WeakSet

from singa._core import lineage, mode
from singa._core.storage import Storage
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import kInt
from singa.errors import GraphError

if TYPE_CHECKING:
    from singa.tensor.base import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
STEP_FUNCTIONS = {"sign", "ceil", "less", "less_equal", "greater", "greater_equal", "equal", "//"}
"""Their gradient is zero, so none is lost."""

twins: dict[str, Callable[..., Tensor]] = {}
given_history: WeakSet[Storage] = WeakSet()
"""The memory that a recorded write has gone into. Earlier views lack its history."""


class Cut(NamedTuple):
    """The line of the program at which a tensor lost its history."""

    filename: str
    lineno: int
    is_meant: bool = False  # By `detach()`.
    is_gradient: bool = False  # It matters only if a loss is then computed from it.

    @classmethod
    def here(cls, is_meant: bool = False) -> Cut:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno, is_meant)

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"


def _floats(values: Iterable[Any]) -> list[Tensor]:
    """The Tensors among them that can have a gradient."""
    return [
        each
        for each in values
        if type(raw := getattr(each, "data", None)) is Raw and raw.dtype != kInt and raw.size
    ]


def _learns(t: Tensor) -> bool:
    if t.origin is not None and t.origin.node.learns and not t.origin.node.not_differentiable:
        return True
    return t._stores_grad and t.requires_grad


def lost_at(t: Tensor) -> Cut | None:
    """Where it lost its history by accident. A parameter needs none, even when frozen."""
    return None if t._cut is None or t._cut.is_meant or t._is_state else t._cut


def has_history(value: Any) -> bool:
    """Whether a gradient would flow from it to a parameter, or would have but for a cut."""
    return any(_learns(t) or lost_at(t) for t in _floats([value]))


def _cut_from(sources: Iterable[Tensor]) -> Cut | None:
    if not mode.tracks():
        return None
    # The first cut is the one to mend.
    earlier = next(filter(None, map(lost_at, sources)), None)
    return earlier or (Cut.here() if any(map(_learns, sources)) else None)


def differentiable(plain: _Function) -> _Function:
    """Marks a primitive. If its first argument is a string, that names the operation."""
    name = plain.__name__

    @functools.wraps(plain)
    def call(*args: Any) -> Tensor:
        sources = _floats(args)
        if sources and mode.records():
            return twins[name](*args)
        result: Tensor = plain(*args)
        is_step = type(args[0]) is str and args[0] in STEP_FUNCTIONS
        if result.dtype != kInt and not is_step and (cut := _cut_from(sources)):
            result._cut = cut
        lineage.derive(result, args)
        return result

    return cast(_Function, call)


def cut_between(source: Any, result: Tensor) -> None:
    """For a way of copying values that is never differentiated."""
    lineage.derive(result, (source,))
    if cut := _cut_from(_floats([source])):
        result._cut = cut


def reshape_result(result: Tensor, dims: Iterable[int]) -> Tensor:
    """For a tensor that the program never sees, so that writing to the view can spoil nothing."""
    view = result.reshape(dims)
    if view.origin is not None:
        view.creator.gives_view = False
    return view


def forget(target: Tensor) -> None:
    """Its values have been replaced by ones that depend on nothing."""
    if target.origin is not None or target._cut is not None:
        target.origin = target._cut = None
    if target._lineage is not None:
        target._lineage.clear()


def write(
    target: Tensor,
    in_place: Callable[[], object],
    value: Callable[[Tensor], Tensor],
    *operands: Any,
    shifts: bool = False,
) -> None:
    """Run `in_place`, which writes `value(old target)` into `target`, and mend its history.

    `operands` are what the value depends on. `shifts` says that the others are added to `target`.
    """
    sources = _floats(operands)
    others = [each for each in sources if each is not target]
    keeps_own = id(target) in map(id, operands)
    is_computed = target.origin is not None and target.origin.node.learns
    is_update = target._is_state and not is_computed
    is_recorded = False
    if is_computed and keeps_own and others and _has_left_record(target):
        in_place()
        target._cut = Cut.here()  # Nothing shows whether the others came from parameters.
    elif is_update or target.dtype == kInt or not any(map(has_history, sources)):
        in_place()
        if not keeps_own:
            forget(target)
    elif mode.records():
        result = _recorded_write(target, value)
        in_place()
        target.origin, target.requires_grad, target._cut = result.origin, True, None
        given_history.add(target.data.storage)
        target.origin.written, is_recorded = target.data.storage.last_write, True
    else:
        is_shift = shifts and sum(each is target for each in operands) == 1
        cut = _cut_from(others if is_shift else sources)
        in_place()
        if not keeps_own:
            forget(target)
        if cut:
            target._cut = cut
    if not (is_recorded or is_update):
        lineage.derive(target, operands)
    if target.origin is not None:
        target._own_write = target.data.storage.last_write


def _has_left_record(t: Tensor) -> bool:
    return t.origin.node.is_explicit and mode.tracks() and not mode.keeps()


def _recorded_write(target: Tensor, value: Callable[[Tensor], Tensor]) -> Tensor:
    if target.origin is not None and target.origin.node.operator.gives_view:
        raise GraphError(
            "cannot differentiate a write into a reshaped or transposed view, which the tensor"
            " that it views would miss. Write `a = a + b` for `a += b`."
        )
    if target.origin is None:
        with mode.no_grad():
            old = target.clone()
        old._cut = target._cut
    else:
        old = target.clone()
    result = value(old)
    if result.shape != target.shape and result.size() == target.size():
        result = result.reshape(target.shape)
    return result.clone() if result.creator.gives_view else result
