cdef class HostBlock:
    cdef void* pointer
    cdef void* span  # Of a large block.
    cdef size_t capacity
    cdef int size_class
    cdef readonly size_t nbytes
