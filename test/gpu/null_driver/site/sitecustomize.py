"""Loads the stand-ins before anything can find NVIDIA's libraries, and gives CuPy their runtime.

CuPy takes the CUDA runtime's functions from a table in cuda-bindings, which has NVIDIA's runtime
linked in. That one needs a real driver, so the table is pointed at the null driver instead.
"""

import ctypes
import os
from pathlib import Path

from cuda.bindings import cyruntime

_null = ctypes.CDLL("libcuda.so.1")
for _library in Path(os.environ["NULL_DRIVER_BUILD"]).glob("lib*.so.*"):
    ctypes.CDLL(str(_library))

_point = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
for _name, _capsule in cyruntime.__pyx_capi__.items():
    if _name.startswith("cuda"):
        _point(_capsule, getattr(_null, _name, _null.null_missing))
