"""Devices and memory."""

import ctypes
from types import SimpleNamespace

from simulated import library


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


class Device:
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


def get_current_stream():
    return SimpleNamespace(ptr=0)


class _Memory:
    def __init__(self, size, pinned):
        self.size, self.device_id = size, library.sim_current_gpu()
        self.ptr = library.sim_allocate(size, pinned) if size else 0
        if self.ptr is None:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")

    def __del__(self, free=library.sim_free):
        if self.ptr:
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


def alloc(size):
    return MemoryPointer(_Memory(size, pinned=False), 0)


def alloc_pinned_memory(size):
    return _Memory(size, pinned=True).as_buffer()
