from singa._core.storage cimport Storage

cdef enum:
    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    BFLOAT16 = 16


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
    cdef Tensor handle(self)
    cdef void become(self, Tensor other)
    cdef object own_recipe(self)
    cpdef Tensor as_bf16(self)
    cpdef bint is_whole(self) except -1
    cpdef bint has_strides(self, tuple strides) except -1
    cpdef bint is_row_major(self) except -1
    cpdef bint is_channels_last(self) except -1
    cpdef Tensor as_channels_last(self)


cpdef tuple channels_last(tuple dims)
cdef Tensor over(Storage storage, tuple dims, int dtype, tuple strides)
cpdef Tensor empty(backend, tuple dims, int dtype, tuple strides=*)
cpdef Tensor result_for(backend, tuple dims, int dtype=*, Tensor out=*)
cpdef Tensor widened(Tensor bf16)
