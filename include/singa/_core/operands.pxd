from singa._core.tensor cimport Tensor

cpdef Tensor activation(backend, tuple dims, bint bf16)
cpdef Tensor packed(Tensor x, bint bf16)
cpdef Tensor published(Tensor result)
