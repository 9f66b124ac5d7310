"""Devices, streams, graphs and memory."""

import contextlib as _contextlib
import ctypes
import threading as _threading
import weakref as _weakref

from simulated import library
from simulated import memory as _memory

_thread = _threading.local()


class runtime:
    class CUDARuntimeError(RuntimeError):
        pass

    @staticmethod
    def getDeviceCount():
        if library.cuInit(0):
            raise runtime.CUDARuntimeError("cudaErrorInitializationError: initialization error")
        if not library.sim_gpu_count():
            raise runtime.CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return library.sim_gpu_count()

    @staticmethod
    def memGetInfo():
        return _memory.capacity - _memory.used, _memory.capacity


def _check(status):
    if status:
        raise runtime.CUDARuntimeError(
            (library.sim_fault() or library.sim_capture_error()).decode()
        )


class Device:
    compute_capability = "90"

    def __init__(self, device):
        self.id = device

    def use(self):
        library.cuCtxSetCurrent(self.id + 1)

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02x}:00.0"

    @property
    def attributes(self):
        return {"MultiProcessorCount": 3}


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._handle, self._python_calls = ctypes.c_void_p(), []
        if not null:
            _check(library.cuStreamCreateWithPriority(ctypes.byref(self._handle), non_blocking, 0))

    ptr = property(lambda self: self._handle.value or 0)

    def __enter__(self):
        self._outer, _thread.stream = _current_stream(), self
        return self

    def __exit__(self, *error):
        _thread.stream = self._outer

    def is_capturing(self):
        return library.sim_is_capturing(self._handle)

    def begin_capture(self):
        self._python_calls = []
        _check(library.sim_begin_capture(self._handle))

    def end_capture(self):
        graph = Graph()
        graph._handle, graph._python_calls = ctypes.c_void_p(), self._python_calls
        _check(library.sim_end_capture(self._handle, ctypes.byref(graph._handle)))
        return graph

    def _captures(self, call):
        """Whether it has taken this call of no arguments into a graph."""
        status = library.sim_capture_python_call(self._handle, len(self._python_calls))
        _check(max(status, 0))
        if status == 0:
            self._python_calls.append(call)
        return status == 0


_NULL = Stream(null=True)


def _current_stream():
    return getattr(_thread, "stream", _NULL)


def get_current_stream():
    return _current_stream()


class Graph:
    def launch(self, stream=None):
        handles = self._handle, (stream or _current_stream())._handle
        node, call = ctypes.c_size_t(0), ctypes.c_int(0)
        while call.value >= 0:
            _check(library.sim_run_graph(*handles, ctypes.byref(node), ctypes.byref(call)))
            if call.value >= 0:
                self._python_calls[call.value]()


class _Memory:
    def __init__(self, size, pinned=False):
        self.size, self.device_id = size, library.sim_current_gpu()
        self.ptr, self._counted = 0, 0 if pinned else size
        if _memory.used + self._counted > _memory.capacity:
            raise runtime.CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
        if size:
            self.ptr = library.sim_allocate(size, pinned)
            _memory.used += self._counted

    def __del__(self, free=library.sim_free, memory=_memory):
        if self.ptr:
            memory.used -= self._counted
            free(self.ptr)

    def as_buffer(self):
        buffer = (ctypes.c_char * self.size).from_address(self.ptr)
        buffer.mem, buffer.ptr = self, self.ptr
        return buffer


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


Memory = _Memory


class MemoryPool:
    """It hands a block out again as soon as it is free, and frees idle ones when it runs short.

    The default pool keeps nothing, so that the use of freed memory is noticed.
    """

    def __init__(self, allocator=None):
        self._allocator, self._idle = allocator, []

    def malloc(self, size):
        if not size:
            return MemoryPointer(_Memory(0), 0)
        block = next((each for each in self._idle if each.size == size), None)
        if block:
            self._idle.remove(block)
        else:
            try:
                block = self._new_block(size)
            except runtime.CUDARuntimeError:
                self.free_all_blocks()
                try:
                    block = self._new_block(size)
                except runtime.CUDARuntimeError:
                    raise MemoryError(f"Out of memory allocating {size:,} bytes") from None
        return MemoryPointer(_Lent(block, self) if self._allocator else block, 0)

    def _new_block(self, size):
        return self._allocator(size).mem if self._allocator else _Memory(size)

    def free_all_blocks(self):
        self._idle.clear()

    def used_bytes(self):
        return _memory.used


class _Lent:
    def __init__(self, block, pool):
        self._block, self._pool = block, _weakref.ref(pool)
        self.ptr, self.size, self.device_id = block.ptr, block.size, block.device_id

    def __del__(self):
        if pool := self._pool():
            pool._idle.append(self._block)

    as_buffer = _Memory.as_buffer


_DEFAULT_POOL = MemoryPool()


@_contextlib.contextmanager
def using_allocator(allocator):
    outer, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = outer


def alloc(size):
    return (getattr(_thread, "allocator", None) or _DEFAULT_POOL.malloc)(size)


def alloc_pinned_memory(size):
    return _Memory(size, pinned=True).as_buffer()
