// Tensors of one layout, with a thread for every four elements. An input may be the output.

// A tensor in float32 or in bfloat16, or where both are null a number.
struct Operand {
  const float* tensor;
  const unsigned short* rounded;
  float number;

  template <int N> __device__ Pack<N> load(long long i) const {
    if (tensor) return *(const Pack<N>*)(tensor + i);
    Pack<N> pack;
    if (rounded) {
      struct alignas(2 * N) Bits { unsigned short at[N]; } bits = *(const Bits*)(rounded + i);
      EACH(k, N) pack.at[k] = __uint_as_float(unsigned(bits.at[k]) << 16);
    } else {
      EACH(k, N) pack.at[k] = number;
    }
    return pack;
  }
};

template <int N, class F>
__device__ void map_pack(Operand a, Operand b, float* y, long long i, F f) {
  Pack<N> left = a.load<N>(i), right = b.load<N>(i), result;
  EACH(k, N) result.at[k] = f(left.at[k], right.at[k]);
  *(Pack<N>*)(y + i) = result;
}

template <class F> __device__ void map(Operand a, Operand b, float* y, long long size, F f) {
  long long i = 4 * thread_index();
  if (i + 4 <= size && fit_wide_packs(a.tensor, a.rounded, b.tensor, b.rounded, y))
    return map_pack<4>(a, b, y, i, f);
  for (long long end = min(i + 4, size); i < end; i++) map_pack<1>(a, b, y, i, f);
}

// Only moves bits, so it serves int32 too.
KERNEL copy_alike(const float* x, float* y, long long size) {
  map({x}, {}, y, size, [](float x, float) { return x; });
}

// `number` stands for the operand that has no tensor.
KERNEL binary(int symbol, const float* left, const unsigned short* rounded_left,
              const float* right, const unsigned short* rounded_right, float number, float* y,
              long long size) {
  Operand a{left, rounded_left, number}, b{right, rounded_right, number};
  if (symbol == '+') map(a, b, y, size, [](float a, float b) { return a + b; });
  if (symbol == '-') map(a, b, y, size, [](float a, float b) { return a - b; });
  if (symbol == '*') map(a, b, y, size, [](float a, float b) { return a * b; });
  if (symbol == '/') map(a, b, y, size, [](float a, float b) { return a / b; });
}

KERNEL blend(float* y, const float* x, long long size, float keep, float gain) {
  map({y}, {x}, y, size, [=](float y, float x) { return keep * y + gain * x; });
}
