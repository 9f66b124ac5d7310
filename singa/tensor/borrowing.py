"""Tensors over other libraries' memory. NumPy and CuPy open the DLPack capsules."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from singa._core.tensor import (
    NUMPY_TYPES,
    borrowed,
    channels_last,
    empty,
    flat,
    from_array,
    row_major,
)
from singa._core.tensor import Tensor as Raw
from singa.backend.cuda.memory import CupyBackend
from singa.backend.settings import Shape
from singa.device import Device
from singa.errors import ArgumentError
from singa.tensor import lending, shared_ranges
from singa.tensor.base import Tensor, dtype_for, from_raw_tensor, int32
from singa.tensor.lending import SharingError

_GPU_ALIGNMENT = 16


class _NeedsCopy(Exception):
    """Says why."""


class _Ready:
    """NumPy takes no bare capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def take(x: Any, device: Device | None, copy: bool | None) -> Tensor:
    """`tensor.from_dlpack`."""
    if device is not None and not isinstance(device, Device):
        raise ArgumentError(f"from_dlpack: {device!r} is not a device; get one from singa.device")
    home = _home_of(x)
    device = device or home
    if lending.dlpack_device(device) == lending.dlpack_device(home):
        home = device
    elif copy is False:
        raise SharingError(f"from_dlpack: copy=False, but the array is on {home}, not on {device}")
    with lending.on_compute_stream(home):
        if isinstance(x, Tensor):
            raw = x.data.Clone() if copy else Raw(x.data)
        else:
            raw = _share_or_copy(x, home, copy)
        raw.ToDevice(device)
    return from_raw_tensor(raw)


def _home_of(x: Any) -> Device:
    if isinstance(x, Tensor):
        return x.device
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise ArgumentError(
            f"from_dlpack: a {type(x).__name__} has no __dlpack__; pass the array itself, or"
            " convert it with numpy.asarray or cupy.asarray"
        )
    return lending.device_for("from_dlpack", *x.__dlpack_device__())


def _share_or_copy(x: Any, home: Device, copy: bool | None) -> Raw:
    array, writable = (x, x.flags.writeable) if isinstance(x, np.ndarray) else _open(x, home)
    if array.dtype.kind not in "biuf":
        dtype = getattr(x, "dtype", array.dtype)  # As its own library names it.
        raise SharingError(
            f"from_dlpack: a tensor cannot hold {dtype} values; convert it to float32 first"
        )
    if not copy:
        try:
            return _share(array, writable, home)
        except _NeedsCopy as reason:
            if copy is False:
                raise SharingError(f"from_dlpack: copy=False, but the array {reason}") from None
    if isinstance(array, np.ndarray):
        return from_array(array, home, dtype_for(array.dtype))
    return _copy_on(home, array)


def _open(x: Any, home: Device) -> tuple[Any, bool]:
    """A NumPy or CuPy array over x's memory, ready on our stream, and whether it may be written."""
    backend = home.backend
    on_gpu = isinstance(backend, CupyBackend)
    stream = {"stream": lending.stream_of(backend)} if isinstance(backend, CupyBackend) else {}
    version = {"max_version": (1, 0)} if on_gpu or lending.NUMPY_HAS_DLPACK_1 else {}
    try:
        capsule = x.__dlpack__(**stream, **version)
    except TypeError:  # It predates DLPack 1.
        capsule = x.__dlpack__(**stream)
    writable = not _is_read_only(capsule)
    try:
        return backend.xp.from_dlpack(capsule if on_gpu else _Ready(capsule)), writable
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise SharingError(
            f"from_dlpack: cannot read an array of {getattr(x, 'dtype', 'this type')} ({error});"
            " convert it to float32 first"
        ) from error


def _is_read_only(capsule: Any) -> bool:
    """CuPy ignores this flag, and NumPy makes it up for some arrays that lack it."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    try:
        managed = pointer_of(capsule, b"dltensor_versioned")
    except ValueError:  # The older kind of capsule, which is only for writable memory.
        return False
    flags = managed + 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # After a version and two pointers.
    return bool(ctypes.c_uint64.from_address(flags).value & 1)


def _share(array: Any, writable: bool, home: Device) -> Raw:
    if array.dtype not in NUMPY_TYPES:
        raise _NeedsCopy(f"is {array.dtype}, not float32, float16 or int32")
    dims, dtype, item = array.shape or (1,), NUMPY_TYPES.index(array.dtype), array.dtype.itemsize
    if not array.size:
        return empty(home.backend, dims, dtype)
    if not writable:
        raise _NeedsCopy("is read-only")
    strides = _dense_strides(dims, array.strides or (item,), item)
    start, end = _extent(array)
    if start % item:
        raise _NeedsCopy(f"is not aligned to its elements of {item} bytes")
    with shared_ranges.lock:
        known = shared_ranges.overlapping(start, end)
        storage = known[0][1] if known else _borrow(_whole(array), home, dtype).storage
    if known and not (known[0][0].start <= start and end <= known[0][0].end):
        raise _NeedsCopy("overlaps memory that another tensor shares, without lying within it")
    if storage.backend is not home.backend or (start - storage.owner.ptr) % item:
        raise _NeedsCopy("is memory that another tensor shares in another way")
    return flat(storage, dtype).window((start - storage.owner.ptr) // item, dims, strides)


def _dense_strides(dims: Shape, byte_strides: Shape, item: int) -> Shape:
    """In elements. Axes of length 1 have no say, and get the strides that our kernels expect."""
    axes = [(s, n) for s, n in zip(byte_strides, dims, strict=True) if n != 1]
    size = 1
    for stride, length in sorted(axes):
        if stride != size * item:
            raise _NeedsCopy(f"is not dense: its shape is {dims} and its strides {byte_strides}")
        size *= length
    for usual in row_major(dims), channels_last(dims):
        if [(s * item, n) for s, n in zip(usual, dims, strict=True) if n != 1] == axes:
            return usual
    return tuple(size if n == 1 else s // item for s, n in zip(byte_strides, dims, strict=True))


def _extent(dense: Any) -> tuple[int, int]:
    start = dense.ctypes.data if isinstance(dense, np.ndarray) else dense.data.ptr
    return start, start + dense.size * dense.dtype.itemsize


def _whole(array: Any) -> Any:
    """The array of which this is a slice, so that its other slices can share one storage."""
    base = array.base if isinstance(array, np.ndarray) else None
    if isinstance(base, np.ndarray) and base.flags.forc and base.dtype == array.dtype:
        (first, last), (start, end) = _extent(base), _extent(array)
        if first <= start and end <= last and not shared_ranges.overlapping(first, last):
            return base
    return array


class _HostMemory(np.ndarray[Any, Any]):
    """Bytes that can own a storage."""

    @property
    def ptr(self) -> int:
        return self.ctypes.data


def _borrow(array: Any, home: Device, dtype: int) -> Raw:
    """A vector over all of a dense array, which it keeps alive."""
    backend, (start, end) = home.backend, _extent(array)
    owner: Any
    if isinstance(backend, CupyBackend):
        # Kernels take a storage's start to be aligned. No tensor reaches the bytes in front.
        first, cuda = start - start % _GPU_ALIGNMENT, backend.xp.cuda
        owner = cuda.MemoryPointer(cuda.UnownedMemory(first, end - first, array, home.id()), 0)
    else:
        octets = {"version": 3, "shape": (end - start,), "typestr": "|u1", "data": (start, False)}
        holder = SimpleNamespace(__array_interface__=octets, array=array)
        owner = np.asarray(holder).view(_HostMemory)
    vector = borrowed(backend, owner, ((end - owner.ptr) // array.dtype.itemsize,), dtype, (1,))
    shared_ranges.note(start, end, vector.storage)
    return vector


def _copy_on(gpu: Device, array: Any) -> Raw:
    result = empty(gpu.backend, array.shape or (1,), dtype_for(array.dtype))
    if result.size and result.dtype == int32 and not np.can_cast(array.dtype, np.int32):
        low, high = int(array.min()), int(array.max())
        if not -(2**31) <= low <= high < 2**31:
            raise ArgumentError(f"from_dlpack: values from {low} to {high} are not int32")
    result.write()[...] = array
    return result
