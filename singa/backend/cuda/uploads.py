"""Copies from the host to a GPU, through a bounded amount of pinned memory.

A copy from any other memory may make the host wait for the stream. A large upload crosses the bus
on a stream of its own, while the GPU computes. It cannot go straight to its tensor, whose memory
the queued kernels may still be using, so it lands in a buffer that the compute stream copies from.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa._core.driver import Context, Event
from singa._core.tensor import NUMPY_TYPES
from singa._core.tensor import Tensor as Raw

BLOCK_BYTES = 4 << 20
MOST_PINNED_BYTES = 256 << 20
"""With this much on its way, an upload waits for the oldest block."""
OVERLAPPED_BYTES = range(256 << 10, MOST_PINNED_BYTES + 1)
"""A smaller copy takes less time than its events, and a larger one too much of the GPU's memory."""
_ALIGNMENT = 256


@dataclass
class _Block:
    pinned: Any
    used: int = 0
    copied: Event | None = None
    """Once the GPU has reached this, the block may be filled again."""


class Uploader:
    def __init__(
        self,
        compute: Context,
        cuda: Any,
        allocate: Callable[[int], Any],
        wait: Callable[[Event], None],
    ) -> None:
        """`cuda` is CuPy's module, and `wait` blocks the host until the GPU reaches an event."""
        self._compute, self._cuda, self._wait = compute, cuda, wait
        self._allocate = allocate
        self._lock = threading.Lock()
        self._blocks: deque[_Block] = deque()  # The oldest is first.
        self._landing: Any = None
        self._landing_bytes = 0
        self._landing_read: Event

    @cached_property
    def _beside(self) -> Context:
        return self._compute.beside()

    def upload(self, target: Raw, array: NDArray[Any]) -> None:
        """Queue a copy of an array of the target's shape, which is free for reuse on return."""
        address, dtype, compute = target.write_address(), NUMPY_TYPES[target.dtype], self._compute
        axes = sorted(range(array.ndim), key=target.strides.__getitem__, reverse=True)
        with self._lock:
            landing, done = self._landing_for(target.MemSize()), 0
            for piece in _pieces(array.transpose(axes), BLOCK_BYTES // dtype.itemsize):
                nbytes = piece.size * dtype.itemsize
                block = self._block_with_room(nbytes)
                np.ndarray(piece.shape, dtype, block.pinned, block.used)[...] = piece
                source = block.pinned.ptr + block.used
                block.used += nbytes + -nbytes % _ALIGNMENT
                if landing is None:
                    compute.copy_from_host(address + done, source, nbytes)
                    block.copied = Event(compute, compute.stream)
                else:
                    self._beside.copy_from_host(landing.ptr + done, source, nbytes)
                    Event(self._beside, self._beside.stream).hold(compute.stream)
                    compute.copy_on_device(address + done, landing.ptr + done, nbytes)
                    block.copied = self._landing_read = Event(compute, compute.stream)
                done += nbytes

    def release(self) -> None:
        """Give back the GPU's memory. The compute stream is the last to use it, as pools expect."""
        with self._lock:
            self._landing, self._landing_bytes = None, 0

    def _landing_for(self, nbytes: int) -> Any:
        """The buffer, ready for the other stream to write, or None for a direct copy."""
        if nbytes not in OVERLAPPED_BYTES:
            return None
        if nbytes > self._landing_bytes:
            self._landing, self._landing_bytes = None, 0
            self._compute.activate()
            try:
                landing = self._allocate(nbytes)
            except MemoryError:
                return None
            # The pool may have taken it back from a kernel that has yet to run.
            self._landing_read = Event(self._compute, self._compute.stream)
            self._landing, self._landing_bytes = landing, nbytes
        self._landing_read.hold(self._beside.stream)
        return self._landing

    def _block_with_room(self, nbytes: int) -> _Block:
        blocks = self._blocks
        if blocks and blocks[-1].used + nbytes <= BLOCK_BYTES:
            return blocks[-1]
        unread = blocks[0].copied if blocks and not _is_free(blocks[0]) else None
        if not blocks or (unread and len(blocks) * BLOCK_BYTES < MOST_PINNED_BYTES):
            self._compute.activate()
            blocks.append(_Block(self._cuda.alloc_pinned_memory(BLOCK_BYTES)))
        else:
            if unread:
                self._wait(unread)
            blocks[0].used = 0
            blocks.rotate(-1)
        return blocks[-1]


def _is_free(block: _Block) -> bool:
    return block.copied is None or block.copied.query()


def _pieces(array: NDArray[Any], most: int) -> Iterator[NDArray[Any]]:
    """Views of at most this many elements each, which cover it in row-major order."""
    if array.size <= most:
        yield array
    elif rows := most // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from _pieces(row, most)
