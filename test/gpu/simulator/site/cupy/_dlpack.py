"""Importing this gives the stand-in DLPack.

A capsule is NumPy's, relabelled. Like CuPy's, `from_dlpack` ignores the read-only flag.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

import cupy
from cupy import cuda

_CPU, _CUDA = 1, 2


def _api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


def relabel(capsule, kind, number):
    """Give a capsule another device, and return the one that it had."""
    name = _api("PyCapsule_GetName", ctypes.c_char_p)(capsule)
    managed = _api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)(capsule, name)
    device = (ctypes.c_int32 * 2).from_address(managed + (8 if name == b"dltensor" else 40))
    before, device[:] = tuple(device), (kind, number)
    return before


def _export(self, *, stream=None, max_version=None, dl_device=None, copy=None):
    assert (dl_device, copy) == (None, None), "not simulated"
    cupy._library.sim_record(f"__dlpack__ stream={stream}".encode())
    versioned = max_version and not np.__version__.startswith("2.0.")
    capsule = self._host.__dlpack__(**({"max_version": max_version} if versioned else {}))
    relabel(capsule, _CUDA, self._gpu)
    return capsule


def from_dlpack(array):
    capsule = array
    if hasattr(array, "__dlpack__"):
        capsule = array.__dlpack__(stream=cuda.get_current_stream().ptr or 1, max_version=(1, 0))
    kind, gpu = relabel(capsule, _CPU, 0)
    assert kind == _CUDA
    host = np.from_dlpack(type("Ready", (), {"__dlpack__": lambda *_, **__: capsule})())
    writable = host.__array_interface__ | {"data": (host.ctypes.data, False)}
    return cupy._wrap(np.asarray(SimpleNamespace(__array_interface__=writable, host=host)), gpu)


cupy.from_dlpack = from_dlpack
cupy.ndarray.__dlpack__ = _export
cupy.ndarray.__dlpack_device__ = lambda self: (_CUDA, self._gpu)
cupy.ndarray.strides = property(lambda self: self._host.strides)
cupy.ndarray.data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))
