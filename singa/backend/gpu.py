"""A GPU's memory and its one compute stream, through CuPy, which also runs the plain operations.

Only `synchronize` and `download` make the host wait.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from singa._core import driver
from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend, bad_label
from singa.backend.settings import Shape

if TYPE_CHECKING:
    from singa.device import Device


class CupyBackend(ArrayBackend):
    def __init__(self, device: Device, cupy: Any) -> None:
        super().__init__(device)
        self._cupy, gpu = cupy, cupy.cuda.Device(device.id())
        gpu.use()
        self.bus_id: str = gpu.pci_bus_id
        self.multiprocessors: int = gpu.attributes["MultiProcessorCount"]
        self.context = driver.Context(device.id(), cupy.cuda.get_current_stream().ptr)
        self.wait_for: Callable[[Callable[[], bool]], None] | None = None
        """How to wait for the GPU when it may be stuck in an exchange. The transport sets it."""
        self._uploads: deque[tuple[driver.Event, Any]] = deque()
        self._complaint_memory = cupy.cuda.alloc_pinned_memory(16)
        self._complaint = np.frombuffer(self._complaint_memory, np.int64, 2)
        self._complaint[:] = 0

    @property
    def xp(self) -> Any:
        """CuPy, which works on whichever GPU is current: from now on, this one."""
        self.context.activate()
        return self._cupy

    def allocate(self, nbytes: int) -> Any:
        return self.xp.cuda.alloc(nbytes)

    def view(self, owner: Any, offset: int, shape: Shape, strides: Shape | None, dtype: Any) -> Any:
        return self.xp.ndarray(shape, dtype, owner + offset if offset else owner, strides)

    def upload(self, target: Raw, array: NDArray[Any]) -> None:
        """Through pinned memory, since a copy from any other may wait for the stream."""
        while self._uploads and self._uploads[0][0].query():
            self._uploads.popleft()
        dtype = NUMPY_TYPES[target.dtype]
        pinned = self.xp.cuda.alloc_pinned_memory(target.MemSize())
        strides = [stride * dtype.itemsize for stride in target.strides]
        np.ndarray(target.dims, dtype, pinned, 0, strides)[...] = array
        self.context.upload(target, pinned.ptr)
        self._uploads.append((driver.Event(self.context, self.context.stream), pinned))

    def download(self, source: Raw) -> NDArray[Any]:
        array = np.empty(source.dims or (0,), NUMPY_TYPES[source.dtype])
        if source.size:
            source = source.as_row_major()
            source.storage.settle()
            self._wait_out_exchanges()
            self.context.download(array.reshape(-1).view(np.uint8), source)
        self._raise_complaint()
        return array

    def synchronize(self) -> None:
        self._wait_out_exchanges()
        self.context.synchronize()
        self._raise_complaint()

    def _wait_out_exchanges(self) -> None:
        if self.wait_for is not None:
            self.wait_for(driver.Event(self.context, self.context.stream).query)

    def _raise_complaint(self) -> None:
        """Checking labels on the host would cost a wait, so a bad one is reported late."""
        if self._complaint[0]:
            self._wait_out_exchanges()
            self.context.synchronize()  # Other rows may be about to complain too.
            classes, label, row = struct.unpack("qfi", self._complaint.tobytes())
            self._complaint[0] = 0
            raise bad_label(label, row, classes)
