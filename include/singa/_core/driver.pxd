cdef class Context:
    cdef void* handle
    cdef readonly size_t stream

    cpdef int activate(self) except -1


cdef class Event:
    cdef void* handle
    cdef Context context

    cpdef int hold(self, size_t stream) except -1
