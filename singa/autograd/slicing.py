"""Operators that cut blocks out of a tensor, or put blocks together."""

import builtins
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from singa._core.tensor import Tensor as Raw
from singa.autograd.lost_gradients import setting
from singa.autograd.operator import Builtin, one_or_tuple
from singa.backend.settings import Shape
from singa.errors import ArgumentError
from singa.ops import checks, indexing
from singa.tensor import Tensor

__all__ = ["Concat", "Pad", "Slice", "Split", "cat", "pad", "slice", "split"]


def _pieces(x: Raw, axis: int, lengths: Iterable[int]) -> list[Raw]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x.backend.cut(x, indexing.along(axis, start, stop)) for start, stop in bounds]


class Concat(Builtin):
    what = "cat"

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = checks.integer(self.what, "axis", axis)

    def forward(self, *xs: Raw) -> Raw:
        y = indexing.concatenate(self.what, xs, self.axis)
        self.lengths = [x.dims[self.axis] for x in xs]
        return y

    def backward(self, dy: Raw) -> Raw | tuple[Raw, ...]:
        dy = self.checked(dy)
        return one_or_tuple(_pieces(dy, self.axis % len(dy.dims), self.lengths))


class Split(Builtin):
    """Into pieces of the lengths `parts` or, if that is None, into `num_output` equal ones."""

    what = "split"

    def __init__(
        self, axis: int, parts: Sequence[int] | None, num_output: int | None = None
    ) -> None:
        super().__init__()
        self.axis = checks.integer(self.what, "axis", axis)
        self.parts = None if parts is None else checks.counts(self.what, "parts", parts)
        count = checks.integer(self.what, "num_output", num_output or 0)
        self.num_output = len(self.parts) if self.parts else count
        if self.num_output < 1:
            raise ArgumentError(f"split: expected parts or num_output, not {parts}, {num_output}")

    def forward(self, x: Raw) -> tuple[Raw, ...]:
        axis, count = checks.axis_of(self.what, self.axis, x), self.num_output
        lengths = self.parts or [x.dims[axis] // count] * count
        if sum(lengths) != x.dims[axis]:
            into = self.parts or f"{count} equal parts"
            raise ArgumentError(f"split: axis {self.axis} of {x.dims} does not divide into {into}")
        return tuple(_pieces(x, axis, lengths))

    def backward(self, *dys: Raw) -> Raw:
        if len(dys) != self.num_output:
            raise ArgumentError(f"split: {len(dys)} gradients for {self.num_output} outputs")
        parts = [self.checked(dy, index) for index, dy in enumerate(dys)]
        if self.requests is None:  # A program has called this.
            return indexing.concatenate(self.what, parts, self.axis)
        return parts[0].backend.join_gradients(parts, self.axis % len(parts[0].dims))


class Slice(Builtin):
    """As Python's slices, on the given axes or else on the first ones."""

    what = "slice"

    def __init__(
        self,
        starts: Sequence[int],
        ends: Sequence[int],
        axes: Sequence[int] | None = None,
        steps: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.starts = checks.integers(self.what, "starts", starts)
        self.ends = checks.integers(self.what, "ends", ends)
        count = len(self.starts)
        self.axes = checks.integers(self.what, "axes", range(count) if axes is None else axes)
        self.steps = checks.integers(self.what, "steps", [1] * count if steps is None else steps)
        if {len(self.ends), len(self.axes), len(self.steps)} != {count} or 0 in self.steps:
            raise ArgumentError(
                f"slice: the starts {self.starts}, ends {self.ends}, axes {self.axes} and"
                f" steps {self.steps} must be equally many, and no step 0"
            )

    def forward(self, x: Raw) -> Raw:
        region = [builtins.slice(None)] * len(x.dims)
        axes = checks.axes_of(self.what, self.axes, x)
        for axis, *bounds in zip(axes, self.starts, self.ends, self.steps, strict=True):
            limit = x.dims[axis] + 1  # "To the end" may be a number too large for CuPy.
            region[axis] = builtins.slice(*(max(-limit, min(each, limit)) for each in bounds))
        self.input_shape, self.region = x.dims, tuple(region)
        return x.backend.cut(x, self.region)

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return dy.backend.surround(dy, self.region, self.input_shape)


class Pad(Builtin):
    """As `numpy.pad`. `pads` has the amount before each axis, then the amount after each."""

    what = "pad"

    def __init__(self, mode: str, pads: Sequence[int], constant: float = 0.0) -> None:
        super().__init__()
        self.mode = checks.choice(self.what, "mode", mode, "constant", "reflect", "edge")
        self.pads = checks.counts(self.what, "pads", pads)
        self.constant = setting(self.what, "constant", constant)

    def forward(self, x: Raw) -> Raw:
        checks.rank(self.what, "input", x)
        if len(self.pads) != 2 * len(x.dims):
            raise ArgumentError(f"pad: {x.dims} needs {2 * len(x.dims)} pads, not {self.pads}")
        self.input_shape = x.dims
        if self.mode == "constant":
            dims = tuple(sum(each) for each in self._extents())
            return x.backend.surround(x, self._interior(), dims, self.constant)
        for axis, sources in self._sources(x):
            x = x.backend.take(x, sources, axis)
        return x

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        if self.mode == "constant":
            return dy.backend.cut(dy, self._interior())
        for axis, sources in self._sources(dy):
            dims = (*dy.dims[:axis], self.input_shape[axis], *dy.dims[axis + 1 :])
            dy = dy.backend.take_grad(dy, sources, axis, dims)
        return dy

    def _extents(self) -> list[Shape]:
        """(before, length, after) for each axis."""
        rank = len(self.input_shape)
        return list(zip(self.pads[:rank], self.input_shape, self.pads[rank:], strict=True))

    def _interior(self) -> indexing.Region:
        return tuple(builtins.slice(before, before + n) for before, n, _ in self._extents())

    def _sources(self, x: Raw) -> Iterable[tuple[int, Raw]]:
        """For each padded axis, the position that each of the result's is copied from."""
        for axis, (before, length, after) in enumerate(self._extents()):
            if before or after:
                sources = np.pad(
                    np.arange(length), (before, after), "edge" if self.mode == "edge" else "reflect"
                )
                yield axis, indexing.index_vector(sources, x)


def cat(xs: Iterable[Tensor], axis: int = 0) -> Tensor:
    if isinstance(xs, Tensor):
        raise ArgumentError(f"cat: expected a list of Tensors, not one of shape {xs.shape}")
    return Concat(axis)(*xs)[0]


def split(
    x: Tensor, axis: int, parts: Sequence[int] | None, num_output: int | None = None
) -> tuple[Tensor, ...]:
    return Split(axis, parts, num_output)(x)


def slice(
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    return Slice(starts, ends, axes, steps)(x)[0]


def pad(x: Tensor, mode: str, pads: Sequence[int], constant: float = 0.0) -> Tensor:
    return Pad(mode, pads, constant)(x)[0]
