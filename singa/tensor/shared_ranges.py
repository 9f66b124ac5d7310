"""The ranges of memory that tensors share with other libraries.

The gate and the back ends' checks for overlap go by storage, so memory that comes in must find
the storage that already stands for it. CUDA gives the host and all GPUs one address space.
"""

import threading
import weakref
from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from singa._core.storage import Storage


class Range(NamedTuple):
    start: int
    end: int
    storage: weakref.ref[Storage]


_FEWEST_TO_SWEEP = 64

lock = threading.RLock()
_ranges: list[Range] = []  # In order, and disjoint.
_sweep_at = _FEWEST_TO_SWEEP


def overlapping(start: int, end: int) -> list[tuple[Range, Storage]]:
    """Those that are still in use."""
    with lock:
        ranges = _ranges[_span(start, end)]
    return [(each, storage) for each in ranges if (storage := each.storage()) is not None]


def note(start: int, end: int, storage: Storage) -> None:
    """In place of any that it overlaps."""
    global _sweep_at
    with lock:
        _ranges[_span(start, end)] = [Range(start, end, weakref.ref(storage))]
        if len(_ranges) > _sweep_at:
            _ranges[:] = [each for each in _ranges if each.storage() is not None]
            _sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(_ranges))


def _span(start: int, end: int) -> slice:
    first = bisect_left(_ranges, start + 1, key=attrgetter("end"))
    return slice(first, bisect_left(_ranges, end, first, key=attrgetter("start")))
