# cython: boundscheck=False, wraparound=False, cdivision=True
"""Collectives between the processes of one host, staged through a few megabytes of shared memory.

The data goes through in chunks of one part per rank. Each rank sums one part of each chunk, in
rank order, and the others copy that sum, so that all get the same bits whatever the chunks are.
"""

from libc.stdint cimport int32_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from singa._core.tensor cimport FLOAT32, Tensor

cdef extern from "singa/barrier.h" nogil:
    ctypedef struct singa_barrier:
        pass
    unsigned singa_barrier_arrive(singa_barrier*, unsigned)
    bint singa_barrier_spin(singa_barrier*, unsigned)
    bint singa_barrier_wait(singa_barrier*, unsigned, const unsigned char*)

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
    a wait. While the byte in `idle` is set, a wait may keep its core.
    """

    cdef unsigned char[::1] memory, idle
    cdef Py_ssize_t rank, size, part

    def __init__(self, unsigned char[::1] memory, Py_ssize_t rank, Py_ssize_t size, idle):
        if not (1 < size and 0 <= rank < size and memory.shape[0] >= segment_size(size)):
            raise ValueError(f"rank {rank} of {size} cannot use {memory.shape[0]} bytes")
        self.memory, self.rank, self.size, self.part = memory, rank, size, part_bytes(size)
        self.idle = idle

    def sum(self, element[::1] data, while_waiting):
        with nogil:
            all_reduce(self, &data[0], data.shape[0], while_waiting)

    # Writing to cache lines that another core has just read costs as much as reading what it has
    # written. So in these two, a rank writes each chunk where it read the last one.

    def scatter_sum(self, element[:, ::1] rows, element[::1] own, while_waiting):
        cdef Py_ssize_t at = 0, n, peer, item = sizeof(element)
        cdef bint swapped = False
        with nogil:
            self.meet(while_waiting)  # The others may still be reading the last sum.
            while at < own.shape[0]:
                n = min(own.shape[0] - at, self.part // item)
                for peer in range(self.size):
                    if peer != self.rank:
                        memcpy(self.slot(self.rank, peer, swapped), &rows[peer, at], n * item)
                self.meet(while_waiting)
                sum_part(self, &rows[self.rank, at], &own[at], n, swapped)
                at, swapped = at + n, not swapped
            self.meet(while_waiting)

    def share(self, unsigned char[:, ::1] rows, while_waiting):
        cdef Py_ssize_t at = 0, turn = 0, n, peer
        with nogil:
            self.meet(while_waiting)
            while at < rows.shape[1]:
                n = min(rows.shape[1] - at, self.part * self.size)
                memcpy(self.slot((self.rank + turn) % self.size, 0), &rows[self.rank, at], n)
                self.meet(while_waiting)
                for peer in range(self.size):
                    if peer != self.rank:
                        memcpy(&rows[peer, at], self.slot((peer + turn) % self.size, 0), n)
                self.meet(while_waiting)
                at, turn = at + n, turn + 1

    def broadcast(self, unsigned char[::1] data, Py_ssize_t root, while_waiting):
        cdef Py_ssize_t at = 0, chunk
        with nogil:
            self.meet(while_waiting)
            while at < data.shape[0]:
                chunk = min(data.shape[0] - at, self.part * self.size)
                if self.rank == root:
                    memcpy(self.slot(0, 0), &data[at], chunk)
                self.meet(while_waiting)
                if self.rank != root:
                    memcpy(&data[at], self.slot(0, 0), chunk)
                self.meet(while_waiting)
                at += chunk

    cdef void* slot(self, Py_ssize_t writer, Py_ssize_t owner, bint swapped=False) noexcept nogil:
        """What `writer` gives to `owner`'s part; a rank's slot for itself holds the sum."""
        if swapped:
            writer, owner = owner, writer
        return &self.memory[sizeof(singa_barrier) + (writer * self.size + owner) * self.part]

    cdef int meet(self, while_waiting) except -1 nogil:
        cdef singa_barrier* barrier = <singa_barrier*>&self.memory[0]
        cdef unsigned ticket = singa_barrier_arrive(barrier, self.size)
        while not singa_barrier_wait(barrier, ticket, &self.idle[0]):
            with gil:
                while_waiting()
        return 0


cdef void sum_part(
    Segment self, const element* own, element* total, Py_ssize_t n, bint swapped,
) noexcept nogil:
    """`total` may be `own`, or this rank's slot for itself."""
    cdef element* partial = <element*>self.slot(self.rank, self.rank)
    cdef const element* so_far = <element*>self.slot(0, self.rank, swapped)
    cdef const element* term
    cdef Py_ssize_t peer
    if element is uint16_t:
        memcpy(partial, own, n * sizeof(element))
        term = <element*>self.slot(1, self.rank, swapped)
        singa_sum_halves(so_far, self.size, term - so_far, total, n)
    else:
        so_far = own if self.rank == 0 else so_far
        for peer in range(1, self.size):
            term = own if peer == self.rank else <element*>self.slot(peer, self.rank, swapped)
            add(so_far, term, total if peer == self.size - 1 else partial, n)
            so_far = partial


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
    cdef element* total = <element*>self.slot(self.rank, self.rank)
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
            sum_part(self, data + self.rank * part, total, span(chunk, part, self.rank), False)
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


# Signatures.

DIFFERENT, SAME, SUMMED = range(3)

cdef enum:
    RIDING_BYTES = 1 << 17  # Of all ranks together, since each rank reads them all.

cdef struct Note:
    uint64_t signature
    uint64_t count  # Of the float32s that follow.
    uint64_t[6] rest_of_the_cache_line


cdef Py_ssize_t note_bytes(Py_ssize_t ranks) noexcept nogil:
    return sizeof(Note) + RIDING_BYTES // 64 // ranks * 64


def board_size(Py_ssize_t ranks):
    return sizeof(singa_barrier) + 2 * ranks * note_bytes(ranks)


cdef class Board:
    """Where the ranks of one host compare their signatures of a round, behind one barrier.

    A small tensor may ride with a signature. It is summed only if all ranks have sent one, with
    equal signatures. Rounds use two sets of notes in turn, so none is overwritten while it is read.
    """

    cdef unsigned char[::1] memory, idle
    cdef Py_ssize_t rank, size
    cdef unsigned ticket, turn
    cdef bint posted
    cdef Tensor riding
    cdef float* total

    def __init__(self, unsigned char[::1] memory, Py_ssize_t rank, Py_ssize_t size, idle):
        if not (1 < size and 0 <= rank < size and memory.shape[0] >= board_size(size)):
            raise ValueError(f"rank {rank} of {size} cannot use {memory.shape[0]} bytes")
        self.memory, self.rank, self.size, self.idle = memory, rank, size, idle

    def offer(self, uint64_t signature, Tensor values not None):
        """Sum a host tensor in place, if it is small and all ranks do so within microseconds.

        If this returns False, `compare` must follow with the same signature. It may yet sum them.
        """
        cdef Py_ssize_t room = (note_bytes(self.size) - sizeof(Note)) // sizeof(float)
        if self.posted or values.dtype != FLOAT32 or not 0 < values.size <= room:
            return False
        if not values.is_row_major():
            return False
        self.total = <float*>values.write_pointer()
        self.riding = values.handle()
        memcpy(self.note(self.rank) + 1, self.total, values.size * sizeof(float))
        self.post(signature, values.size)
        if not singa_barrier_spin(self.barrier(), self.ticket) or self.verdict() != SUMMED:
            return False
        self.conclude(True)
        return True

    def compare(self, uint64_t signature, while_waiting):
        if not self.posted:
            self.post(signature, 0)
        elif self.note(self.rank).signature != signature:
            raise RuntimeError("an earlier sum was interrupted")
        with nogil:
            while not singa_barrier_wait(self.barrier(), self.ticket, &self.idle[0]):
                with gil:
                    while_waiting()
        verdict = self.verdict()
        self.conclude(verdict == SUMMED)
        return verdict

    def close(self):
        """Its memory goes with the process."""

    cdef singa_barrier* barrier(self) noexcept nogil:
        return <singa_barrier*>&self.memory[0]

    cdef Note* note(self, Py_ssize_t rank) noexcept nogil:
        cdef Py_ssize_t place = self.turn * self.size + rank
        return <Note*>&self.memory[sizeof(singa_barrier) + place * note_bytes(self.size)]

    cdef void post(self, uint64_t signature, uint64_t count) noexcept:
        self.note(self.rank).signature, self.note(self.rank).count = signature, count
        self.ticket, self.posted = singa_barrier_arrive(self.barrier(), self.size), True

    cdef object verdict(self):
        cdef Note* own = self.note(self.rank)
        cdef bint all_ride = own.count > 0
        cdef Py_ssize_t peer
        for peer in range(self.size):
            if self.note(peer).signature != own.signature:
                return DIFFERENT
            all_ride &= self.note(peer).count == own.count
        return SUMMED if all_ride else SAME

    cdef void conclude(self, bint summing):
        """In the order of the ranks, as a `Segment` adds, so that timing changes no bit."""
        cdef const float* so_far = <float*>(self.note(0) + 1)
        cdef Py_ssize_t peer
        for peer in range(1, self.size if summing else 0):
            add(so_far, <const float*>(self.note(peer) + 1), self.total, self.riding.size)
            so_far = self.total
        self.posted, self.riding, self.turn = False, None, 1 - self.turn
