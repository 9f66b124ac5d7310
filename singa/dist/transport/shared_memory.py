"""The wire between the ranks of one host."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from singa._core import shm
from singa._runtime import cores
from singa.dist.control.group import Group
from singa.dist.control.waiting import program_waits
from singa.dist.transport.host import Array, Check, Wire


class SharedMemory(Wire):
    """Among `members`, the ranks of this host. All ranks of the group open theirs together."""

    name = "shared memory"
    head_start = 0.1  # A core does this work, so a thread beside the program only interrupts it.

    def __init__(self, group: Group, members: Sequence[int]) -> None:
        self.rank, size = members.index(group.rank), len(members)
        memory = _map(group, members[0], shm.segment_size(size))
        self._segment = shm.Segment(memory, self.rank, size, _idle()) if size > 1 else None

    def sum(self, values: Array, check: Check) -> None:
        if self._segment:
            self._segment.sum(as_numbers(values), check)

    def scatter_sum(self, rows: Array, own: Array, rank: int, check: Check) -> None:
        assert self._segment
        self._segment.scatter_sum(as_numbers(rows), as_numbers(own), check)

    def share(self, rows: Array, rank: int, check: Check) -> None:
        if self._segment:
            self._segment.share(rows.view(np.uint8), check)

    def broadcast(self, values: Array, root: int, rank: int, check: Check) -> None:
        if self._segment:
            self._segment.broadcast(values.reshape(-1).view(np.uint8), root, check)


def as_numbers(values: Array) -> Array:
    """Neither Cython nor MPI knows float16."""
    return values.view(np.uint16) if values.dtype == np.float16 else values


def open_board(group: Group) -> shm.Board:
    return shm.Board(_map(group, 0, shm.board_size(group.size)), group.rank, group.size, _idle())


def _idle() -> bytearray:
    """A waiting program has no use for its core, unless it shares that with another rank."""
    return bytearray(1) if cores.crowded else program_waits


def _map(group: Group, creator: int, size: int) -> mmap.mmap:
    """The file exists only between the moments when all have come and all have mapped it."""
    group.gather("opening the shared-memory transport")
    try:
        with ExitStack() as cleanup:
            path = None
            if group.rank == creator:
                folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
                created = cleanup.enter_context(
                    tempfile.NamedTemporaryFile(prefix="singa-", dir=folder)
                )
                # Written out, so that a full device is an error now and not SIGBUS later.
                created.write(bytes(size))
                created.flush()
                path = created.name
            with open(group.gather("naming the shared memory", path)[creator], "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            group.gather("mapping the shared memory")
    except OSError as error:
        group.fail(f"rank {group.rank} cannot set up shared memory: {error}")
    return memory
