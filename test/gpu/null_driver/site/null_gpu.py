"""The null driver's counters and settings."""

import ctypes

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


state = _State.in_dll(ctypes.CDLL("libcuda.so.1"), "null_state")


def counts():
    return {name: getattr(state, name) for name in _FIELDS}
