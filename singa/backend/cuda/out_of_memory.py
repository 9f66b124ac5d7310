"""What happens when CuPy's pool cannot serve a request, be it for a tensor or for a temporary."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from singa._core import driver
from singa.errors import OutOfMemoryError

Allocate = Callable[[int], Any]

backends: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By their GPUs' ids."""


@cache
def guard_allocator(cupy: Any) -> Allocate:
    """Have all of CuPy's allocations make room when they fail. The result allocates without that.

    CuPy allocates its temporaries deep within its operations, so this is the one place for it.
    """
    plain: Allocate = cupy.cuda.get_allocator()

    def when_short(nbytes: int) -> Any:
        backend = backends.get(cupy.cuda.Device().id)
        return plain(nbytes) if backend is None else backend.allocate_when_short(nbytes, plain)

    with suppress(ValueError):  # The program is within `using_allocator`, and keeps its own.
        cupy.cuda.set_allocator(driver.Allocator(None, plain, when_short))
    return plain


def error(cupy: Any, device: object, nbytes: int) -> OutOfMemoryError:
    free, total = cupy.cuda.runtime.memGetInfo()
    used = cupy.get_default_memory_pool().used_bytes()
    return _ours_and_cupys(cupy)(
        f"{device} is out of memory: a tensor needs {_size(nbytes)}, other tensors"
        f" hold {_size(used)}, and {_size(free)} of {_size(total)} are free."
        " Use a smaller batch."
    )


@cache
def _ours_and_cupys(cupy: Any) -> type[OutOfMemoryError]:
    """A program that also uses CuPy directly may be catching CuPy's class."""
    members = {
        "__module__": OutOfMemoryError.__module__,
        "__init__": BaseException.__init__,
        "__reduce__": lambda self: (OutOfMemoryError, self.args),
    }
    return type("OutOfMemoryError", (OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError), members)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >> 20 else f"{nbytes:,} bytes"
