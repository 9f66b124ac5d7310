from singa._core.storage cimport Storage


cdef class Tensor:
    cdef readonly Storage storage
    cdef readonly Py_ssize_t offset
    cdef readonly Py_ssize_t size
    cdef readonly tuple dims
    cdef readonly tuple strides
    cdef readonly int dtype
    cdef bint transposed

    cdef void* read_pointer(self) except? NULL
    cdef void* write_pointer(self) except? NULL
    cdef Tensor alias(self, tuple dims, tuple strides, Py_ssize_t offset)
    cdef void become(self, Tensor other)
    cpdef bint is_whole(self) except -1
    cpdef bint has_strides(self, tuple strides) except -1
