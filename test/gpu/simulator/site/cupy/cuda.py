"""Devices, streams, graphs and memory."""

import collections as _collections
import contextlib as _contextlib
import ctypes
import threading as _threading
import weakref as _weakref

from simulated import library

from singa.backend.cuda import memory as _gpu

_gpu.CACHED_BYTES = 0  # Like the default pool here, so that the use of freed memory is noticed.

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


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id

    def _as_buffer(self):
        buffer = (ctypes.c_char * self.size).from_address(self.ptr)
        buffer.mem, buffer.ptr = self, self.ptr
        return buffer


class Memory(UnownedMemory):
    def __init__(self, size, pinned=False):
        ptr = library.sim_allocate(size, pinned) if size else 0
        super().__init__(ptr, size, None, library.sim_current_gpu())

    def __del__(self, free=library.sim_free):
        if self.ptr:
            free(self.ptr)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


def _new_memory(size):
    """The default pool keeps nothing, so that the use of freed memory is noticed."""
    return MemoryPointer(Memory(size), 0)


class MemoryPool:
    """It hands a block out again as soon as it is free."""

    def __init__(self, allocator=None):
        self._allocator, self._idle = allocator, _collections.defaultdict(list)

    def malloc(self, size):
        if not size:
            return _new_memory(0)
        idle = self._idle[size]
        block = idle.pop() if idle else self._allocator(size)
        lent = UnownedMemory(block.ptr, size, block, block.mem.device_id)
        _weakref.finalize(lent, idle.append, block)
        return MemoryPointer(lent, 0)

    def free_all_blocks(self):
        self._idle.clear()


_allocator = _new_memory


def get_allocator():
    return getattr(_thread, "allocator", None) or _allocator


def set_allocator(allocator):
    global _allocator
    _allocator = allocator


@_contextlib.contextmanager
def using_allocator(allocator):
    outer, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = outer


def alloc(size):
    return get_allocator()(size)


def alloc_pinned_memory(size):
    return Memory(size, pinned=True)._as_buffer()
