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

__device__ inline float warp_sum(float value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int step = 16; step; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, step));
  return value;
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// Every thread of the block gets one value from each warp, combined in a fixed order.
template <class F> __device__ float across_warps(float value, F combine) {
  constexpr int WARPS = 8;
  __shared__ float values[WARPS];
  __syncthreads();  // An earlier call's values may still be being read.
  if (threadIdx.x % 32 == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  float total = values[0];
  EACH(w, WARPS - 1) total = combine(total, values[w + 1]);
  return total;
}

// A thread's part of softmax's denominator, in one pass: `total` sums exp(x - shift()).
struct Exponentials {
  float top = minus_infinity(), total = 0;

  // While every x is minus infinity, the total is zero and not a NaN.
  __device__ float shift() const { return top == minus_infinity() ? 0 : top; }

  // Returns the factor by which this changes the terms so far.
  __device__ float raise_top(float value) {
    if (!(value > top)) return 1;
    const float factor = expf(top - value);
    top = value, total *= factor;
    return factor;
  }

  template <int N> __device__ float make_room_for(const float (&xs)[N]) {
    float largest = xs[0];
    EACH(i, N) largest = fmaxf(largest, xs[i]);
    return raise_top(largest);
  }

  __device__ float of(float x) const { return expf(x - shift()); }
};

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
