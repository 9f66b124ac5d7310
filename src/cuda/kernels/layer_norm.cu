// Layer norm, with a warp for each row of `width` elements. With no `mean` it is RMS norm.
// A row is read more than once, from the cache. channels.cu sums the parameters' gradients.
#include "element.cuh"

#define EACH_PACK(at) for (int at = threadIdx.x % 32; at < width / V; at += 32)

// With `total`, the input is x + addend + residual, and is stored there. The residual may be null,
// and x may be rounded.
KERNEL layer_norm(const Floats* x, const Elements* rounded_x, const Floats* addend,
                  const Floats* residual, Floats* total, const Floats* scale, const Floats* bias,
                  Elements* y, float* mean, float* inverse_std, long long rows, int width,
                  float epsilon) {
  const long long row = thread_index() / 32, start = row * (width / V);
  if (row >= rows) return;
  auto input = [&](int at) {
    Floats xs = Either{x, rounded_x}[start + at], addends = {}, residuals = {};
    if (!total) return xs;
    addends = addend[at];
    if (residual) residuals = residual[start + at];
    EACH(i, V) xs.at[i] = xs.at[i] + addends.at[i] + residuals.at[i];
    return xs;
  };
  const float pivot = input(0).at[0];  // About it a constant row sums to zero exactly.
  if (total) {
    EACH_PACK(at) total[start + at] = input(at);
    x = total;  // A thread reads only what it has written itself.
  }
  x += start, y += start;
  float centre = 0, squares = 0;
  if (mean) {
    EACH_PACK(at) {
      const Floats xs = x[at];
      EACH(i, V) centre += xs.at[i] - pivot;
    }
    centre = pivot + warp_sum(centre) / width;
  }
  EACH_PACK(at) {
    const Floats xs = x[at];
    EACH(i, V) squares += (xs.at[i] - centre) * (xs.at[i] - centre);
  }
  const float gain = rsqrtf(warp_sum(squares) / width + epsilon);
  EACH_PACK(at) {
    Floats xs = x[at], scales = scale[at], biases = {};
    if (bias) biases = bias[at];
    y[at] = elements_of([&](int i) {
      return (xs.at[i] - centre) * gain * scales.at[i] + biases.at[i];
    });
  }
  if (threadIdx.x % 32) return;
  inverse_std[row] = gain;
  if (mean) mean[row] = centre;
}

KERNEL layer_norm_input_grad(const Elements* dy, const Floats* x, const Floats* scale,
                             const float* mean, const float* inverse_std, Floats* dx,
                             long long rows, int width) {
  const long long row = thread_index() / 32;
  if (row >= rows) return;
  dy += row * (width / V), x += row * (width / V), dx += row * (width / V);
  const float centre = mean ? mean[row] : 0, gain = inverse_std[row];
  float level = 0, slope = 0;
  EACH_PACK(at) {
    const Elements dys = dy[at];
    const Floats xs = x[at], scales = scale[at];
    EACH(i, V) {
      const float g = dys[i] * scales.at[i];
      level += g, slope += g * (xs.at[i] - centre) * gain;
    }
  }
  level = mean ? warp_sum(level) / width : 0, slope = warp_sum(slope) / width;
  EACH_PACK(at) {
    const Elements dys = dy[at];
    const Floats xs = x[at], scales = scale[at];
    Floats dxs;
    EACH(i, V)
      dxs.at[i] = gain * (dys[i] * scales.at[i] - level - (xs.at[i] - centre) * gain * slope);
    dx[at] = dxs;
  }
}
