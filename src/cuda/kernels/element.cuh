// For the files that are compiled once for each kind of activation. cuda/kernels.py defines
// BF16, which makes the elements bfloat16, and WIDTH, the adjacent ones that a thread moves in
// one access. Arithmetic is always in float32.

constexpr int V = WIDTH;

#if BF16
typedef unsigned short Element;

__device__ inline Element element_of(float value) { return rounded_to_bfloat16(value); }

// The same in one instruction, whose NaN has other bits.
__device__ inline unsigned rounded_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return element_of(low) | unsigned(element_of(high)) << 16;
#endif
}

__device__ inline float value_of(Element element) {
  return __uint_as_float(unsigned(element) << 16);
}
#else
typedef float Element;

__device__ inline Element element_of(float value) { return value; }
__device__ inline float value_of(Element element) { return element; }
#endif

// V elements.
#if BF16 && WIDTH > 1
struct alignas(2 * V) Elements {
  unsigned pairs[V / 2];  // In an array of bfloat16, each would take a register of its own.

  __device__ float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
  }
  __device__ void set(const float (&values)[V]) {
    EACH(i, V / 2) pairs[i] = rounded_pair(values[2 * i], values[2 * i + 1]);
  }
};
#else
struct alignas(sizeof(Element) * V) Elements {
  Element at[V];

  __device__ float operator[](int i) const { return value_of(at[i]); }
  __device__ void set(const float (&values)[V]) {
    EACH(i, V) at[i] = element_of(values[i]);
  }
};
#endif

// The elements f(0) to f(V - 1).
template <class F> __device__ Elements elements_of(F f) {
  float values[V];
  EACH(i, V) values[i] = f(i);
  Elements result;
  result.set(values);
  return result;
}

// V of another type, in accesses as wide as can be.
template <class T> struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Several {
  T at[V];
};

typedef Several<float> Floats;

// An input in the type that it is held in, so that it takes no pass to convert. One is null.
struct Either {
  const Floats* floats;
  const Elements* rounded;

  __device__ Floats operator[](long long at) const {
    if (!BF16 || floats) return floats[at];
    const Elements xs = rounded[at];
    Floats result;
    EACH(i, V) result.at[i] = xs[i];
    return result;
  }
};
