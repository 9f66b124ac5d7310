"""Making tensors, filling them, and moving values between them and NumPy."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from singa._core import lineage
from singa._core.tensor import NUMPY_TYPES, checked_dtype, empty
from singa._core.tensor import Tensor as Raw
from singa.device import Device, create_cpu_device
from singa.ops import checks, indexing
from singa.tensor import history
from singa.tensor.base import Tensor, checked, dtype_for, from_raw_tensor, raw_of

__all__ = [
    "_call_singa_func", "bernoulli", "copy_data_to_from", "copy_from_numpy", "from_dlpack",
    "from_numpy", "from_raw_tensors", "gaussian", "ones", "ones_like", "product", "random",
    "sizeof", "to_host", "to_numpy", "uniform", "zeros", "zeros_like",
]  # fmt: skip


def from_raw_tensors(tt: Iterable[Raw]) -> list[Tensor]:
    return [from_raw_tensor(t) for t in tt]


def _call_singa_func(_singa_func: Callable[..., Raw], *args: Any) -> Tensor:
    """Private in SINGA too, but its users' tests call it."""
    return from_raw_tensor(_singa_func(*args))


def from_numpy(np_array: NDArray[Any], dev: Device | None = None) -> Tensor:
    """A copy: int32 of integers, float16 of float16, float32 of anything else."""
    array = np.asarray(np_array)
    return Tensor(device=dev, dtype=dtype_for(array.dtype), data=array)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of a NumPy, CuPy, PyTorch or other DLPack array.

    What cannot be shared is copied, and converted as by `from_numpy`. With `copy=False` that is an
    error instead, and `copy=True` always copies. The device is the array's, unless one is given.
    """
    from singa.tensor import borrowing  # Most programs never need it.

    return borrowing.take(x, device, copy)


def to_numpy(t: Tensor) -> NDArray[Any]:
    return raw_of("to_numpy", t).to_array()


def to_host(t: Tensor) -> Tensor:
    if history.has_history(t):
        result = t.clone().contiguous()
        result.to_host()
        return result
    result = from_numpy(raw_of("to_host", t).to_array(), create_cpu_device())
    lineage.derive(result, (t,))
    return result


def copy_from_numpy(data: Raw, np_array: ArrayLike) -> None:
    checks.tensors("copy_from_numpy", data)
    data.copy_from_array(np_array)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> None:
    """Copy `size` elements by their row-major positions."""
    what = "copy_data_to_from"
    target, source = raw_of(what, dst), raw_of(what, src)

    def value(old: Tensor) -> Tensor:
        part = src.clone().reshape((src.size(),))[src_offset : src_offset + size]
        part.to_device(dst.device)
        spliced = old.reshape((old.size(),))
        before = [spliced[:dst_offset]] if dst_offset else []
        after = [spliced[dst_offset + size :]] if dst_offset + size < old.size() else []
        return history.twins["_joined"](0, *before, part, *after)

    history.write(
        dst, lambda: indexing.copy_range(what, target, source, size, dst_offset, src_offset),
        value if size else lambda old: old, dst, src,
    )  # fmt: skip


def zeros(shape: Iterable[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device)


def ones(shape: Iterable[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device).set_value(1)


def random(shape: Iterable[int], device: Device | None = None) -> Tensor:
    """Uniform from 0 to 1."""
    return Tensor(shape, device).uniform(0, 1)


def zeros_like(t: Tensor) -> Tensor:
    model = raw_of("zeros_like", t)
    return Tensor(model.dims, model.device(), model.dtype)


def ones_like(t: Tensor) -> Tensor:
    model = raw_of("ones_like", t)
    return Tensor(model.dims, model.device(), model.dtype).set_value(1)


def laid_out_like(model: Raw, dtype: int, values: Raw | None = None) -> Raw:
    """With the model's shape, device and layout. Without `values` to copy, it is left unfilled."""
    result = empty(model.backend, model.dims, dtype, model.strides)
    if values is not None:
        result.CopyData(values)
    return result


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    return checked("gaussian", t).gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    return checked("uniform", t).uniform(low, high)


def bernoulli(p: float, t: Tensor) -> Tensor:
    return checked("bernoulli", t).bernoulli(p)


def product(shape: Iterable[int]) -> int:
    return math.prod(shape)


def sizeof(dtype: int) -> int:
    return NUMPY_TYPES[checked_dtype(dtype)].itemsize
