"""The operators that imported models need and `singa.autograd` does not have."""

import numpy as np

from singa import autograd
from singa._core.tensor import Tensor as Raw
from singa.autograd.normalization import BatchNorm
from singa.autograd.operator import Builtin, Constant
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


class BatchNormWithEpsilon(BatchNorm):
    def __init__(
        self, running_mean: Raw, running_var: Raw, momentum: float, epsilon: float
    ) -> None:
        super().__init__(running_mean, running_var, momentum)
        self.epsilon = epsilon
