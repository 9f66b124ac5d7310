// cuBLAS, and what cuDNN shares with it.
#include "simulator.h"

struct LibraryHandle {
  int gpu;
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_size = 0;
};

// An array of float32 or bfloat16.
struct Values {
  const void* data;
  bool bf16;

  size_t bytes(size_t count) const { return count * (bf16 ? 2 : 4); }

  float operator[](size_t i) const {
    if (!bf16) return static_cast<const float*>(data)[i];
    const uint32_t bits = uint32_t(static_cast<const uint16_t*>(data)[i]) << 16;
    float value;
    return memcpy(&value, &bits, 4), value;
  }

  void set(size_t i, float value) const {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    if (!bf16) ((float*)data)[i] = value;
    else ((uint16_t*)data)[i] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

const char* cublasGetStatusString(int) { return fault.c_str(); }

int cublasCreate_v2(void** handle) {
  *handle = new LibraryHandle{current_gpu};
  return 0;
}

int cublasSetStream_v2(void* handle, void* stream) {
  ENTER;
  auto& library = *static_cast<LibraryHandle*>(handle);
  REQUIRE(stream_of(stream).gpu == library.gpu, "the stream is another GPU's");
  library = {library.gpu, stream};  // As cuBLAS does, it forgets the workspace.
  return 0;
}

int cublasSetWorkspace_v2(void* handle, void* workspace, size_t size) {
  ENTER;
  auto& library = *static_cast<LibraryHandle*>(handle);
  REQUIRE(size_t(workspace) % 256 == 0, "the workspace is misaligned");
  library.workspace = workspace, library.workspace_size = size;
  return 0;
}

int cublasGemmEx(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                 const void* left, int a_type, int lda, const void* right, int b_type, int ldb,
                 const float* beta, void* result, int c_type, int ldc, int compute_type,
                 int algorithm) {
  ENTER;
  auto& library = *static_cast<LibraryHandle*>(handle);
  const bool flip_a = op_a == CUBLAS_OP_T, flip_b = op_b == CUBLAS_OP_T;
  const Values a{left, a_type == CUDA_R_16BF}, b{right, a.bf16}, c{result, c_type == CUDA_R_16BF};
  auto fits = [](Values matrix, int rows, size_t columns, int leading) {
    return leading >= std::max(rows, 1) &&
           on_gpu(matrix.data, matrix.bytes((columns - 1) * leading + rows));
  };
  REQUIRE(library.gpu == current_gpu, "the handle is another GPU's");
  REQUIRE(library.workspace && on_gpu(library.workspace, library.workspace_size), "no workspace");
  REQUIRE(a_type == b_type && (a.bf16 || a_type == CUDA_R_32F), "wrong types");
  REQUIRE(c_type == CUDA_R_32F || c_type == a_type, "wrong types");
  REQUIRE(*alpha == 1 && (*beta == 0 || *beta == 1), "not simulated");
  REQUIRE(compute_type == CUBLAS_COMPUTE_32F && algorithm == CUBLAS_GEMM_DEFAULT, "not simulated");
  REQUIRE(fits(a, flip_a ? k : m, flip_a ? m : k, lda), "A does not fit");
  REQUIRE(fits(b, flip_b ? n : k, flip_b ? k : n, ldb), "B does not fit");
  REQUIRE(fits(c, m, n, ldc), "C does not fit");
  record("cublasSgemm m=%d n=%d k=%d type=%s stream=%d", m, n, k, a.bf16 ? "bf16" : "float",
         stream_of(library.stream).id);
  for (long column = 0; column < n; column++) {
    for (long row = 0; row < m; row++) {
      double sum = *beta ? c[column * ldc + row] : 0;
      for (long i = 0; i < k; i++)
        sum += double(a[flip_a ? row * lda + i : i * lda + row]) *
               b[flip_b ? i * ldb + column : column * ldb + i];
      c.set(column * ldc + row, sum);
    }
  }
  return 0;
}
