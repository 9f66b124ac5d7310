# cython: boundscheck=False, wraparound=False, cdivision=True
"""Collectives between the processes of one host, staged through a few megabytes of shared memory.

The data goes through in chunks of one part per rank. Each rank sums one part of each chunk, in
rank order, and the others copy that sum, so that all get the same bits whatever the chunks are.
"""

from libc.stdint cimport int32_t, uint16_t, uint32_t
from libc.string cimport memcpy

cdef extern from "singa/barrier.h" nogil:
    ctypedef struct singa_barrier:
        pass
    unsigned singa_barrier_arrive(singa_barrier*, unsigned)
    bint singa_barrier_wait(singa_barrier*, unsigned)

cdef extern from "singa/half.h" nogil:
    void singa_sum_halves(const uint16_t*, size_t, size_t, uint16_t*, size_t)

ctypedef fused element:
    float
    int32_t
    uint16_t  # float16


cdef Py_ssize_t part_bytes(Py_ssize_t ranks) noexcept:
    """Whole cache lines, at most 256 KB, and 4 MB in all for up to 256 ranks."""
    return max(1, min(4096, (4 << 20) // 64 // (ranks * ranks))) * 64


def segment_size(Py_ssize_t ranks):
    return sizeof(singa_barrier) + ranks * ranks * part_bytes(ranks)


cdef void add(const element* a, const element* b, element* total, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if element is float:
            total[i] = a[i] + b[i]
        else:  # Signed overflow is undefined in C.
            total[i] = <element>(<uint32_t>a[i] + <uint32_t>b[i])


cdef class Segment:
    """`memory` is `segment_size(size)` bytes of zeros, mapped by all `size` ranks.

    The collectives work in place. They call `while_waiting()`, which may raise, every 50 ms of
    a wait.
    """

    cdef unsigned char[::1] memory
    cdef Py_ssize_t rank, size, part

    def __init__(self, unsigned char[::1] memory, Py_ssize_t rank, Py_ssize_t size):
        if not (1 < size and 0 <= rank < size and memory.shape[0] >= segment_size(size)):
            raise ValueError(f"rank {rank} of {size} cannot use {memory.shape[0]} bytes")
        self.memory, self.rank, self.size, self.part = memory, rank, size, part_bytes(size)

    def sum_floats(self, float[::1] data, while_waiting):
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    def sum_ints(self, int32_t[::1] data, while_waiting):
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    def sum_halves(self, uint16_t[::1] data, while_waiting):
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    def broadcast(self, unsigned char[::1] data, Py_ssize_t root, while_waiting):
        cdef Py_ssize_t at = 0, chunk
        with nogil:
            self.meet(while_waiting)  # The others may still be reading the last sum.
            while at < data.shape[0]:
                chunk = min(data.shape[0] - at, self.part * self.size)
                if self.rank == root:
                    memcpy(self.slot(0, 0), &data[at], chunk)
                self.meet(while_waiting)
                if self.rank != root:
                    memcpy(&data[at], self.slot(0, 0), chunk)
                self.meet(while_waiting)
                at += chunk

    cdef void* slot(self, Py_ssize_t writer, Py_ssize_t owner) noexcept nogil:
        """What `writer` gives to `owner`'s part; a rank's slot for itself holds the sum."""
        return &self.memory[sizeof(singa_barrier) + (writer * self.size + owner) * self.part]

    cdef int meet(self, while_waiting) except -1 nogil:
        cdef singa_barrier* barrier = <singa_barrier*>&self.memory[0]
        cdef unsigned ticket = singa_barrier_arrive(barrier, self.size)
        while not singa_barrier_wait(barrier, ticket):
            with gil:
                while_waiting()
        return 0


cdef void sum_part(Segment self, const element* own, Py_ssize_t n) noexcept nogil:
    cdef element* total = <element*>self.slot(self.rank, self.rank)
    cdef const element* so_far = <element*>self.slot(0, self.rank)
    cdef const element* term
    cdef Py_ssize_t peer
    if element is uint16_t:
        memcpy(total, own, n * sizeof(element))
        singa_sum_halves(so_far, self.size, self.size * self.part // sizeof(element), total, n)
    else:
        so_far = own if self.rank == 0 else so_far
        for peer in range(1, self.size):
            term = own if peer == self.rank else <element*>self.slot(peer, self.rank)
            add(so_far, term, total, n)
            so_far = total


cdef void sum_in_both(Segment self, element* own, Py_ssize_t n) noexcept nogil:
    """Of two ranks, each can return its sum in the cache lines that brought the other's term."""
    cdef element* theirs = <element*>self.slot(1 - self.rank, self.rank)
    cdef element total
    cdef Py_ssize_t i
    for i in range(n):
        total = own[i] + theirs[i]
        own[i] = total
        theirs[i] = total


cdef int all_reduce(Segment self, element* data, Py_ssize_t left, while_waiting) except -1 nogil:
    cdef Py_ssize_t chunk, part, peer, item = sizeof(element)
    cdef bint in_both = False
    if element is float:
        in_both = self.size == 2
    while left:
        chunk = min(left, self.part // item * self.size)
        part = (chunk + self.size - 1) // self.size
        for peer in range(self.size):
            if peer != self.rank:
                memcpy(
                    self.slot(self.rank, peer), data + peer * part, item * span(chunk, part, peer))
        self.meet(while_waiting)
        if in_both:
            sum_in_both(self, data + self.rank * part, span(chunk, part, self.rank))
        else:
            sum_part(self, data + self.rank * part, span(chunk, part, self.rank))
        self.meet(while_waiting)
        for peer in range(self.size):
            if not (in_both and peer == self.rank):
                memcpy(
                    data + peer * part, self.slot(self.rank if in_both else peer, peer),
                    item * span(chunk, part, peer))
        data += chunk
        left -= chunk
    return 0


cdef inline Py_ssize_t span(Py_ssize_t chunk, Py_ssize_t part, Py_ssize_t owner) noexcept nogil:
    return max(0, min(part, chunk - owner * part))
