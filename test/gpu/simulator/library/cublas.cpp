// cuBLAS. A handle is the number of its GPU.
#include "simulator.h"

const char* cublasGetStatusString(int) { return fault.c_str(); }

int cublasCreate_v2(void** handle) {
  *handle = new int(current_gpu);
  return 0;
}

int cublasSetStream_v2(void*, void* stream) {
  ENTER;
  REQUIRE(!stream, "only the default stream computes");
  return 0;
}

int cublasSgemm_v2(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                   int ldc) {
  ENTER;
  const bool flip_a = op_a == CUBLAS_OP_T, flip_b = op_b == CUBLAS_OP_T;
  auto fits = [](const float* matrix, int rows, size_t columns, int leading) {
    return leading >= std::max(rows, 1) && on_gpu(matrix, 4 * ((columns - 1) * leading + rows));
  };
  REQUIRE(*static_cast<int*>(handle) == current_gpu, "the handle is another GPU's");
  REQUIRE(fits(a, flip_a ? k : m, flip_a ? m : k, lda), "A does not fit");
  REQUIRE(fits(b, flip_b ? n : k, flip_b ? k : n, ldb), "B does not fit");
  REQUIRE(fits(c, m, n, ldc), "C does not fit");
  record("cublasSgemm m=%d n=%d k=%d stream=0", m, n, k);
  for (long column = 0; column < n; column++) {
    for (long row = 0; row < m; row++) {
      double sum = 0;
      for (long i = 0; i < k; i++)
        sum += double(a[flip_a ? row * lda + i : i * lda + row]) *
               b[flip_b ? i * ldb + column : column * ldb + i];
      float& result = c[column * ldc + row];
      result = *alpha * sum + (*beta ? *beta * result : 0);
    }
  }
  return 0;
}
