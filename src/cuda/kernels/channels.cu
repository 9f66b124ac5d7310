// Batch norm or a bias, then a residual, then ReLU, over x[rows][channels]: a reduction and a map
// each way. A null pointer leaves its feature out.
//
// A thread takes V adjacent channels. LANES threads span a tile of channels, and a block takes ROWS
// rows of its tile at a time. The grid has a whole number of blocks, its groups, for each tile.
// channels.pyx repeats these numbers.
#include "element.cuh"

constexpr int THREADS = 256, LANES = 8, ROWS = THREADS / LANES, TILE = LANES * V;
constexpr int UNROLL = 4;  // The rows that a thread loads before it uses any.
constexpr int SHARED_TILES = 1024;  // With more tiles than this, each has one block.

#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

#define EACH_CHUNK(at)                                                                       \
  for (int base = at.group * ROWS * UNROLL + threadIdx.x / LANES; at.live && base < at.rows; \
       base += at.groups * ROWS * UNROLL)
#define EACH_ROW(at) EACH(u, UNROLL) if (int row = base + u * ROWS; row < at.rows)

// Where a thread works. Reductions walk the rows backwards, so that each kernel starts on what the
// one before left in L2.
struct Place {
  int rows, channels;
  bool backwards;
  int tiles = (channels + TILE - 1) / TILE, tile = blockIdx.x % tiles;
  int groups = gridDim.x / tiles, group = blockIdx.x / tiles;
  int lane = threadIdx.x % LANES, first = tile * TILE + lane * V;
  bool live = first < channels;

  __device__ long long flipped(int row) const { return backwards ? rows - 1 - row : row; }
  __device__ long long elements(int row) const { return flipped(row) * (channels / V) + first / V; }
  // A byte of the mask has a bit for each of a thread's elements, set if it is positive. The bytes
  // go tile by tile, so that those of a warp are adjacent.
  __device__ long long bits(int row) const {
    return ((long long)tile * rows + flipped(row)) * LANES + lane;
  }
};

// Thread t < TILE gets the block's sums for the tile's channel t.
__device__ inline float2 block_sum(float2 (&sums)[V]) {
  __shared__ float2 warps[THREADS / 32][TILE];
  const int t = threadIdx.x;
  EACH(i, V) {
    for (int step = LANES; step < 32; step *= 2) {
      sums[i].x += __shfl_xor_sync(~0u, sums[i].x, step);
      sums[i].y += __shfl_xor_sync(~0u, sums[i].y, step);
    }
    if (t % 32 < LANES) warps[t / 32][t % 32 * V + i] = sums[i];
  }
  __syncthreads();
  float2 total = {};
  if (t < TILE) EACH(w, THREADS / 32) total.x += warps[w][t].x, total.y += warps[w][t].y;
  return total;
}

__device__ unsigned tickets[SHARED_TILES];

// A tile's last block to finish adds all its partial sums in a fixed order, which is deterministic
// and takes no further launch. Returns the channel whose `total` this thread holds, or -1.
__device__ inline int grid_sum(const Place& at, float2 (&sums)[V], float2* partials,
                               float2& total) {
  const int t = threadIdx.x;
  total = block_sum(sums);
  if (at.groups > 1) {
    partials += at.tile * at.groups * TILE;
    if (t < TILE) {
      partials[at.group * TILE + t % V * LANES + t / V] = total;
      __threadfence();
    }
    if (!is_last_block(tickets + at.tile, at.groups)) return -1;
    EACH(i, V) sums[i] = {};
    for (int group = t / LANES; group < at.groups; group += ROWS) EACH(i, V) {
      float2 part = __ldcg(partials + group * TILE + i * LANES + at.lane);
      sums[i].x += part.x, sums[i].y += part.y;
    }
    total = block_sum(sums);
  }
  return t < TILE && at.tile * TILE + t < at.channels ? at.tile * TILE + t : -1;
}

__device__ inline float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// Each running statistic becomes `keep` times itself plus its gain times the batch's.
// Sums are taken about one of the channel's values, so that a large mean does not cancel. It is
// the median of three, since about an outlier they would cancel just as badly.
KERNEL channel_moments(int rows, int channels, const Elements* x, float* mean, float* variance,
                       float* running_mean, float* running_variance, float keep, float mean_gain,
                       float variance_gain, float2* partials) {
  __shared__ float pivots[TILE];
  const Place at{rows, channels, true};
  float pivot[V];
  if (at.live) {
    const Elements a = x[at.elements(0)], b = x[at.elements(rows / 3)];
    const Elements c = x[at.elements(rows / 3 * 2)];
    EACH(i, V) pivot[i] = median(a[i], b[i], c[i]);
    if (threadIdx.x < LANES) EACH(i, V) pivots[at.lane * V + i] = pivot[i];
  }
  float2 sums[V] = {}, total;
  EACH_CHUNK(at) {
    Elements xs[UNROLL];
    EACH_ROW(at) xs[u] = x[at.elements(row)];
    EACH_ROW(at) EACH(i, V) {
      const float distance = xs[u][i] - pivot[i];
      sums[i].x += distance, sums[i].y += distance * distance;
    }
  }
  const int c = grid_sum(at, sums, partials, total);
  if (c < 0) return;
  const float shift = total.x / rows, centre = pivots[threadIdx.x] + shift;
  float spread = total.y / rows - shift * shift;
  if (spread < 0) spread = 0;  // Keeps a NaN.
  mean[c] = centre, variance[c] = spread;
  if (!running_mean) return;
  running_mean[c] = keep * running_mean[c] + mean_gain * centre;
  running_variance[c] = keep * running_variance[c] + variance_gain * spread;
}

// With a mask to fill, it ends in ReLU.
KERNEL affine(int rows, int channels, const Elements* x, const float* mean, const float* variance,
              const float* scale, float epsilon, const float* bias, const Elements* residual,
              Elements* y, unsigned char* mask) {
  const Place at{rows, channels, false};
  float centre[V], gain[V], shift[V];
  if (at.live) {
    EACH(i, V) centre[i] = 0, gain[i] = 1, shift[i] = bias[at.first + i];
    if (mean) EACH(i, V) {
      const int c = at.first + i;
      centre[i] = mean[c], gain[i] = scale[c] * rsqrtf(variance[c] + epsilon);
    }
  }
  EACH_CHUNK(at) {
    Elements xs[UNROLL], residuals[UNROLL] = {};
    EACH_ROW(at) {
      xs[u] = x[at.elements(row)];
      if (residual) residuals[u] = residual[at.elements(row)];
    }
    EACH_ROW(at) {
      unsigned bits = 0;
      y[at.elements(row)] = elements_of([&](int i) {
        const float value = (xs[u][i] - centre[i]) * gain[i] + shift[i] + residuals[u][i];
        bits |= (value > 0) << i;
        return mask && value < 0 ? 0 : value;  // Keeps a NaN, which fmaxf would hide.
      });
      if (mask) mask[at.bits(row)] = bits;
    }
  }
}

// The gradient g is first + second where the mask is set. This sums it into dbias, and with the
// normalised x into dscale. Only `first`, `dbias` and `partials` may not be null.
// In float32 it can also round g into `twin`, for the products that read it next.
KERNEL channel_grads(int rows, int channels, const Elements* first, const Elements* second,
                     const unsigned char* mask, Elements* g, const Elements* x, const float* mean,
                     const float* variance, float epsilon, float* dscale, float* dbias,
                     float2* partials, Several<unsigned short>* twin) {
  const Place at{rows, channels, true};
  float centre[V] = {};
  if (at.live && x) EACH(i, V) centre[i] = mean[at.first + i];
  float2 sums[V] = {}, total;
  EACH_CHUNK(at) {
    Elements firsts[UNROLL], seconds[UNROLL] = {}, xs[UNROLL] = {};
    unsigned bits[UNROLL];
    EACH_ROW(at) {
      firsts[u] = first[at.elements(row)], bits[u] = mask ? mask[at.bits(row)] : ~0u;
      if (second) seconds[u] = second[at.elements(row)];
      if (x) xs[u] = x[at.elements(row)];
    }
    EACH_ROW(at) {
      // The sums are of g as it is stored, so that the input's gradient sums to zero.
      const Elements gs =
          elements_of([&](int i) { return bits[u] >> i & 1 ? firsts[u][i] + seconds[u][i] : 0; });
      EACH(i, V) sums[i].x += gs[i], sums[i].y += gs[i] * (xs[u][i] - centre[i]);
      if (g) g[at.elements(row)] = gs;
      if (!BF16 && twin) {
        Several<unsigned short> rounded;
        EACH(i, V) rounded.at[i] = rounded_to_bfloat16(gs[i]);
        twin[at.elements(row)] = rounded;
      }
    }
  }
  const int c = grid_sum(at, sums, partials, total);
  if (c < 0) return;
  dbias[c] = total.x;
  if (x) dscale[c] = total.y * rsqrtf(variance[c] + epsilon);
}

KERNEL norm_input_grad(int rows, int channels, const Elements* dy, const unsigned char* mask,
                       const Elements* x, const float* mean, const float* variance,
                       const float* scale, float epsilon, const float* dscale, const float* dbias,
                       Elements* dx) {
  const Place at{rows, channels, false};
  const float share = 1.f / rows;
  float centre[V], gain[V], level[V], slope[V];
  if (at.live) EACH(i, V) {
    const int c = at.first + i;
    const float inverse_std = rsqrtf(variance[c] + epsilon);
    centre[i] = mean[c], gain[i] = scale[c] * inverse_std;
    level[i] = dbias[c] * share, slope[i] = dscale[c] * share * inverse_std;
  }
  EACH_CHUNK(at) {
    Elements xs[UNROLL], dys[UNROLL];
    unsigned bits[UNROLL];
    EACH_ROW(at) {
      xs[u] = x[at.elements(row)], dys[u] = dy[at.elements(row)];
      bits[u] = mask ? mask[at.bits(row)] : ~0u;
    }
    EACH_ROW(at) dx[at.elements(row)] = elements_of([&](int i) {
      const float g = bits[u] >> i & 1 ? dys[u][i] : 0;
      return gain[i] * (g - level[i] - (xs[u][i] - centre[i]) * slope[i]);
    });
  }
}

// The parameters' gradients of layer norm, whose statistics belong to rows. `mean` may be null.
KERNEL layer_norm_parameter_grads(int rows, int channels, const Elements* dy, const Floats* x,
                                  const float* mean, const float* inverse_std, float* dscale,
                                  float* dbias, float2* partials) {
  const Place at{rows, channels, true};
  float2 sums[V] = {}, total;
  EACH_CHUNK(at) {
    Elements dys[UNROLL];
    Floats xs[UNROLL];
    EACH_ROW(at) dys[u] = dy[at.elements(row)], xs[u] = x[at.elements(row)];
    EACH_ROW(at) {
      const float centre = mean ? mean[at.flipped(row)] : 0, gain = inverse_std[at.flipped(row)];
      EACH(i, V) sums[i].x += dys[u][i], sums[i].y += dys[u][i] * (xs[u].at[i] - centre) * gain;
    }
  }
  const int c = grid_sum(at, sums, partials, total);
  if (c >= 0) dbias[c] = total.x, dscale[c] = total.y;
}
