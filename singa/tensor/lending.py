"""Lending a raw tensor's memory to other libraries, by DLPack and the array interfaces."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from singa._core import driver
from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw
from singa._runtime import environment
from singa.backend.cuda.memory import CupyBackend
from singa.device import Device, create_cpu_device, create_cuda_gpu_on
from singa.errors import ArgumentError
from singa.tensor import shared_ranges

CPU, CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's kinds of device.
LEGACY_STREAM, NO_STREAM = 1, -1

NUMPY_HAS_DLPACK_1 = not np.__version__.startswith("2.0.")

_numpy_converts = threading.local()


class SharingError(ArgumentError, BufferError):
    """Memory cannot be shared as was asked. DLPack's consumers expect a BufferError."""


def dlpack_device(device: Device) -> tuple[int, int]:
    return (CUDA, device.id()) if isinstance(device.backend, CupyBackend) else (CPU, 0)


def device_for(what: str, kind: int, number: int) -> Device:
    if kind in (CPU, _PINNED):
        return create_cpu_device()
    if kind not in (CUDA, _MANAGED):
        raise SharingError(f"{what}: DLPack's device {int(kind)} is neither the CPU nor a CUDA GPU")
    if environment.cpu_only():
        raise SharingError(f"{what}: cannot use GPU {number} under SINGA_DEVICE=cpu")
    return create_cuda_gpu_on(number)


def stream_of(backend: CupyBackend) -> int:
    """The compute stream. Both protocols forbid 0, which could mean either default stream."""
    return backend.context.stream or LEGACY_STREAM


@contextmanager
def on_compute_stream(device: Device) -> Iterator[None]:
    """A consumer may call with its own stream current, on which CuPy would do our work."""
    backend = device.backend
    if isinstance(backend, CupyBackend):
        cuda, ours = backend.xp.cuda, backend.context.stream
        if cuda.get_current_stream().ptr != ours:
            with cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, ours))):
                yield
            return
    yield


def view(raw: Raw) -> Any:
    """A NumPy or CuPy array that keeps the memory from returning to its pool."""
    with on_compute_stream(raw.device()):
        array = raw.export()
    start, size = raw.storage.owner.ptr, raw.storage.nbytes
    with shared_ranges.lock:
        known = (storage for _, storage in shared_ranges.overlapping(start, start + size))
        if size and raw.storage not in known:
            shared_ranges.note(start, start + size, raw.storage)
    return array


class Lender:
    """The protocols by which other libraries take a `Tensor` for an array."""

    data: Raw
    _lent: dict[int, Any] | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """A row-major copy. Only `copy=False` shares the memory."""
        raw, own = self.data, NUMPY_TYPES[self.data.dtype]
        if copy is not False:
            return np.asarray(raw.to_array(), dtype)
        if isinstance(raw.backend, CupyBackend) or (dtype is not None and dtype != own):
            raise SharingError(
                f"a {own} Tensor on {raw.device()} cannot become that array without a copy"
            )
        return np.asarray(view(raw))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        raw, device = self.data, self.data.device()
        here = dlpack_device(device)
        kind, number = there = here if dl_device is None else tuple(dl_device)
        if there != here and copy is False:
            raise SharingError(f"__dlpack__: a tensor on {device} needs a copy to reach {there}")
        if stream not in (None, NO_STREAM) and (kind == CPU or operator.index(stream or 0) < 0):
            raise ArgumentError(f"__dlpack__: {stream} is not a stream of the device {there}")
        with on_compute_stream(device):
            if there != here:
                raw = Raw(raw)
                raw.ToDevice(device_for("__dlpack__", kind, number))
            elif copy:
                raw = raw.Clone()
        array, backend = view(raw), raw.backend
        if not isinstance(backend, CupyBackend):
            return array.__dlpack__(**({"max_version": max_version} if NUMPY_HAS_DLPACK_1 else {}))
        # CuPy would order the consumer after whichever stream is current, which need not be ours.
        theirs = stream or LEGACY_STREAM
        if theirs not in (NO_STREAM, stream_of(backend)):
            queued = driver.Event(backend.context, backend.context.stream)
            queued.hold(0 if theirs == LEGACY_STREAM else theirs)
        return array.__dlpack__(stream=NO_STREAM, max_version=max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self.data.device())

    @property
    def __array_struct__(self) -> NoReturn:
        """NumPy tries this, then `__array_interface__`, then `__array__`. Only the last is told
        whether to copy, and programs keep `np.asarray(t)` as a snapshot, so it is sent on there."""
        _numpy_converts.tensor = id(self)
        raise AttributeError("a Tensor has no __array_struct__")

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if vars(_numpy_converts).pop("tensor", None) == id(self):
            raise AttributeError("NumPy converts a Tensor by __array__")
        return self._interface(on_gpu=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(on_gpu=True)

    def _interface(self, on_gpu: bool) -> dict[str, Any]:
        """Version 3 of NumPy's array interface or of CUDA's. Its user holds only this Tensor,
        which `to_type` and the like give other memory, so `_lent` keeps the old alive."""
        raw = self.data
        if isinstance(raw.backend, CupyBackend) != on_gpu:
            name = "__cuda_array_interface__" if on_gpu else "__array_interface__"
            raise AttributeError(f"a tensor on {raw.device()} has no {name}")
        array, dtype = view(raw), NUMPY_TYPES[raw.dtype]
        address = raw.read_address() if raw.size else 0
        self._lent = self._lent or {}
        self._lent[address] = array
        description = {
            "version": 3,
            "shape": array.shape,
            "typestr": dtype.str,
            "descr": [("", dtype.str)],
            "data": (address, False),
            "strides": None
            if raw.is_row_major()
            else tuple(s * dtype.itemsize for s in raw.strides),
        }
        if isinstance(raw.backend, CupyBackend):
            description["stream"] = stream_of(raw.backend)
        return description
