// Put before each kernel file. Kernels include no header, so that NVRTC alone compiles them.
//
// The launcher reads a kernel's parameters from its source: pointers (const ones are only read),
// int, long long, float, and at most one struct.

#define KERNEL extern "C" __global__ void
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < n; i++)

// Adjacent floats that move in one access.
template <int N> struct alignas(4 * N) Pack {
  float at[N];
};

template <class... T> __device__ bool fit_wide_packs(T*... pointers) {
  return ((unsigned long long)pointers | ...) % sizeof(Pack<4>) == 0;
}

__device__ inline long long thread_index() {
  return (long long)blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ inline float minus_infinity() { return __int_as_float(0xff800000); }

// To the nearest, with ties to even.
__device__ inline unsigned short rounded_to_bfloat16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// For all the threads of a block, once its results are written and fenced: whether it is the last
// of `blocks` to get here, and so may read the results of all. The ticket wraps back to zero.
__device__ inline bool is_last_block(unsigned* ticket, unsigned blocks) {
  __syncthreads();
  const unsigned last = blocks - 1;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(ticket, last) == last)) return false;
  __threadfence();
  return true;
}
