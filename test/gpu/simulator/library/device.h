// What NVRTC gives a kernel, for g++. Add to it as the kernels need.
#include <math.h>
#include <stdint.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static  // Blocks run one after another.

struct uint3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
const uint64_t* sim_meet(bool whole_block, uint64_t value);
void sim_check_pointer(const void* pointer);
void sim_fail(const char* why);
}

namespace simulator {

template <class To, class From> To bits_as(From value) {
  To result{};
  __builtin_memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

template <class T> const uint64_t* meet_warp(unsigned mask, T value) {
  if (mask != ~0u) sim_fail("only whole warps are simulated");
  return sim_meet(false, bits_as<uint64_t>(value));
}

template <class T> T shuffle(unsigned mask, T value, unsigned lane) {
  const uint64_t* values = meet_warp(mask, value);
  return lane < 32 ? bits_as<T>(values[lane]) : value;
}

template <class T> T replace(T* place, T value) { return std::exchange(*place, value); }

template <class T> void check(const T& argument) {
  if constexpr (std::is_pointer_v<T>) sim_check_pointer(argument);
}

template <class... T, size_t... I>
void apply(void (*kernel)(T...), void** arguments, bool only_check, std::index_sequence<I...>) {
  if (only_check) (check(*static_cast<T*>(arguments[I])), ...);
  else kernel(*static_cast<T*>(arguments[I])...);
}

template <class... T> void enter(void (*kernel)(T...), void** arguments, bool only_check) {
  apply(kernel, arguments, only_check, std::index_sequence_for<T...>());
}

}  // namespace simulator

#define SIMULATOR_ENTRY(name)                                                                    \
  extern "C" __attribute__((visibility("default"))) void enter_##name(void** arguments, bool c) { \
    simulator::enter(name, arguments, c);                                                        \
  }

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __int_as_float(int x) { return simulator::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return simulator::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return simulator::bits_as<long long>(x); }
inline int __float_as_int(float x) { return simulator::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return simulator::bits_as<unsigned>(x); }
inline unsigned short to_half(float x) { return simulator::bits_as<unsigned short>(_Float16(x)); }
inline float from_half(unsigned short x) { return simulator::bits_as<_Float16>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
template <class T> T __ldcg(const T* place) { return *place; }

inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __syncthreads() { sim_meet(true, 0); }
inline int __syncthreads_count(int vote) {
  const uint64_t* votes = sim_meet(true, vote != 0);
  int count = 0;
  for (unsigned i = 0; i < blockDim.x; i++) count += votes[i];
  return count;
}
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  return simulator::shuffle(mask, value, lane & 31);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int step) {
  return simulator::shuffle(mask, value, threadIdx.x % 32 ^ step);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  return simulator::shuffle(mask, value, threadIdx.x % 32 - step);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned step) {
  return simulator::shuffle(mask, value, threadIdx.x % 32 + step);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  const uint64_t* votes = simulator::meet_warp(mask, vote != 0);
  unsigned result = 0;
  for (int lane = 0; lane < 32; lane++) result |= votes[lane] << lane;
  return result;
}

// Only one thread runs at a time.
template <class T, class V> T atomicAdd(T* at, V value) {
  return simulator::replace<T>(at, *at + value);
}
template <class T, class V> T atomicMax(T* at, V value) {
  return simulator::replace<T>(at, max(*at, T(value)));
}
inline unsigned atomicInc(unsigned* at, unsigned last) {
  return simulator::replace(at, *at >= last ? 0 : *at + 1);
}
