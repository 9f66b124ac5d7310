"""cuBLAS: products of matrices. CuPy's own cannot be captured in a graph, and cost more."""

import os

from singa._core.driver cimport Context
from singa._core.tensor cimport Tensor

from singa._core.tensor import kBFloat16
from singa.errors import DeviceError

cdef extern from "singa/cublas.h" nogil:
    enum:
        CUBLAS_OP_N, CUBLAS_OP_T, CUDA_R_32F, CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT
    const char* singa_load_cublas(const char*)
    const char* cublasGetStatusString(int)
    int cublasCreate_v2(void**)
    int cublasSetStream_v2(void*, void*)
    int cublasSetWorkspace_v2(void*, void*, size_t)
    int cublasGemmEx(
        void*, int, int, int, int, int, const void*, const void*, int, int, const void*, int, int,
        const void*, void*, int, int, int, int)
    int cublasGemmStridedBatchedEx(
        void*, int, int, int, int, int, const void*, const void*, int, int, long long, const void*,
        int, int, long long, const void*, void*, int, int, long long, int, int, int)
    int cublasSgemm_v2(
        void*, int, int, int, int, int, const float*, const float*, int, const float*, int,
        const float*, float*, int)

cdef enum:
    WORKSPACE_BYTES = 32 << 20  # What NVIDIA advises for Hopper.


cdef int check(int status, str call) except -1:
    if status:
        raise DeviceError(f"{call} failed: {cublasGetStatusString(status).decode()}")
    return 0


def load(path):
    cdef const char* problem = singa_load_cublas(os.fsencode(path))
    if problem:
        raise DeviceError(f"cuBLAS does not load: {problem.decode()}")


cdef class Matrices:
    """Equally spaced matrices in a tensor's memory, from element `start`, with or without gaps.

    `dims` and `strides` are those of (count, rows, columns). One of the last two strides is 1.
    """

    cdef readonly Tensor tensor
    cdef int count, height, width
    cdef long long step, row_stride, column_stride, start

    def __cinit__(self, Tensor tensor not None, dims, strides, long long start=0):
        self.tensor, self.start = tensor, start
        self.count, self.height, self.width = dims
        self.step, self.row_stride, self.column_stride = strides

    def rows(self, int first, int height):
        return Matrices(
            self.tensor, (self.count, height, self.width),
            (self.step, self.row_stride, self.column_stride), self.start + first * self.row_stride,
        )

    @property
    def T(self):
        return Matrices(
            self.tensor, (self.count, self.width, self.height),
            (self.step, self.column_stride, self.row_stride), self.start,
        )

    cdef bint by_rows(self) noexcept nogil:
        return self.column_stride == 1 and self.row_stride >= self.width

    cdef int operation(self) noexcept nogil:
        return CUBLAS_OP_N if self.by_rows() else CUBLAS_OP_T

    cdef int pitch(self) noexcept nogil:
        return self.row_stride if self.by_rows() else self.column_stride


cdef class Handle:
    """Lives as long as the process, and follows the context's stream. Call `load` first.

    With a workspace of its own, cuBLAS allocates nothing in a graph, and repeats its results.
    """

    cdef void* handle
    cdef Context context
    cdef object workspace
    cdef void* workspace_address
    cdef void* stream

    def __init__(self, Context context, allocate):
        cdef int status
        self.context, self.workspace = context, allocate(WORKSPACE_BYTES)
        self.workspace_address = <void*><size_t>self.workspace.ptr
        context.activate()
        with nogil:
            status = cublasCreate_v2(&self.handle) or self.use_stream(<void*>context.home_stream)
        check(status, "cublasCreate")

    cdef int use_stream(self, void* stream) noexcept nogil:
        cdef int status = (
            cublasSetStream_v2(self.handle, stream)  # This drops the workspace.
            or cublasSetWorkspace_v2(self.handle, self.workspace_address, WORKSPACE_BYTES)
        )
        if not status:
            self.stream = stream
        return status

    def matmul(self, Tensor a, Tensor b, Tensor out):
        """`a` and `b` are row-major or its transpose, and both float32 or both bfloat16.

        `out` is row-major, and float32 or their type.
        """
        cdef int m = a.dims[0], k = a.dims[1], n = b.dims[1], status
        cdef bint plain_a = a.is_row_major(), plain_b = b.is_row_major()
        cdef int op_a = CUBLAS_OP_N if plain_a else CUBLAS_OP_T, lda = k if plain_a else m
        cdef int op_b = CUBLAS_OP_N if plain_b else CUBLAS_OP_T, ldb = n if plain_b else k
        cdef bint bf16 = a.dtype == kBFloat16
        cdef int out_type = CUDA_R_16BF if out.dtype == kBFloat16 else CUDA_R_32F
        cdef const void* left = a.read_pointer()
        cdef const void* right = b.read_pointer()
        cdef float* result = <float*>out.write_pointer()
        cdef float one = 1, zero = 0
        self.context.activate()
        with nogil:  # cuBLAS is column-major, so ask it for the transpose, b' a'.
            stream = self.context.begin_turn()
            status = 0 if stream == self.stream else self.use_stream(stream)
            if bf16:
                status = status or cublasGemmEx(
                    self.handle, op_b, op_a, n, m, k, &one, right, CUDA_R_16BF, ldb,
                    left, CUDA_R_16BF, lda, &zero, result, out_type, n,
                    CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT,
                )
            else:
                status = status or cublasSgemm_v2(
                    self.handle, op_b, op_a, n, m, k, &one, <const float*>right, ldb,
                    <const float*>left, lda, &zero, result, n,
                )
            self.context.end_turn()
        check(status, "cublasGemmEx" if bf16 else "cublasSgemm")

    def multiply(
        self, Matrices a not None, Matrices b not None, Matrices out not None, bint adding=False
    ):
        """Each of a's by each of b's, into or onto out's. Those are always float32."""
        cdef bint bf16 = a.tensor.dtype == kBFloat16
        cdef int element = CUDA_R_16BF if bf16 else CUDA_R_32F, size = 2 if bf16 else 4, status
        cdef const char* left = <const char*>a.tensor.read_pointer() + a.start * size
        cdef const char* right = <const char*>b.tensor.read_pointer() + b.start * size
        cdef float* result = <float*>out.tensor.write_pointer() + out.start
        cdef float one = 1, kept = adding
        self.context.activate()
        with nogil:
            stream = self.context.begin_turn()
            status = 0 if stream == self.stream else self.use_stream(stream)
            status = status or cublasGemmStridedBatchedEx(
                self.handle, b.operation(), a.operation(), b.width, a.height, a.width, &one,
                right, element, b.pitch(), b.step, left, element, a.pitch(), a.step,
                &kept, result, CUDA_R_32F, out.pitch(), out.step, out.count,
                CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT,
            )
            self.context.end_turn()
        check(status, "cublasGemmStridedBatchedEx")
