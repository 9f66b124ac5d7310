"""A GPU's memory, its one compute stream and its libraries. CuPy runs the plain operations.

Only `synchronize` and `download` make the host wait, and an upload that is far ahead of the GPU.
"""

from __future__ import annotations

import gc
import struct
import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from singa._core import cublas, cudnn, driver
from singa._core.block_cache import BlockCache, for_cupy
from singa._core.storage import recording
from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw
from singa.backend.array import ArrayBackend, bad_index, bad_label
from singa.backend.cuda import out_of_memory
from singa.backend.cuda.kernels import VARIANTS, Kernels, Variant
from singa.backend.cuda.libraries import library_path, load_cupy
from singa.backend.cuda.uploads import Uploader
from singa.backend.settings import Shape
from singa.errors import DeviceError

if TYPE_CHECKING:
    from singa.backend.cuda.capture import Executable, Graph

AMPERE = 80  # The first compute capability with bfloat16 and TF32.
CACHED_BYTES = 32 << 20
"""The most dropped memory that a GPU keeps back from CuPy's pool."""


class CupyBackend(ArrayBackend):
    in_use = False
    """Whether this process has a GPU."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        cupy = load_cupy()
        self._cupy, gpu = cupy, cupy.cuda.Device(device.id())
        gpu.use()
        self.bus_id: str = gpu.pci_bus_id
        self.multiprocessors: int = gpu.attributes["MultiProcessorCount"]
        self.stream = cupy.cuda.get_current_stream()
        self.context = driver.Context(device.id(), self.stream.ptr)
        """Its stream is that one, except during the capture of a graph."""
        self._uncaptured = driver.Context(device.id(), self.stream.ptr)
        """For copies and waits, which would spoil a capture that another thread has begun."""
        allocator = driver.Allocator(self.context, cupy.cuda.alloc, self.allocate_when_short)
        self.allocate = self.block_cache = BlockCache(allocator, CACHED_BYTES)
        self.scratch = allocator.scratch
        if_there_is_room = out_of_memory.guard_allocator(cupy)
        self._uploader = Uploader(self._uncaptured, cupy.cuda, if_there_is_room, self._wait_until)
        self.graphs: WeakSet[Graph] = WeakSet()
        self.executables: WeakSet[Executable] = WeakSet()
        """Also those of released graphs that may still be running."""
        self.wait_for: Callable[[Callable[[], bool]], None] | None = None
        """How to wait for the GPU when it may be stuck in an exchange. The transport sets it."""
        self._held: deque[tuple[driver.Event, Any]] = deque()
        self._forgetting = threading.Lock()
        self._complaint_memory = cupy.cuda.alloc_pinned_memory(16)
        self._complaint = np.frombuffer(self._complaint_memory, np.int64, 2)
        self._complaint[:] = 0
        self.complaint_address: int = self._complaint_memory.ptr
        """Host memory in which a kernel reports bad input."""
        self.odd_attention_shapes: set[tuple[Shape, Shape]] = set()
        """Those of queries and keys, of no round length, for which cuDNN has compiled kernels."""
        self.kernels_for = {each: Kernels(cupy, self.context, each) for each in VARIANTS}
        self.kernels = self.kernels_for[VARIANTS[0]]
        out_of_memory.backends[device.id()] = self
        CupyBackend.in_use = True

    @property
    def xp(self) -> Any:
        """CuPy, which works on whichever GPU is current: from now on, this one."""
        self.context.activate()
        return self._cupy

    @cached_property
    def capture_stream(self) -> Any:
        """The default stream cannot be captured."""
        return self.xp.cuda.Stream(non_blocking=True)

    @cached_property
    def cublas(self) -> cublas.Handle:
        cublas.load(library_path("cublas"))
        return cublas.Handle(self.context, self.allocate)

    @cached_property
    def cudnn(self) -> cudnn.Handle:
        cudnn.load(library_path("cudnn"))
        return cudnn.Handle(self.context, self.scratch)

    @cached_property
    def capability(self) -> int:
        """90 for compute capability 9.0."""
        return int(self.xp.cuda.Device(self.device.id()).compute_capability)

    @property
    def mixed(self) -> bool:
        """Whether products are computed, and images held, in bfloat16."""
        if self.precision != "bf16":
            return False
        if self.capability < AMPERE:
            raise DeviceError(
                f"the precision bf16 needs a GPU of compute capability 8.0 or more, but"
                f" {self.device} has {self.capability / 10}; use tf32 or fp32"
            )
        return True

    def variant_for(self, dims: Shape) -> Variant:
        """Of the kernels that take a pixel's or a row's channels. Matrices stay in float32."""
        return Variant.dividing(dims[1], len(dims) == 4 and self.mixed)

    def allocate_when_short(self, nbytes: int, allocate: Callable[[int], Any] | None = None) -> Any:
        """Give up all memory that can be done without, and try again."""
        if step := recording():
            step.fall_back("the GPU has too little memory for it")
        self._uploader.release()
        self.release_graphs()
        gc.collect()
        self.block_cache.clear()
        try:
            return (allocate or self.xp.cuda.alloc)(nbytes)
        except MemoryError:
            raise out_of_memory.error(self.xp, self.device, nbytes) from None

    def release_graphs(self) -> None:
        """Free the memory of all CUDA graphs. Their steps are recorded again when next taken."""
        for graph in list(self.graphs):
            graph.release()
        self.synchronize()

    def hold(self, memory: object) -> None:
        """Keep it alive until the GPU has done what is queued."""
        self._forget_finished()
        self._held.append((driver.Event(self.context, self.stream.ptr), memory))

    def _forget_finished(self) -> None:
        # Two threads that both saw the first entry finished would drop the second too.
        if self._forgetting.acquire(blocking=False):
            try:
                while self._held and self._held[0][0].query():
                    self._held.popleft()
            finally:
                self._forgetting.release()

    def view(self, owner: Any, offset: int, shape: Shape, strides: Shape | None, dtype: Any) -> Any:
        memory = for_cupy(owner)
        return self.xp.ndarray(shape, dtype, memory + offset if offset else memory, strides)

    def upload(self, target: Raw, array: NDArray[Any]) -> None:
        if step := recording():
            dtype, nbytes = NUMPY_TYPES[target.dtype], target.MemSize()
            make: Any = self.xp.cuda.alloc_pinned_memory if step.capturing else bytearray
            kept = make(nbytes)
            strides = [stride * dtype.itemsize for stride in target.strides]
            np.ndarray(target.dims, dtype, kept, 0, strides)[...] = array
            target.storage.prepare_write()
            step.note_upload(kept, nbytes)
            if step.capturing:  # The graph holds the pinned memory.
                return self.context.upload(target, kept.ptr)
        self._forget_finished()
        self._uploader.upload(target, array)

    def download(self, source: Raw) -> NDArray[Any]:
        array = np.empty(source.dims or (0,), NUMPY_TYPES[source.dtype])
        if source.size:
            source = source.as_row_major()
            source.storage.settle()
            self._wait_out_exchanges()
            self._uncaptured.download(array.reshape(-1).view(np.uint8), source)
            self._forget_finished()
        self.report_errors()
        return array

    def synchronize(self) -> None:
        self._wait_out_exchanges()
        self._uncaptured.synchronize()
        self._forget_finished()
        self.report_errors()

    def launch(self, graph: Any) -> None:
        """Queue a graph that CuPy has captured."""
        self.context.in_turn(graph.launch, self.stream)

    def _wait_out_exchanges(self) -> None:
        if step := recording():
            step.fall_back("it waits for the GPU, or reads a value back")
        if self.wait_for is not None:
            self.wait_for(driver.Event(self.context, self.stream.ptr).query)

    def _wait_until(self, event: driver.Event) -> None:
        if self.wait_for is not None:
            self.wait_for(event.query)
        event.synchronize()

    def report_errors(self) -> None:
        """Raise for a bad label or index that the GPU has found so far."""
        if self._complaint[0]:
            self._wait_out_exchanges()
            self._uncaptured.synchronize()  # Other rows may be about to complain too.
            limit, details = int(self._complaint[0]), self._complaint[1:].tobytes()
            self._complaint[0] = 0
            if limit < 0:  # As labels.cuh packs them.
                raise bad_index(struct.unpack("d", details)[0], -1 - limit)
            label, row = struct.unpack("fi", details)
            raise bad_label(label, row, limit)
