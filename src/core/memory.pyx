"""Pooled host memory: a steady training step takes nothing new from the system.

Small blocks wait in a list for each size. Large ones are cut from regions and merge again when
they are dropped, so that backward's tensors take the room of forward's, whatever their sizes.
The GIL guards both.
"""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport calloc, free
from posix.stdlib cimport posix_memalign

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define singa_ask_for_huge_pages(block, size) madvise(block, size, MADV_HUGEPAGE)
    #else
    #define singa_ask_for_huge_pages(block, size) 0
    #endif
    """
    int singa_ask_for_huge_pages(void*, size_t)

cdef enum:
    ALIGNMENT = 64
    PAGE = 4096
    HUGE_PAGE = 2 << 20
    LARGE = 128 << 10
    REGION = 256 << 20  # Of addresses. Only what has been used takes memory.
    CLASSES_PER_DOUBLING = 8
    CLASSES = 16 * CLASSES_PER_DOUBLING
    ALWAYS_KEPT = 64 << 20

cdef size_t used = 0, peak = 0, held = 0, system_allocations = 0


cdef inline size_t rounded_up(size_t nbytes, size_t step) noexcept:
    return (nbytes + step - 1) // step * step


# Small blocks. A free one holds the address of the next of its class.

cdef void* free_blocks[CLASSES]
cdef size_t free_bytes = 0


cdef int classify(size_t nbytes, size_t* capacity) noexcept:
    """Round up by at most an eighth, so that nearby sizes share their blocks."""
    cdef size_t step = ALIGNMENT
    cdef int doublings = 0
    while nbytes > 2 * CLASSES_PER_DOUBLING * step:
        step *= 2
        doublings += 1
    capacity[0] = max(step, rounded_up(nbytes, step))
    return doublings * CLASSES_PER_DOUBLING + <int>(capacity[0] // step)


cdef void release_free_blocks() noexcept:
    global held, free_bytes
    cdef void* block
    for size_class in range(<int>CLASSES):
        while free_blocks[size_class]:
            block = free_blocks[size_class]
            free_blocks[size_class] = (<void**>block)[0]
            free(block)
    held -= free_bytes
    free_bytes = 0


cdef void* take_block(int size_class, size_t capacity) noexcept:
    global held, free_bytes, system_allocations
    cdef void* block = free_blocks[size_class]
    if block:
        free_blocks[size_class] = (<void**>block)[0]
        free_bytes -= capacity
        return block
    # Sizes that keep changing would otherwise fill the lists with blocks that nobody asks for.
    if free_bytes > peak + ALWAYS_KEPT:
        release_free_blocks()
    if posix_memalign(&block, ALIGNMENT, capacity):
        release_all_unused()
        if posix_memalign(&block, ALIGNMENT, capacity):
            return NULL
    held += capacity
    system_allocations += 1
    return block


cdef void return_block(void* block, int size_class, size_t capacity) noexcept:
    global free_bytes
    (<void**>block)[0] = free_blocks[size_class]
    free_blocks[size_class] = block
    free_bytes += capacity


# Large blocks. The spans of a region lie end to end, and no two holes are neighbours.

cdef struct Span:
    char* start
    size_t size
    size_t fresh  # The bytes at its end that were never used.
    bint is_hole
    Span* before
    Span* after
    Span* newer_hole
    Span* older_hole

cdef Span* newest_hole = NULL


cdef void list_hole(Span* span) noexcept:
    global newest_hole
    span.is_hole, span.newer_hole, span.older_hole = True, NULL, newest_hole
    if newest_hole:
        newest_hole.newer_hole = span
    newest_hole = span


cdef void unlist_hole(Span* span) noexcept:
    global newest_hole
    span.is_hole = False
    if span.older_hole:
        span.older_hole.newer_hole = span.newer_hole
    if span.newer_hole:
        span.newer_hole.older_hole = span.older_hole
    else:
        newest_hole = span.older_hole


cdef Span* best_hole(size_t size) noexcept:
    """The one that needs the least fresh memory, then the tightest, then the newest."""
    cdef Span* best = NULL
    cdef Span* hole = newest_hole
    cdef size_t worn, cost, least = SIZE_MAX
    while hole and least:
        if hole.size >= size:
            worn = hole.size - hole.fresh
            cost = worn - size if worn >= size else SIZE_MAX // 2 + (size - worn)
            if cost < least:
                best, least = hole, cost
        hole = hole.older_hole
    return best


cdef void release_empty_regions() noexcept:
    global held
    cdef Span* hole = newest_hole
    cdef Span* older
    while hole:
        older = hole.older_hole
        if not hole.before and not hole.after:
            unlist_hole(hole)
            held -= hole.size - hole.fresh
            free(hole.start)
            free(hole)
        hole = older


cdef void release_all_unused() noexcept:
    release_free_blocks()
    release_empty_regions()


cdef Span* add_region(size_t size) noexcept:
    cdef Span* region = <Span*>calloc(1, sizeof(Span))
    if not region or posix_memalign(<void**>&region.start, HUGE_PAGE, size):
        free(region)
        return NULL
    # With small pages, a pass over a large tensor waits for the TLB.
    singa_ask_for_huge_pages(region.start, size)
    region.size = region.fresh = size
    list_hole(region)
    return region


cdef Span* take_span(size_t size) noexcept:
    global held, system_allocations
    cdef Span* span = best_hole(size)
    if not span:
        release_empty_regions()  # They are too small, as they would be for sizes that keep growing.
        span = add_region(max(size, <size_t>REGION))
    if not span:  # The process may be short of addresses.
        release_all_unused()
        span = add_region(size)
    if not span:
        return NULL
    cdef size_t spare = span.size - size
    cdef Span* rest
    if spare:
        rest = <Span*>calloc(1, sizeof(Span))
        if not rest:
            return NULL
        rest.start, rest.size, rest.fresh = span.start + size, spare, min(span.fresh, spare)
        rest.before, rest.after = span, span.after
        if rest.after:
            rest.after.before = rest
        span.after = rest
        list_hole(rest)
    if span.fresh > spare:
        held += span.fresh - spare
        system_allocations += 1
    unlist_hole(span)
    span.size, span.fresh = size, 0
    return span


cdef void absorb_next(Span* span) noexcept:
    cdef Span* absorbed = span.after
    span.size, span.fresh, span.after = span.size + absorbed.size, absorbed.fresh, absorbed.after
    if span.after:
        span.after.before = span
    free(absorbed)


cdef void return_span(Span* span) noexcept:
    if span.after and span.after.is_hole:
        unlist_hole(span.after)
        absorb_next(span)
    if span.before and span.before.is_hole:
        span = span.before
        unlist_hole(span)
        absorb_next(span)
    list_hole(span)


cdef class HostBlock:
    """Uninitialised, 64-byte aligned memory that returns to the pool when it is dropped."""

    def __cinit__(self, Py_ssize_t nbytes):
        global used, peak
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        self.nbytes = nbytes
        if nbytes < LARGE:
            self.size_class = classify(nbytes, &self.capacity)
            self.pointer = take_block(self.size_class, self.capacity)
        else:
            self.capacity = rounded_up(nbytes, PAGE)
            self.span = take_span(self.capacity)
            self.pointer = (<Span*>self.span).start if self.span else NULL
        if not self.pointer:
            raise MemoryError(f"cannot allocate {nbytes} bytes on the host")
        used += self.capacity
        peak = max(peak, used)

    def __dealloc__(self):
        global used
        if not self.pointer:
            return
        used -= self.capacity
        if self.span:
            return_span(<Span*>self.span)
        else:
            return_block(self.pointer, self.size_class, self.capacity)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.pointer, self.nbytes, 0, flags)

    @property
    def ptr(self):
        return <size_t>self.pointer


def pool_statistics():
    """In bytes, except `allocations`: how often the pool has taken memory from the system."""
    return {"used": used, "peak": peak, "cached": held - used, "allocations": system_allocations}
