"""The operators that imported models need and `singa.autograd` does not have."""

from typing import Any

import numpy as np

from singa import autograd
from singa._core.tensor import Tensor as Raw
from singa.autograd.arithmetic import Binary
from singa.autograd.operator import Builtin, Constant
from singa.backend.settings import Shape
from singa.ops import checks
from singa.sonnx.values import DType


class Select(Builtin):
    """As `autograd.where`, but the condition is the third input, and stays on its device."""

    what = "where"

    def forward(self, a: Raw, b: Raw, mask: Raw) -> Raw:
        checks.broadcast(self.what, a.dims, b.dims, mask.dims)
        self.save(mask, a.dims, b.dims)
        mask = mask if mask.dtype == a.dtype else mask.AsType(a.dtype)  # So integers stay exact.
        return a.backend.evaluate(lambda xp, a, b, mask: xp.where(mask != 0, a, b), a, b, mask)

    def backward(self, dy: Raw) -> tuple[Raw, Raw, None]:
        dy, (mask, a_dims, b_dims) = self.checked(dy), self.saved
        da = dy.backend.evaluate(lambda xp, dy, mask: xp.where(mask != 0, dy, 0), dy, mask)
        db = dy.backend.evaluate(lambda xp, dy, mask: xp.where(mask != 0, 0, dy), dy, mask)
        return dy.backend.sum_to(da, a_dims), dy.backend.sum_to(db, b_dims), None


class Take(Constant):
    """As `autograd.gather` of integers or truth values, but the indices are the second input."""

    what = "gather"

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Raw, indices: Raw) -> Raw:
        return autograd.Gather(self.axis, indices.to_array()).forward(x)


class PartlyRecorded(autograd.Identity):
    """Marks a result that depends on the model's inputs in a way that an export cannot follow."""

    def __init__(self, lost: str) -> None:
        super().__init__()
        self.lost = lost


class WrapAround(Constant):
    """Integers overflow as those of a narrower type would have."""

    what = "wrap around"

    def __init__(self, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Raw) -> Raw:
        lowest, count = int(np.iinfo(self.dtype).min), 256**self.dtype.itemsize
        return x.backend.evaluate(lambda xp, x: (x - lowest) % count + lowest, x)


class SoftMax(autograd.SoftMax):
    """A row that is NaN and goes unused has no gradient.

    PyTorch exports attention so that a row which sees no key is NaN, and is then replaced by zeros.
    """

    def backward(self, dy: Raw) -> Raw:
        def formula(xp: Any, dx: Any, dy: Any, y: Any) -> Any:
            return xp.where(xp.isnan(y) & (dy == 0), 0, dx)

        dy = self.checked(dy)
        return dy.backend.evaluate(formula, super().backward(dy), dy, self.saved[0])


class LogSoftmax(Builtin):
    """Along the last axis."""

    what = "log_softmax"

    def forward(self, x: Raw) -> Raw:
        def formula(xp: Any, x: Any) -> Any:
            shifted = x - x.max(axis=-1, keepdims=True)
            # The largest term is 1. It is left out of the sum, whose small terms it would swamp.
            is_largest = shifted == 0
            others = xp.where(is_largest, 0, xp.exp(shifted)).sum(axis=-1, keepdims=True)
            ties = is_largest.astype(x.dtype).sum(axis=-1, keepdims=True) - 1
            return shifted - xp.log1p(others + ties)

        y = x.backend.evaluate(formula, x)
        self.save(y)
        return y

    def backward(self, dy: Raw) -> Raw:
        dy, (y,) = self.checked(dy), self.saved
        return dy.backend.evaluate(
            lambda xp, dy, y: dy - xp.exp(y) * dy.sum(axis=-1, keepdims=True), dy, y
        )


class Reduction(Builtin):
    """The reduced axes stay, with length 1."""

    def __init__(self, axes: Shape) -> None:
        super().__init__()
        self.axes = axes

    def formula(self, xp: Any, x: Any) -> Any:
        raise NotImplementedError

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Raw) -> Raw:
        y = x.backend.evaluate(self.formula, x)
        self.save(x, y)
        return y

    def backward(self, dy: Raw) -> Raw:
        dy = self.checked(dy)
        return dy.backend.evaluate(lambda xp, dy, x, y: dy * self.slope(xp, x, y), dy, *self.saved)


class ReduceMax(Reduction):
    """Elements that tie share the gradient, as in PyTorch's `amax`."""

    what = "reduce_max"

    def formula(self, xp: Any, x: Any) -> Any:
        return x.max(axis=self.axes, keepdims=True)

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        wins = (x == y).astype(x.dtype)
        return wins / wins.sum(axis=self.axes, keepdims=True)


class ReduceL2(Reduction):
    """At zero its gradient is zero, where that of a square root is infinite."""

    what = "reduce_l2"

    def formula(self, xp: Any, x: Any) -> Any:
        return xp.sqrt((x * x).sum(axis=self.axes, keepdims=True))

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return xp.where(y == 0, 0, x / y)


class CumSum(Builtin):
    what = "cumsum"

    def __init__(self, axis: int, exclusive: bool, reverse: bool) -> None:
        super().__init__()
        self.axis, self.exclusive, self.reverse = axis, exclusive, reverse

    def forward(self, x: Raw) -> Raw:
        return self._sums(x, self.reverse)

    def backward(self, dy: Raw) -> Raw:
        return self._sums(self.checked(dy), not self.reverse)

    def _sums(self, x: Raw, reverse: bool) -> Raw:
        def formula(xp: Any, x: Any) -> Any:
            lines = x.swapaxes(0, self.axis)[:: -1 if reverse else 1]
            sums = xp.cumsum(lines, axis=0)
            if self.exclusive:
                sums = xp.concatenate([xp.zeros_like(sums[:1]), sums[:-1]])
            return sums[:: -1 if reverse else 1].swapaxes(0, self.axis)

        return x.backend.evaluate(formula, x)


class Trilu(Builtin):
    """Keeps what is on and above diagonal k of each matrix, or on and below it."""

    what = "trilu"

    def __init__(self, k: int, upper: bool) -> None:
        super().__init__()
        self.k, self.upper = k, upper

    def forward(self, x: Raw) -> Raw:
        def formula(xp: Any, x: Any) -> Any:
            diagonals = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2]).reshape(-1, 1)
            return xp.where(diagonals >= self.k if self.upper else diagonals <= self.k, x, 0)

        return x.backend.evaluate(formula, x)

    def backward(self, dy: Raw) -> Raw:
        return self.forward(self.checked(dy))


class Mod(Binary):
    """The remainder has the sign of the divisor, or with `fmod` that of the dividend."""

    what = "mod"

    def __init__(self, fmod: bool) -> None:
        super().__init__()
        self.fmod = fmod

    def _remainder(self, xp: Any, a: Any, b: Any) -> Any:
        return xp.fmod(a, b) if self.fmod else a % b

    def value(self, a: Raw, b: Raw) -> Raw:
        return a.backend.evaluate(self._remainder, a, b)

    def partial(self, index: int, dy: Raw) -> Raw:
        if not index:
            return self.unshared(dy)
        return dy.backend.evaluate(
            lambda xp, dy, a, b: dy * xp.rint((self._remainder(xp, a, b) - a) / b), dy, *self.saved
        )
