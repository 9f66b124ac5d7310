// Half-precision exchange, with the arithmetic of src/io/codec.pyx. A block of values shares a bound.

constexpr int BLOCK = 128;

#ifdef __CUDACC_RTC__
__device__ inline unsigned short to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

__device__ inline float clipped(float value, float limit) {
  return value > limit ? limit : value < -limit ? -limit : value;  // Keeps a NaN.
}

// Divided by 2 to this power, the bound is from 0.4 to 0.8 of float16's range.
__device__ inline int exponent_for(float bound) {
  return max(__float_as_int(bound * 1.25f) >> 23, 16) - 142;
}

__device__ inline float power_of_two(int exponent) {
  return __int_as_float((127 + exponent) << 23);
}

// A warp for each bound.
KERNEL find_bounds(const float* values, float* bounds, long long size, float limit) {
  long long block = thread_index() / 32;
  if (block * BLOCK >= size) return;
  int largest = 0;
  for (long long i = block * BLOCK + threadIdx.x % 32; i < min(size, (block + 1) * BLOCK); i += 32) {
    int magnitude = __float_as_int(clipped(values[i], limit)) & 0x7fffffff;
    if (magnitude < 0x7f800000) largest = max(largest, magnitude);
  }
  for (int step = 16; step; step /= 2)
    largest = max(largest, __shfl_xor_sync(0xffffffff, largest, step));
  if (threadIdx.x % 32 == 0) bounds[block] = __int_as_float(largest);
}

KERNEL to_half(const float* values, const float* bounds, unsigned short* halves, long long size,
              float limit) {
  long long i = thread_index();
  if (i >= size) return;
  halves[i] = to_half(clipped(values[i], limit) * power_of_two(-exponent_for(bounds[i / BLOCK])));
}

KERNEL widen(const unsigned short* halves, const float* bounds, float* values, long long size) {
  long long i = thread_index();
  if (i < size) values[i] = from_half(halves[i]) * power_of_two(exponent_for(bounds[i / BLOCK]));
}
