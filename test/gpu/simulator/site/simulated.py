"""The simulated library, and the record of the calls that it receives."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

BUILD = Path(os.environ["SIMULATOR_BUILD"])

library = ctypes.CDLL(str(BUILD / "libcuda.so.1"))
library.sim_allocate.argtypes = ctypes.c_size_t, ctypes.c_bool
library.sim_free.argtypes = library.cuCtxSetCurrent.argtypes = (ctypes.c_void_p,)
library.sim_allocate.restype = library.sim_load_function.restype = ctypes.c_void_p
library.sim_stop_recording.restype = library.sim_fault.restype = ctypes.c_char_p
library.sim_capture_error.restype = ctypes.c_char_p
library.sim_on_gpu.restype = library.sim_is_capturing.restype = ctypes.c_bool


@contextmanager
def recording():
    """Gives a list that holds, once the block has ended, each call's `name` and details."""
    calls = []
    library.sim_start_recording()
    try:
        yield calls
    finally:
        for name, *details in map(str.split, library.sim_stop_recording().decode().splitlines()):
            pairs = (detail.split("=") for detail in details)
            values = {key: int(value) if value.isdecimal() else value for key, value in pairs}
            calls.append(SimpleNamespace(name=name, **values))
