"""`copy.deepcopy` of a layer, which also copies the layers that its closures hold."""

import copy
from collections import defaultdict
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from singa.layer.discovery import holdings
from singa.layer.node import LayerNode

_WALKED = "the layers whose closures have been seen to"


def deep_copy(layer: LayerNode, memo: dict[Any, Any]) -> Any:
    """Python shares functions between copies, so a copy would run and train the first's layers."""
    functions: list[FunctionType] = []
    leading: set[int] = set()
    if id(layer) not in memo.setdefault(_WALKED, set()):
        functions, leading = _closures(layer, memo)
    cells: dict[int, tuple[CellType, CellType]] = {}
    for function in functions:
        memo[id(function)] = _twin(function, leading, cells)
    result = copy._reconstruct(layer, memo, *layer.__reduce_ex__(4))  # type: ignore[attr-defined]
    for old, new in cells.values():
        new.cell_contents = copy.deepcopy(old.cell_contents, memo)
    for function in functions:
        memo[id(function)].__defaults__ = function.__defaults__ and tuple(
            copy.deepcopy(each, memo) if id(each) in leading else each
            for each in function.__defaults__
        )
    for name, value in vars(layer).items():  # `copy` does not ask functions, as `model.graph`'s.
        if (
            isinstance(value, FunctionType)
            and "__deepcopy__" in vars(value)
            and name in vars(result)
        ):
            vars(result)[name] = vars(value)["__deepcopy__"](memo)
    return result


def _closures(layer: LayerNode, memo: dict[Any, Any]) -> tuple[list[FunctionType], set[int]]:
    """The functions that lead to a layer or a state, and the ids of all that does."""
    found = holdings(layer, ask=False)
    memo[_WALKED].update(map(id, found.layers))
    holders = defaultdict(list)
    for link in found.links:
        holders[id(link.value)].append(link.holder)
    unvisited: list[object] = [*found.layers, *(h.tensor for h in found.states + found.buffers)]
    leading: dict[int, object] = {}
    while unvisited:
        if id(value := unvisited.pop()) not in leading:
            leading[id(value)] = value
            unvisited += holders[id(value)]
    functions = [each for each in leading.values() if isinstance(each, FunctionType)]
    return [each for each in functions if id(each) not in memo], set(leading)


def _twin(
    function: FunctionType,
    leading: set[int],
    cells: dict[int, tuple[CellType, CellType]],
) -> FunctionType:
    """Its cells for what is to be copied are new, and still empty."""

    def cell_for(cell: CellType) -> CellType:
        with suppress(ValueError):  # Never assigned.
            if id(cell.cell_contents) in leading:
                return cells.setdefault(id(cell), (cell, CellType()))[1]
        return cell

    closure = tuple(map(cell_for, function.__closure__ or ()))
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
