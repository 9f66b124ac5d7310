/* What we use of cuBLAS. */
#include "dynlib.h"

#define SINGA_CUBLAS_FUNCTIONS(X)                                                            \
  X(const char *, cublasGetStatusString, (int))                                              \
  X(int, cublasCreate_v2, (void **))                                                         \
  X(int, cublasSetStream_v2, (void *, void *))                                               \
  X(int, cublasSetWorkspace_v2, (void *, void *, size_t))                                    \
  X(int, cublasGemmEx,                                                                       \
    (void *, int, int, int, int, int, const void *, const void *, int, int, const void *,    \
     int, int, const void *, void *, int, int, int, int))                                    \
  X(int, cublasGemmStridedBatchedEx,                                                         \
    (void *, int, int, int, int, int, const void *, const void *, int, int, long long,       \
     const void *, int, int, long long, const void *, void *, int, int, long long, int,      \
     int, int))                                                                              \
  X(int, cublasSgemm_v2,                                                                     \
    (void *, int, int, int, int, int, const float *, const float *, int, const float *, int, \
     const float *, float *, int))

#define SINGA_CUBLAS_CONSTANTS(X) \
  X(CUDA_R_32F, 0)                \
  X(CUDA_R_16BF, 14)              \
  X(CUBLAS_COMPUTE_32F, 68)       \
  X(CUBLAS_GEMM_DEFAULT, -1)      \
  X(CUBLAS_OP_N, 0)               \
  X(CUBLAS_OP_T, 1)

SINGA_DECLARE(singa_load_cublas, SINGA_CUBLAS_FUNCTIONS, SINGA_CUBLAS_CONSTANTS)
