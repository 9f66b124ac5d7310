// Tensors of one layout, with a thread for every V elements. `count` is the number of threads.
#include "element.cuh"

KERNEL relu(const Elements* x, Elements* y, long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  const Elements xs = x[at];
  y[at] = elements_of([&](int i) { return xs[i] < 0 ? 0 : xs[i]; });  // Keeps a NaN.
}

// first + second where gate > 0, and otherwise 0. `second` and `gate` may be null.
KERNEL gated_sum(const Elements* first, const Elements* second, const Elements* gate, Elements* y,
                 long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  Elements firsts = first[at], seconds = {}, gates = {};
  if (second) seconds = second[at];
  if (gate) gates = gate[at];
  y[at] = elements_of([&](int i) { return !gate || gates[i] > 0 ? firsts[i] + seconds[i] : 0; });
}

// Bit for bit as the plain conversion, and as the optimizer rounds a weight.
KERNEL from_float(const Several<float>* x, Several<Element>* y, long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  const Several<float> xs = x[at];
  Several<Element> ys;
  EACH(i, V) ys.at[i] = element_of(xs.at[i]);
  y[at] = ys;
}

KERNEL to_float(const Elements* x, Several<float>* y, long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  const Elements xs = x[at];
  Several<float> ys;
  EACH(i, V) ys.at[i] = xs[i];
  y[at] = ys;
}

// GELU, its tanh form and SiLU are x * gate(x). The formulas are those of backend/formulas.py.
enum { GELU, GELU_TANH, SILU };
constexpr float TANH_GAIN = 1.5957691216f, TANH_CUBIC = 0.044715f;

__device__ inline float gate_of(int kind, float x) {
  if (kind == GELU) return 0.5f + 0.5f * erff(x * 0.7071067812f);
  return 1 / (1 + expf(kind == SILU ? -x : -TANH_GAIN * x * (1 + TANH_CUBIC * x * x)));
}

__device__ inline float slope_of(int kind, float x) {
  const float gate = gate_of(kind, x);
  if (kind == GELU) return gate + x * expf(-0.5f * x * x) * 0.3989422804f;
  if (kind == SILU) return gate * (1 + x * (1 - gate));
  const float near = fminf(fmaxf(x, -20), 20);  // Beyond, the cube may overflow.
  return gate + gate * (1 - gate) * TANH_GAIN * near * (1 + 3 * TANH_CUBIC * near * near);
}

// x plus the bias, if there is one. A row is `packs` accesses long.
__device__ inline Floats biased(Either x, const Floats* bias, int packs, long long at) {
  Floats xs = x[at];
  if (!bias) return xs;
  const Floats biases = bias[at % packs];
  EACH(i, V) xs.at[i] += biases.at[i];
  return xs;
}

KERNEL self_gate(int kind, const Floats* x, const Elements* rounded_x, const Floats* bias,
                 int packs, Elements* y, long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  const Floats xs = biased({x, rounded_x}, bias, packs, at);
  y[at] = elements_of([&](int i) { return xs.at[i] * gate_of(kind, xs.at[i]); });
}

KERNEL self_gate_grad(int kind, const Floats* dy, const Elements* rounded_dy, const Floats* x,
                      const Elements* rounded_x, const Floats* bias, int packs, Elements* dx,
                      long long count) {
  const long long at = thread_index();
  if (at >= count) return;
  const Floats xs = biased({x, rounded_x}, bias, packs, at), dys = Either{dy, rounded_dy}[at];
  dx[at] = elements_of([&](int i) { return dys.at[i] * slope_of(kind, xs.at[i]); });
}
