from singa._core.tensor cimport Tensor


cdef class Norm:
    cdef readonly Tensor mean, variance, scale
    cdef readonly double epsilon


cdef class Affine:
    cdef readonly tuple dims
    cdef readonly Tensor x, bias, residual
    cdef readonly Norm norm
    cdef readonly bint relu


cdef class Flow:
    cdef readonly tuple dims
    cdef readonly Tensor first, second, gate


cdef class Columns:
    cdef readonly tuple dims
    cdef readonly Tensor matrix
    cdef readonly Py_ssize_t start

    cpdef tuple strides_of(self, Tensor view)
