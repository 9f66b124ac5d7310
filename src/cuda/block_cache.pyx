"""Some of a GPU's dropped memory, kept for the next tensor of the same size.

CuPy's pool splits and merges its blocks under a lock, which takes a fifth of the host's time for a
step. A step asks for the same sizes again and again, so a list for each size serves it faster. Like
the pool, the cache is for the work of one stream.
"""

cimport cython

from singa._core.storage import recording


@cython.final
cdef class Bin:
    """The idle memory for sizes up to `largest`. When full it starts again, so old sizes go."""

    cdef size_t largest, capacity, held
    cdef dict by_size

    def __cinit__(self, size_t largest, size_t capacity):
        self.largest, self.capacity, self.by_size = largest, capacity, {}

    cdef object take(self, nbytes):
        cdef list idle = self.by_size.get(nbytes)
        if not idle:
            return None
        self.held -= <size_t>nbytes
        return idle.pop()

    cdef int put(self, nbytes, memory) except -1:
        while self.held + <size_t>nbytes > self.capacity:
            self.clear()
        cdef list idle = self.by_size.get(nbytes)
        if idle is None:
            idle = self.by_size.setdefault(nbytes, [])
        idle.append(memory)
        self.held += <size_t>nbytes
        return 0

    cdef int clear(self) except -1:
        idle, self.by_size, self.held = self.by_size, {}, 0
        idle.clear()  # Last, since freeing may let other threads run.
        return 0


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Block:
    """The owner of memory that goes back to a bin."""

    cdef readonly object ptr
    cdef object nbytes, memory
    cdef Bin home

    def __dealloc__(self):
        if self.home is not None:
            self.home.put(self.nbytes, self.memory)


def for_cupy(owner):
    """CuPy's own pointer to an owner's memory. Arrays may outlive a block, so it is not reused."""
    if type(owner) is not Block:
        return owner
    (<Block>owner).home = None
    return (<Block>owner).memory


cdef class BlockCache:
    """Called with a number of bytes, it gives their owner. New memory comes from `allocate`.

    It holds at most `capacity` bytes. Small blocks have a sixteenth of that to themselves, since
    they are many, and the large ones would crowd them out.
    """

    cdef object allocate
    cdef Bin small, large

    def __init__(self, allocate, size_t capacity):
        self.allocate = allocate
        self.small = Bin(capacity // 512, capacity // 16)
        self.large = Bin(capacity // 8, capacity - capacity // 16)

    def __call__(self, size_t nbytes):
        cdef size_t rounded = (nbytes + 511) & ~<size_t>511  # As the pool does.
        if rounded > self.large.largest and self.large.held:
            self.large.clear()  # With such tensors the peak of memory matters more than the host.
        # A graph keeps the addresses that it was captured with, so it has a pool of its own.
        if not 0 < rounded <= self.large.largest or recording() is not None:
            return self.allocate(nbytes)
        cdef Bin home = self.small if rounded <= self.small.largest else self.large
        cdef object size = rounded
        memory = home.take(size)
        if memory is None:
            memory = self.allocate(size)
        cdef Block block = Block.__new__(Block)
        block.ptr = memory.ptr
        block.nbytes, block.memory, block.home = size, memory, home
        return block

    def clear(self):
        """Give the idle memory back to the pool."""
        self.small.clear()
        self.large.clear()
