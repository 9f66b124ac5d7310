"""cuBLAS: the float32 matrix product. CuPy's own cannot be captured in a graph, and costs more."""

import os

from singa._core.driver cimport Context
from singa._core.tensor cimport Tensor

from singa.errors import DeviceError

cdef extern from "singa/cublas.h" nogil:
    enum:
        CUBLAS_OP_N, CUBLAS_OP_T
    const char* singa_load_cublas(const char*)
    const char* cublasGetStatusString(int)
    int cublasCreate_v2(void**)
    int cublasSetStream_v2(void*, void*)
    int cublasSgemm_v2(
        void*, int, int, int, int, int, const float*, const float*, int, const float*, int,
        const float*, float*, int)


cdef int check(int status, str call) except -1:
    if status:
        raise DeviceError(f"{call} failed: {cublasGetStatusString(status).decode()}")
    return 0


def load(path):
    cdef const char* problem = singa_load_cublas(os.fsencode(path))
    if problem:
        raise DeviceError(f"cuBLAS does not load: {problem.decode()}")


cdef class Handle:
    """Lives as long as the process. Call `load` first."""

    cdef void* handle
    cdef Context context

    def __init__(self, Context context):
        self.context = context
        context.activate()
        check(cublasCreate_v2(&self.handle), "cublasCreate")
        check(cublasSetStream_v2(self.handle, <void*>context.stream), "cublasSetStream")

    def matmul(self, Tensor a, Tensor b, Tensor out):
        """`a` and `b` are row-major or its transpose; `out` is row-major."""
        cdef int m = a.dims[0], k = a.dims[1], n = b.dims[1], status
        cdef bint plain_a = a.is_row_major(), plain_b = b.is_row_major()
        cdef const float* left = <float*>a.read_pointer()
        cdef const float* right = <float*>b.read_pointer()
        cdef float* result = <float*>out.write_pointer()
        cdef float one = 1, zero = 0
        self.context.activate()
        with nogil:  # cuBLAS is column-major, so ask it for the transpose, b' a'.
            status = cublasSgemm_v2(
                self.handle,
                CUBLAS_OP_N if plain_b else CUBLAS_OP_T, CUBLAS_OP_N if plain_a else CUBLAS_OP_T,
                n, m, k, &one, right, n if plain_b else k, left, k if plain_a else m,
                &zero, result, n,
            )
        check(status, "cublasSgemm")
