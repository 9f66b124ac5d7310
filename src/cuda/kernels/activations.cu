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
