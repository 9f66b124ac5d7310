"""The null driver's counters and settings."""

import ctypes
import struct
from contextlib import contextmanager
from itertools import count, takewhile

_FIELDS = (
    # The work that has been queued, in a capture or not.
    "kernels", "convolutions", "products", "copies", "collectives", "graph_launches",
    # How often the host has waited for the GPU, called cudaMalloc, and begun a capture.
    "waits", "mallocs", "captures",
    "graphs",  # Those that have not been destroyed.
    "escaped",  # Work that a capturing thread queued outside its capture.
    "device_bytes", "pinned_bytes",  # Allocated, and not freed.
    "capacity",  # The GPU's bytes. A test may lower it.
    "busy",  # Set it to 1 for a GPU that lags: it reaches no event until the host waits.
)  # fmt: skip


class _State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _FIELDS]


_library = ctypes.CDLL("libcuda.so.1")
_library.null_called.restype = ctypes.c_char_p
_library.null_device_properties.restype = ctypes.c_char_p

DEVICE_PROPERTIES = _library.null_device_properties().decode()
"""In the JSON that cuDNN takes."""
state = _State.in_dll(_library, "null_state")


def counts():
    return {name: getattr(state, name) for name in _FIELDS}


@contextmanager
def watching_the_gil():
    """Gives two sets, filled at the end: the functions called with the GIL, and those without."""
    held, released, watches = set(), set(), ctypes.c_int.in_dll(_library, "null_watches_gil")
    watches.value = 1
    yield held, released
    watches.value = 0
    for with_gil, found in enumerate([released, held]):
        names = (_library.null_called(with_gil, number) for number in count())
        found.update(name.decode() for name in takewhile(lambda n: n is not None, names) if name)


@contextmanager
def cudnns_kernels():
    """Gives a dict, which gets the name and machine code of each that the real cuDNN compiles."""

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def read(elf):
        table, count, of_names = struct.unpack("40xQ12x2H", ctypes.string_at(elf, 64))
        sections = list(struct.iter_unpack("I20x2Q24x", ctypes.string_at(elf + table, 64 * count)))
        for name, start, size in sections:
            name = ctypes.string_at(elf + sections[of_names][1] + name).decode()
            if name.startswith(".text."):
                found[name.removeprefix(".text.")] = ctypes.string_at(elf + start, size)

    found, hook = {}, ctypes.c_void_p.in_dll(_library, "null_on_cubin")
    hook.value = ctypes.cast(read, ctypes.c_void_p).value
    try:
        yield found
    finally:
        hook.value = None
