"""Constants that change with the inputs' lengths, as nodes that compute them from those."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from singa.sonnx.builder import Builder, Wire
from singa.sonnx.errors import UnsupportedError
from singa.sonnx.values import BOOL, INT64, Array


class _NoFormulaError(Exception):
    pass


class Formulas:
    """Each method takes the values that something had in the trials, and adds nodes that give them.

    `sources` has an input and its axis for each free length. All trials but the last are the
    corners of a cube.
    """

    def __init__(
        self,
        graph: Builder,
        sources: Mapping[str, tuple[Wire, int]],
        trials: Sequence[Mapping[str, int]],
    ) -> None:
        self._graph, self._sources, self._trials = graph, sources, trials
        names = list(trials[0])
        self._terms = [
            term for count in range(len(names) + 1) for term in itertools.combinations(names, count)
        ]
        self._products = np.array(
            [[math.prod(each[name] for name in term) for term in self._terms] for each in trials]
        )
        self._lengths: dict[str, Wire] = {}

    def rewrite(self, graphs: Sequence[Builder]) -> None:
        """Replace the constants that differ among those graphs, which have the same nodes."""
        graph = self._graph
        body, graph.nodes, replaced = graph.nodes, [], set()
        read = {name for node in body for name in node.input}
        for name in [each for each in (*graph.values, *graph.literals) if each in read]:
            held = [each.values.get(name, each.literals.get(name)) for each in graphs]
            if all(each is held[0] for each in held):
                continue
            seen = [each.array(name) for each in graphs]
            if _are_equal(seen):
                continue
            try:
                result = graph.cast(self._constant(seen), seen[0].dtype)
            except _NoFormulaError:
                reader = next(node for node in body if name in node.input)
                raise UnsupportedError(
                    f"export: the constant {seen[0].shape} that the node {reader.name} reads"
                    " changes with the inputs' elements or with their free lengths, in a way that"
                    " the model cannot follow. It follows sums and products of the lengths, ranges,"
                    " and filled or triangular masks. Take a slice of a longer table, or use an"
                    " operator such as reduce_mean."
                ) from None
            graph.nodes.append(helper.make_node("Identity", [result.name], [name], f"{name}/node"))
            graph.values.pop(name, None)
            replaced.add(name)
        graph.nodes += [node for node in body if node.output[0] not in replaced]

    def _constant(self, seen: Sequence[Array]) -> Wire:
        if len({each.shape for each in seen}) == 1:
            return self._integers(seen)
        if len({each.ndim for each in seen}) > 1 or not all(each.size for each in seen):
            raise _NoFormulaError
        varying = [
            axis
            for axis in range(seen[0].ndim)
            if any((each != each.take([0], axis)).any() for each in seen)
        ]
        region = tuple(slice(None if axis in varying else 1) for axis in range(seen[0].ndim))
        cores = [each[region] for each in seen]
        if _are_equal(cores):
            core = self._graph.fixed("filling", cores[0], cores[0].dtype)
        elif len({each.shape for each in cores}) == 1:
            core = self._integers(cores)
        elif len(varying) == 1:
            core = self._progression(cores, *varying)
        elif len(varying) == 2:
            core = self._triangle(cores, *varying)
        else:
            raise _NoFormulaError
        return self._graph.add("Expand", core, self._integers([each.shape for each in seen]))

    def _integers(self, seen: Sequence[ArrayLike]) -> Wire:
        """A sum of products of the lengths, each with a whole factor."""
        graph, given = self._graph, np.array(seen)
        values = given.astype(INT64) if np.isfinite(given).all() else None
        if values is None or (values != given).any():
            raise _NoFormulaError
        rows = (values - values[0]).reshape(len(values), -1)
        factors = np.linalg.solve(self._products[:-1], rows[:-1]).round().astype(INT64)
        if (self._products @ factors != rows).any():
            raise _NoFormulaError
        factors = factors.reshape(len(factors), *values.shape[1:])
        total = graph.constant("offset", factors[0] + values[0])
        for term, factor in zip(self._terms[1:], factors[1:], strict=True):
            if factor.any():
                product = graph.constant("factor", factor)
                for name in term:
                    product = graph.add("Mul", product, self._length(name))
                total = graph.add("Add", total, product)
        return total

    def _length(self, name: str) -> Wire:
        if name not in self._sources:  # Of an input that the model does not take.
            raise _NoFormulaError
        if name not in self._lengths:
            graph, (x, axis) = self._graph, self._sources[name]
            shape = graph.add("Shape", x, gives=INT64)
            self._lengths[name] = graph.add("Gather", shape, graph.constant("axis", axis))
        return self._lengths[name]

    def _positions(self, cores: Sequence[Array], axis: int) -> Wire:
        """0, 1, 2 and so on, along that axis."""
        graph, length = self._graph, self._integers([each.shape[axis] for each in cores])
        numbers = graph.add("Range", graph.constant("start", 0), length, graph.constant("delta", 1))
        return graph.reshape(numbers, [-1] + [1] * (cores[0].ndim - 1 - axis))

    def _progression(self, cores: Sequence[Array], axis: int) -> Wire:
        lines = [each.ravel().astype(np.float64) for each in cores]
        longest = max(lines, key=len)
        step = longest[1] - longest[0]
        if any((np.diff(each) != step).any() for each in lines):
            raise _NoFormulaError
        graph = self._graph
        steps = graph.add("Mul", self._positions(cores, axis), self._integers([step] * len(cores)))
        return graph.add("Add", steps, self._integers([each[0] for each in lines]))

    def _triangle(self, cores: Sequence[Array], rows: int, columns: int) -> Wire:
        """One value on and below a diagonal, and another above it."""
        matrices = [each.reshape(each.shape[rows], each.shape[columns]) for each in cores]
        below, above, diagonals = matrices[0][-1, 0], matrices[0][0, -1], []
        for each in matrices:
            diagonals.append(int((each == below).sum(axis=1)[0]) - 1)
            if diagonals[-1] < 0:  # It starts further down.
                diagonals[-1] = int((each[:, 0] == below).sum()) - len(each)
            is_below = np.tri(each.shape[0], each.shape[1], diagonals[-1], bool)
            if (each != np.where(is_below, below, above)).any():
                raise _NoFormulaError
        graph, dtype = self._graph, np.float32 if cores[0].dtype == BOOL else cores[0].dtype
        last = graph.add("Add", self._positions(cores, rows), self._integers(diagonals))
        is_above = graph.add("Greater", self._positions(cores, columns), last, gives=BOOL)
        return graph.where(
            is_above, graph.fixed("above", above, dtype), graph.fixed("below", below, dtype)
        )


def _are_equal(arrays: Sequence[Array]) -> bool:
    return all(np.array_equal(each, arrays[0], equal_nan=True) for each in arrays[1:])
