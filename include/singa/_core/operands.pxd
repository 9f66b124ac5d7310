from singa._core.tensor cimport Tensor

cpdef Tensor activation(backend, tuple dims, bint narrow)
cpdef Tensor packed(Tensor x, bint narrow)
cpdef Tensor published(Tensor result)
