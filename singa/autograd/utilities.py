"""Helpers for programs that write operators of their own or inspect a graph."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from singa._core.tensor import Tensor as Raw
from singa._core.tensor import checked_shape
from singa.autograd.operator import Operator
from singa.ops import checks

__all__ = ["axis_helper", "back_broadcast", "ctensor2numpy", "infer_dependency"]


def axis_helper(y_shape: Sequence[int], x_shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of y along which x was broadcast."""
    added = len(y_shape) - len(x_shape)
    return tuple(
        axis for axis, n in enumerate(y_shape) if axis < added or n != x_shape[axis - added]
    )


def back_broadcast(y_shape: Sequence[int], x_shape: Sequence[int], x: Raw) -> Raw:
    """Sum a gradient of y's shape into one of x's."""
    checks.tensors("back_broadcast", x)
    y_dims, x_dims = checked_shape(y_shape), checked_shape(x_shape)
    checks.fits("back_broadcast", "input", x_dims, y_dims)
    return x.backend.sum_to(x if x.dims == y_dims else x.reshaped(y_dims), x_dims)


def ctensor2numpy(x: Raw) -> NDArray[Any]:
    checks.tensors("ctensor2numpy", x)
    return x.to_array()


def infer_dependency(op: Operator) -> tuple[Counter[Operator], Counter[int]]:
    """How often each operator, and each tensor by its `id`, is used on the way to `op`."""
    operator_uses: Counter[Operator] = Counter()
    tensor_uses: Counter[int] = Counter()
    unvisited = [op]
    while unvisited:
        for creator, identity, _, _ in unvisited.pop().src:
            if creator not in operator_uses:
                unvisited.append(creator)
            operator_uses[creator] += 1
            tensor_uses[identity] += 1
    return operator_uses, tensor_uses
