"""What a device gives its operations: memory, and the way between arrays and raw tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.recipes import Affine, Columns, Flow
from singa._core.storage import Storage
from singa._core.tensor import Tensor as Raw
from singa._core.tensor import (
    empty,
    flat,
    kBFloat16,
    kFloat16,
    kFloat32,
    kInt,
    result_for,
)
from singa._runtime import environment
from singa.backend.settings import Shape


class Backend(ABC):
    xp: Any

    def __init__(self, device: Any) -> None:
        self.device = device
        """The device that is made from this back end, for its tensors and messages to name."""

    @cached_property
    def precision(self) -> str:
        """That of convolutions: fp32, tf32 or bf16. A device that lacks one computes in float32."""
        return environment.precision()

    # Memory.

    allocate: Callable[[int], Any]
    """From a number of bytes, the owner of new memory, whose address is its `ptr`."""

    @abstractmethod
    def view(self, owner: Any, offset: int, shape: Shape, strides: Shape | None, dtype: Any) -> Any:
        """An array over an owner's memory. The offset and strides are in bytes."""

    @abstractmethod
    def upload(self, target: Raw, array: NDArray[Any]) -> None:
        """Copy a host array of the same shape. The array is free for reuse on return."""

    @abstractmethod
    def download(self, source: Raw) -> NDArray[Any]:
        """A row-major copy on the host."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    result = result_for

    def follow(self, recipe: Affine | Flow | Columns) -> Raw:
        """The values of a deferred tensor, in new memory."""
        raise NotImplementedError(f"{type(self).__name__} defers nothing")

    def convert(self, target: Raw, source: Raw) -> None:
        """Between float32 and bfloat16 in one layout, to the nearest and ties to even."""
        values = source.read()
        if source.dtype == kBFloat16:
            target.write().view(np.uint32)[...] = values.astype(np.uint32) << 16
        else:
            bits = values.view(np.uint32)
            rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
            target.write()[...] = self.xp.where(self.xp.isnan(values), 0x7FC0, rounded)

    def widen(self, bf16: Storage) -> Storage:
        source = flat(bf16, kBFloat16)
        wide = empty(self, source.dims, kFloat32)
        self.convert(wide, source)
        return wide.storage

    def _store(self, array: Any, dtype: int, out: Raw | None = None) -> Raw:
        result = self.result(array.shape, dtype, out)
        result.write()[...] = array
        return result

    def _like(self, model: Raw, array: Any) -> Raw:
        result = model.empty_like()
        result.write()[...] = array
        return result

    def _floats(self, x: Raw) -> Any:
        """float16 is only a storage type: arithmetic is in float32."""
        return x.read().astype(np.float32, copy=False)

    def adopt(self, array: Any, dtype: int, strides: Shape | None = None) -> Raw:
        """A copy, row-major unless told otherwise. A scalar becomes a vector of one element."""
        result = empty(self, array.shape or (1,), dtype, strides)
        result.write()[...] = array
        return result

    def evaluate(self, formula: Callable[..., Any], *tensors: Raw, dtype: int | None = None) -> Raw:
        """`formula(xp, *arrays)`, with IEEE results and no warnings.

        The arrays are float32, or, to be exact, float64 if all the tensors hold integers.
        """
        first = tensors[0]
        exact = np.float64 if all(each.dtype == kInt for each in tensors) else np.float32
        with np.errstate(all="ignore"):
            values = formula(self.xp, *(each.read().astype(exact, copy=False) for each in tensors))
            strides = first.strides if values.shape == first.dims else None
            return self.adopt(values, result_type(*tensors) if dtype is None else dtype, strides)


def result_type(*tensors: Raw) -> int:
    """float32 prevails over float16, and both over int32."""
    types = {each.dtype for each in tensors}
    return kFloat32 if kFloat32 in types else kFloat16 if kFloat16 in types else kInt


def with_dtype(x: Raw, dtype: int) -> Raw:
    """Unlike `AsType`, it copies only to convert."""
    return x if x.dtype == dtype else x.AsType(dtype)


def in_step(target: Raw, source: Raw) -> bool:
    """Whether a flat loop may write each element of `target` from the same place in `source`."""
    overlaps = source.storage is target.storage and abs(source.offset - target.offset) < source.size
    return source.is_like(target, target.dtype) and (not overlaps or source.offset == target.offset)
