"""Operators that pick elements by index or by a condition."""

import numpy as np
from numpy.typing import ArrayLike

from singa._core import lineage
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import from_array, kInt
from singa.autograd.lost_gradients import check_constant
from singa.autograd.operator import Builtin
from singa.errors import ArgumentError
from singa.ops import checks, indexing
from singa.tensor import Tensor

__all__ = [
    "Embedding", "Gather", "ScatterElements", "Where", "embedding", "gather", "scatter_elements",
    "where",
]  # fmt: skip


class Gather(Builtin):
    """As `numpy.take`."""

    what = "gather"

    def __init__(self, axis: int, indices: ArrayLike) -> None:
        super().__init__()
        self.axis = checks.integer(self.what, "axis", axis)
        self.indices = checks.whole_numbers(self.what, "indices", indices)
        self.settings_lineage = lineage.of_settings(indices)

    def forward(self, x: Raw) -> Raw:
        axis = checks.axis_of(self.what, self.axis, x)
        positions = indexing.index_vector(checks.indices(self.what, self.indices, x.dims[axis]), x)
        y = x.backend.take(x, positions, axis)
        self.save(positions, axis, x.dims, y.dims)
        return y.reshaped(x.dims[:axis] + self.indices.shape + x.dims[axis + 1 :] or (1,))

    def backward(self, dy: Raw) -> Raw:
        dy, (positions, axis, x_dims, taken_dims) = self.checked(dy), self.saved
        return dy.backend.take_grad(dy.reshaped(taken_dims), positions, axis, x_dims)


class Embedding(Builtin):
    """The rows of w that x numbers. Clearing w's `requires_grad` freezes it."""

    what = "embedding"
    padding_idx: int | None = None

    def __init__(self, padding_idx: int | None = None) -> None:
        super().__init__()
        if padding_idx is not None:
            self.padding_idx = checks.integer(self.what, "padding_idx", padding_idx)

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        # Indices have `requires_grad` too, by default, and it must not count.
        self.differentiable = all(getattr(w, "requires_grad", True) for w in xs[1:])
        return super().__call__(*xs)

    def forward(self, x: Raw, w: Raw) -> Raw:
        checks.tensors(self.what, x, w)
        checks.rank(self.what, "indices", x)
        checks.rank(self.what, "table", w, 2)
        checks.same_floats(self.what, w)
        if self.padding_idx is not None and not 0 <= self.padding_idx < w.dims[0]:
            raise ArgumentError(
                f"embedding: padding_idx {self.padding_idx} is no row of a table {w.dims}"
            )
        rows = w.backend.embedding_indices(x, w.dims[0])
        self.save(rows, x.dims, w.dims)
        return w.backend.take(w, rows, 0).reshaped((*x.dims, w.dims[1]))

    def backward(self, dy: Raw) -> tuple[Raw | None, Raw]:
        dy, (rows, x_dims, w_dims) = self.checked(dy), self.saved
        dy = dy.reshaped((rows.size, w_dims[1]))
        if (padding := self.padding_idx) is not None:
            column = rows.reshaped((rows.size, 1))
            dy = dy.backend.evaluate(
                lambda xp, g, row: g * (row != padding), dy, column, dtype=dy.dtype
            )
        dw = dy.backend.embedding_grad(dy, rows, w_dims, self.destination(1))
        return Raw(x_dims, dy.device(), dy.dtype) if self.wants(0) else None, dw


class ScatterElements(Builtin):
    """Each update goes to its own position, except that along `axis` its index says where."""

    what = "scatter_elements"

    def __init__(self, indices: ArrayLike, updates: ArrayLike, axis: int = 0) -> None:
        super().__init__()
        self.indices = checks.whole_numbers(self.what, "indices", indices)
        check_constant(self.what, "updates", updates)
        self.updates = checks.numbers(self.what, "updates", updates)
        self.settings_lineage = lineage.of_settings(indices, updates)
        self.axis = checks.integer(self.what, "axis", axis)

    def forward(self, x: Raw) -> Raw:
        axis, dims = checks.axis_of(self.what, self.axis, x), self.indices.shape
        inside = len(dims) == len(x.dims) and all(
            n <= x.dims[other] for other, n in enumerate(dims) if other != axis
        )
        if not inside or self.updates.shape != dims:
            raise ArgumentError(
                f"{self.what}: the indices {dims} and the updates {self.updates.shape} must have"
                f" one shape, within {x.dims} on all axes but {self.axis}"
            )
        coordinates = np.indices(dims)
        coordinates[axis] = checks.indices(self.what, self.indices, x.dims[axis])
        positions = indexing.index_vector(np.ravel_multi_index(tuple(coordinates), x.dims), x)
        self.save(positions)
        return x.backend.put(x, positions, from_array(self.updates.ravel(), x.device(), x.dtype))

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return dy.backend.put(dy, self.saved[0], None)


class Where(Builtin):
    """a where the condition is not zero, and b elsewhere. All three broadcast."""

    what = "where"

    def __init__(self, condition: ArrayLike) -> None:
        super().__init__()
        self.condition = checks.numbers(self.what, "condition", condition) != 0
        self.settings_lineage = lineage.of_settings(condition)

    def forward(self, a: Raw, b: Raw) -> Raw:
        checks.tensors(self.what, a, b)
        mask = from_array(self.condition, a.device(), kInt)
        checks.broadcast(self.what, a.dims, b.dims, mask.dims)
        self.save(mask, a.dims, b.dims)
        return a.backend.evaluate(lambda xp, a, b, mask: xp.where(mask != 0, a, b), a, b, mask)

    def backward(self, dy: Raw) -> tuple[Raw, Raw]:
        dy, (mask, a_dims, b_dims) = self.checked(dy), self.saved
        da = dy.backend.evaluate(lambda xp, dy, mask: xp.where(mask != 0, dy, 0), dy, mask)
        db = dy.backend.evaluate(lambda xp, dy, mask: xp.where(mask != 0, 0, dy), dy, mask)
        return dy.backend.sum_to(da, a_dims), dy.backend.sum_to(db, b_dims)


def gather(x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
    return Gather(axis, indices)(x)[0]


def embedding(x: Tensor, w: Tensor, *, padding_idx: int | None = None) -> Tensor:
    """Looking up the row `padding_idx` gives it no gradient."""
    return Embedding(padding_idx)(x, w)[0]


def scatter_elements(x: Tensor, indices: ArrayLike, updates: ArrayLike, axis: int = 0) -> Tensor:
    return ScatterElements(indices, updates, axis)(x)[0]


def where(x: Tensor, y: Tensor, condition: ArrayLike) -> Tensor:
    return Where(condition)(x, y)[0]
