"""Finds CuPy and NVIDIA's libraries, or says what to install."""

from typing import Any

from singa.errors import DeviceError

_EXTRA = "install singa's `cuda12` or `cuda13` extra"


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        raise DeviceError(f"CuPy {cause}; {_EXTRA}") from None
    return cupy


def count_gpus() -> int:
    """At least one; otherwise an error that gives the cause."""
    runtime = load_cupy().cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        forked = "cudaErrorInitializationError" in str(error)
        hint = " (did this process's parent use CUDA before it forked?)" if forked else ""
        raise DeviceError(f"{error}{hint}") from None
    if not count:
        raise DeviceError("CUDA sees no device")
    return count


def library_path(name: str) -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cannot find NVIDIA's {name} library; {_EXTRA}") from error
