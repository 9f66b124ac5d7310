from cpython.pythread cimport PyThread_type_lock


cdef class Context:
    cdef void* handle
    cdef readonly size_t stream
    cdef size_t home_stream
    cdef unsigned long redirected_thread
    cdef PyThread_type_lock turn

    cpdef int activate(self) except -1
    cdef void* begin_turn(self) noexcept nogil
    cdef void end_turn(self) noexcept nogil


cdef class Allocator:
    cdef Context context
    cdef object from_pool, when_short, shared_scratch

    cdef object allocate(self, size_t nbytes)
    cpdef object scratch(self, size_t nbytes)


cdef class Event:
    cdef void* handle
    cdef Context context

    cpdef int hold(self, size_t stream) except -1
