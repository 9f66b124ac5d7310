# cython: boundscheck=False, wraparound=False, cdivision=True
"""All-reduce between the processes of one host, staged through a few megabytes of shared memory.

The data goes through in chunks of one part per rank. Each rank sums one part of each chunk, in
rank order, and the others copy that sum, so that all get the same bits whatever the chunks are.
"""

from libc.stdint cimport int32_t, uint32_t
from libc.string cimport memcpy

cdef extern from "singa/barrier.h" nogil:
    ctypedef struct singa_barrier:
        pass
    unsigned singa_barrier_arrive(singa_barrier*, unsigned)
    bint singa_barrier_wait(singa_barrier*, unsigned)

ctypedef fused element:
    float
    int32_t


cdef Py_ssize_t part_length(Py_ssize_t ranks) noexcept:
    """In elements: whole cache lines, at most 256 KB, and 4 MB in all for up to 256 ranks."""
    return max(1, min(4096, (4 << 20) // 64 // (ranks * ranks))) * 16


def segment_size(Py_ssize_t ranks):
    return sizeof(singa_barrier) + ranks * ranks * part_length(ranks) * 4


cdef void add(const element* a, const element* b, element* total, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if element is float:
            total[i] = a[i] + b[i]
        else:  # Signed overflow is undefined in C.
            total[i] = <int32_t>(<uint32_t>a[i] + <uint32_t>b[i])


cdef class Reducer:
    """`segment` is `segment_size(size)` bytes of zeros, mapped by all `size` ranks."""

    cdef unsigned char[::1] segment
    cdef Py_ssize_t rank, size, part

    def __init__(self, unsigned char[::1] segment, Py_ssize_t rank, Py_ssize_t size):
        if not (1 < size and 0 <= rank < size and segment.shape[0] >= segment_size(size)):
            raise ValueError(f"rank {rank} of {size} cannot use {segment.shape[0]} bytes")
        self.segment, self.rank, self.size, self.part = segment, rank, size, part_length(size)

    def sum_floats(self, float[::1] data, while_waiting):
        """In place. `while_waiting()` is called every 50 ms of a wait, and may raise."""
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    def sum_ints(self, int32_t[::1] data, while_waiting):
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    cdef void* slot(self, Py_ssize_t writer, Py_ssize_t owner) noexcept nogil:
        """What `writer` gives to `owner`'s part; a rank's slot for itself holds the sum."""
        return &self.segment[sizeof(singa_barrier) + (writer * self.size + owner) * self.part * 4]

    cdef int meet(self, while_waiting) except -1 nogil:
        cdef singa_barrier* barrier = <singa_barrier*>&self.segment[0]
        cdef unsigned ticket = singa_barrier_arrive(barrier, self.size)
        while not singa_barrier_wait(barrier, ticket):
            with gil:
                while_waiting()
        return 0


cdef int all_reduce(Reducer self, element* data, Py_ssize_t left, while_waiting) except -1 nogil:
    cdef Py_ssize_t chunk, part, peer, mine
    cdef element* own
    cdef element* total = <element*>self.slot(self.rank, self.rank)
    cdef const element* so_far
    cdef const element* term
    while left:
        chunk = min(left, self.part * self.size)
        part = (chunk + self.size - 1) // self.size
        for peer in range(self.size):
            if peer != self.rank:
                memcpy(self.slot(self.rank, peer), data + peer * part, 4 * span(chunk, part, peer))
        self.meet(while_waiting)
        own, mine = data + self.rank * part, span(chunk, part, self.rank)
        so_far = own if self.rank == 0 else <element*>self.slot(0, self.rank)
        for peer in range(1, self.size):
            term = own if peer == self.rank else <element*>self.slot(peer, self.rank)
            add(so_far, term, total, mine)
            so_far = total
        self.meet(while_waiting)
        for peer in range(self.size):
            memcpy(data + peer * part, self.slot(peer, peer), 4 * span(chunk, part, peer))
        data += chunk
        left -= chunk
    return 0


cdef inline Py_ssize_t span(Py_ssize_t chunk, Py_ssize_t part, Py_ssize_t owner) noexcept nogil:
    return max(0, min(part, chunk - owner * part))
