"""Pooled host memory: a steady training step takes nothing new from the system."""

from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdlib cimport free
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
    HUGE_PAGE = 2 << 20
    ALIGNMENT = 64
    CLASSES_PER_DOUBLING = 8
    CLASSES = 64 * CLASSES_PER_DOUBLING
    ALWAYS_KEPT = 64 << 20

# The GIL guards these. A free block holds the address of the next one of its class.
cdef void* free_blocks[CLASSES]
cdef size_t used = 0, peak = 0, cached = 0, system_allocations = 0


cdef int classify(size_t nbytes, size_t* capacity) noexcept:
    """Round up by at most an eighth, so that nearby sizes share their blocks."""
    cdef size_t step = ALIGNMENT
    cdef int doublings = 0
    while nbytes > 2 * CLASSES_PER_DOUBLING * step:
        step *= 2
        doublings += 1
    cdef size_t steps = max(<size_t>1, (nbytes + step - 1) // step)
    capacity[0] = steps * step
    return doublings * CLASSES_PER_DOUBLING + <int>steps


cdef void release_cached() noexcept:
    global cached
    cdef void* block
    for size_class in range(<int>CLASSES):
        while free_blocks[size_class]:
            block = free_blocks[size_class]
            free_blocks[size_class] = (<void**>block)[0]
            free(block)
    cached = 0


cdef void* take_from_system(size_t capacity) noexcept:
    global system_allocations
    cdef void* block = NULL
    cdef size_t alignment = HUGE_PAGE if capacity >= HUGE_PAGE else ALIGNMENT
    # Sizes that keep changing would otherwise fill the pool with blocks that nobody asks for.
    if cached > peak + ALWAYS_KEPT:
        release_cached()
    if posix_memalign(&block, alignment, capacity):
        release_cached()
        if posix_memalign(&block, alignment, capacity):
            return NULL
    if capacity >= HUGE_PAGE:  # With small pages, a pass over a large tensor waits for the TLB.
        singa_ask_for_huge_pages(block, capacity - capacity % HUGE_PAGE)
    system_allocations += 1
    return block


cdef class HostBlock:
    """Uninitialised, 64-byte aligned memory that returns to the pool when it is dropped."""

    def __cinit__(self, Py_ssize_t nbytes):
        global used, peak, cached
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        self.nbytes = nbytes
        self.size_class = classify(nbytes, &self.capacity)
        self.pointer = free_blocks[self.size_class]
        if self.pointer:
            free_blocks[self.size_class] = (<void**>self.pointer)[0]
            cached -= self.capacity
        else:
            self.pointer = take_from_system(self.capacity)
            if not self.pointer:
                raise MemoryError(f"cannot allocate {nbytes} bytes on the host")
        used += self.capacity
        peak = max(peak, used)

    def __dealloc__(self):
        global used, cached
        if self.pointer:
            (<void**>self.pointer)[0] = free_blocks[self.size_class]
            free_blocks[self.size_class] = self.pointer
            used -= self.capacity
            cached += self.capacity

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.pointer, self.nbytes, 0, flags)

    @property
    def ptr(self):
        return <size_t>self.pointer


def pool_statistics():
    return {"used": used, "peak": peak, "cached": cached, "allocations": system_allocations}
