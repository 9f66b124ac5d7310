"""The transport for host tensors between the ranks of one host."""

import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core import shm
from singa.dist.group import Group
from singa.dist.transport import HostTransport


class SharedMemoryTransport(HostTransport):
    name = "shared memory"

    def __init__(self, group: Group) -> None:
        try:
            segment = _map_segment(group, shm.segment_size(group.size))
        except OSError as error:
            group.fail(f"rank {group.rank} cannot set up shared memory: {error}")
        self._reducer = shm.Reducer(segment, group.rank, group.size)
        super().__init__(group)

    def sum(self, array: NDArray[Any], while_waiting: Callable[[], None]) -> None:
        reduce = self._reducer.sum_floats if array.dtype == np.float32 else self._reducer.sum_ints
        reduce(array, while_waiting)


def _map_segment(group: Group, size: int) -> mmap.mmap:
    """The file exists only between the moments when all have come and all have mapped it."""
    group.gather("opening the shared-memory transport")
    with ExitStack() as cleanup:
        path = None
        if group.rank == 0:
            folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
            created = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="singa-", dir=folder))
            # Written out, so that a full device is an error now and not SIGBUS later.
            created.write(bytes(size))
            created.flush()
            path = created.name
        with open(group.gather("naming the shared memory", path)[0], "r+b") as file:
            segment = mmap.mmap(file.fileno(), size)
        group.gather("mapping the shared memory")
    return segment
