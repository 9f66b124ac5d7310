from singa._core.tensor cimport Tensor

cpdef bint is_only_bf16(Tensor x) except -1
cpdef Tensor activation(backend, tuple dims, bint bf16)
cpdef Tensor packed(Tensor x, bint bf16)
cpdef Tensor published(Tensor result)
