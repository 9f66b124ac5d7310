cdef class HostBlock:
    cdef void* pointer
    cdef size_t capacity
    cdef int size_class
    cdef readonly size_t nbytes
