"""Where attention's gradients are written: side by side if its inputs were split from one matrix,
so that joining them copies nothing."""

import itertools

import numpy as np

from singa._core.recipes import Columns
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import empty, kFloat32
from singa.backend.array import heads_inside
from singa.backend.settings import Shape


def matrices_of_gradients(q: Raw, k: Raw, v: Raw) -> list[tuple[Shape, int]]:
    """The shape of each one's matrix, and its first column. Only a new matrix starts at 0."""
    shapes = [(x.dims[0] * x.dims[2], x.dims[1] * x.dims[3]) for x in (q, k, v)]
    heights, widths = zip(*shapes, strict=True)
    if len(set(heights)) > 1 or type(v.storage.recipe) is not Columns:
        return [(shape, 0) for shape in shapes]
    *starts, total = itertools.accumulate(widths, initial=0)
    return [((heights[0], total), start) for start in starts]


def places_of_gradients(q: Raw, k: Raw, v: Raw, dtype: int = kFloat32) -> list[tuple[Raw, int]]:
    """A new matrix and a first column for each."""
    places: list[tuple[Raw, int]] = []
    for shape, start in matrices_of_gradients(q, k, v):
        places.append((places[0][0] if start else empty(q.backend, shape, dtype), start))
    return places


def at(matrix: Raw, start: int, dims: Shape) -> Raw:
    """The heads of this shape that have been written there."""
    width = dims[1] * dims[3]
    if width < matrix.dims[1]:
        rows = matrix.reshaped((1, *matrix.dims))
        matrix = matrix.backend.cut(rows, np.s_[:, :, start : start + width])
    return matrix.window(0, dims, heads_inside(dims))
