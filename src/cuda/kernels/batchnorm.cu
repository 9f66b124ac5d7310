// Batch norm over x[rows][channels]: a reduction and a map each way.
//
// A thread takes V adjacent channels, where V is `width`: 4, or 1 if that does not divide them.
// LANES threads span a tile of channels, and a block takes ROWS rows of its tile at a time. The
// grid has a whole number of blocks for each tile. backend/grids.py repeats these numbers.

constexpr int THREADS = 256, LANES = 8, ROWS = THREADS / LANES;
constexpr int UNROLL = 4;  // The rows that a thread loads before it uses any.

#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

#define EACH_CHUNK(at)                                                                            \
  for (int base = at.group * ROWS * UNROLL + threadIdx.x / LANES; at.live && base < at.rows; \
       base += at.groups * ROWS * UNROLL)
#define EACH_ROW(at) EACH(u, UNROLL) if (int row = base + u * ROWS; row < at.rows)

// Where a thread works. Reductions walk the rows backwards, so that each kernel starts on what the
// one before left in L2.
template <int V> struct Place {
  static constexpr int TILE = LANES * V;
  int rows, channels;
  bool backwards;
  int tiles = (channels + TILE - 1) / TILE, tile = blockIdx.x % tiles;
  int groups = gridDim.x / tiles, group = blockIdx.x / tiles;
  int first = tile * TILE + threadIdx.x % LANES * V;
  bool live = first < channels;

  __device__ long long offset(int row) const {
    return (long long)(backwards ? rows - 1 - row : row) * channels + first;
  }
  __device__ Pack<V> load(const float* x, int row) const {
    return *(const Pack<V>*)(x + offset(row));
  }
  __device__ void store(float* y, int row, Pack<V> pack) const {
    *(Pack<V>*)(y + offset(row)) = pack;
  }
};

// Thread t < LANES * V gets the block's sums for the tile's channel t.
template <int V> __device__ float2 block_sum(float2 (&sums)[V]) {
  __shared__ float2 warps[THREADS / 32][LANES * V];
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
  if (t < LANES * V) EACH(w, THREADS / 32) total.x += warps[w][t].x, total.y += warps[w][t].y;
  return total;
}

// A tile's last block to finish adds all its partial sums in a fixed order, which is deterministic
// and takes no further launch. Tickets start at zero and wrap back to it.
// Returns the channel whose `total` this thread holds, or -1.
template <int V>
__device__ int grid_sum(const Place<V>& at, float2 (&sums)[V], float2* partials, unsigned* tickets,
                        float2& total) {
  const int t = threadIdx.x, TILE = LANES * V;
  const unsigned last = at.groups - 1;
  partials += at.tile * at.groups * TILE;
  total = block_sum(sums);
  if (t < TILE) {
    partials[at.group * TILE + t % V * LANES + t / V] = total;
    __threadfence();
  }
  __syncthreads();
  if (!__syncthreads_or(t == 0 && atomicInc(tickets + at.tile, last) == last)) return -1;
  __threadfence();
  EACH(i, V) sums[i] = {};
  for (int group = t / LANES; group < at.groups; group += ROWS) EACH(i, V) {
    float2 part = __ldcg(partials + group * TILE + i * LANES + t % LANES);
    sums[i].x += part.x, sums[i].y += part.y;
  }
  total = block_sum(sums);
  return t < TILE && at.tile * TILE + t < at.channels ? at.tile * TILE + t : -1;
}

// Sums are taken about one of the channel's values, so that a large mean does not cancel. It is
// the median of three, since about an outlier they would cancel just as badly.
__device__ inline float pivot_of(const float* channel, int rows, int channels) {
  long long third = (long long)(rows / 3) * channels;
  float a = channel[0], b = channel[third], c = channel[2 * third];
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

__device__ inline float inverse_std(float variance, float epsilon) {
  return 1 / sqrtf(variance + epsilon);
}

template <int V>
__device__ void moments(Place<V> at, const float* x, float* mean, float* variance, float2* partials,
                        unsigned* tickets) {
  float pivot[V];
  if (at.live) EACH(i, V) pivot[i] = pivot_of(x + at.first + i, at.rows, at.channels);
  float2 sums[V] = {}, total;
  EACH_CHUNK(at) {
    Pack<V> xs[UNROLL];
    EACH_ROW(at) xs[u] = at.load(x, row);
    EACH_ROW(at) EACH(i, V) {
      float distance = xs[u].at[i] - pivot[i];
      sums[i].x += distance, sums[i].y += distance * distance;
    }
  }
  const int c = grid_sum(at, sums, partials, tickets, total);
  if (c < 0) return;
  float shift = total.x / at.rows, spread = total.y / at.rows - shift * shift;
  mean[c] = pivot_of(x + c, at.rows, at.channels) + shift;
  variance[c] = spread < 0 ? 0 : spread;  // Keeps a NaN.
}

template <int V>
__device__ void normalize(Place<V> at, const float* x, const float* mean, const float* variance,
                          const float* scale, const float* bias, float epsilon, float* y) {
  float centre[V], gain[V], shift[V];
  if (at.live) EACH(i, V) {
    const int c = at.first + i;
    centre[i] = mean[c], gain[i] = scale[c] * inverse_std(variance[c], epsilon), shift[i] = bias[c];
  }
  EACH_CHUNK(at) {
    Pack<V> xs[UNROLL], out;
    EACH_ROW(at) xs[u] = at.load(x, row);
    EACH_ROW(at) {
      EACH(i, V) out.at[i] = (xs[u].at[i] - centre[i]) * gain[i] + shift[i];
      at.store(y, row, out);
    }
  }
}

template <int V>
__device__ void parameter_grad(Place<V> at, const float* dy, const float* x, const float* mean,
                               const float* variance, float epsilon, float* dscale, float* dbias,
                               float2* partials, unsigned* tickets) {
  float centre[V];
  if (at.live) EACH(i, V) centre[i] = mean[at.first + i];
  float2 sums[V] = {}, total;
  EACH_CHUNK(at) {
    Pack<V> xs[UNROLL], dys[UNROLL];
    EACH_ROW(at) xs[u] = at.load(x, row), dys[u] = at.load(dy, row);
    EACH_ROW(at) EACH(i, V) {
      sums[i].x += dys[u].at[i], sums[i].y += dys[u].at[i] * (xs[u].at[i] - centre[i]);
    }
  }
  const int c = grid_sum(at, sums, partials, tickets, total);
  if (c >= 0) dbias[c] = total.x, dscale[c] = total.y * inverse_std(variance[c], epsilon);
}

template <int V>
__device__ void input_grad(Place<V> at, const float* dy, const float* x, const float* mean,
                           const float* variance, const float* scale, float epsilon,
                           const float* dscale, const float* dbias, float* dx) {
  float centre[V], gain[V], level[V], slope[V];
  if (at.live) EACH(i, V) {
    const int c = at.first + i;
    const float inverse = inverse_std(variance[c], epsilon);
    centre[i] = mean[c], gain[i] = scale[c] * inverse;
    level[i] = dbias[c] / at.rows, slope[i] = dscale[c] / at.rows * inverse;
  }
  EACH_CHUNK(at) {
    Pack<V> xs[UNROLL], dys[UNROLL], out;
    EACH_ROW(at) xs[u] = at.load(x, row), dys[u] = at.load(dy, row);
    EACH_ROW(at) {
      EACH(i, V) {
        out.at[i] = gain[i] * (dys[u].at[i] - level[i] - (xs[u].at[i] - centre[i]) * slope[i]);
      }
      at.store(dx, row, out);
    }
  }
}

#define BY_WIDTH(function, backwards, ...)                                    \
  if (width == 4) function(Place<4>{rows, channels, backwards}, __VA_ARGS__); \
  else function(Place<1>{rows, channels, backwards}, __VA_ARGS__)

KERNEL channel_moments(int rows, int channels, int width, const float* x, float* mean,
                       float* variance, float2* partials, unsigned* tickets) {
  BY_WIDTH(moments, true, x, mean, variance, partials, tickets);
}

KERNEL batch_norm(int rows, int channels, int width, const float* x, const float* mean,
                  const float* variance, const float* scale, const float* bias, float epsilon,
                  float* y) {
  BY_WIDTH(normalize, false, x, mean, variance, scale, bias, epsilon, y);
}

KERNEL batch_norm_parameter_grad(int rows, int channels, int width, const float* dy, const float* x,
                                 const float* mean, const float* variance, float epsilon,
                                 float* dscale, float* dbias, float2* partials, unsigned* tickets) {
  BY_WIDTH(parameter_grad, true, dy, x, mean, variance, epsilon, dscale, dbias, partials, tickets);
}

KERNEL batch_norm_input_grad(int rows, int channels, int width, const float* dy, const float* x,
                             const float* mean, const float* variance, const float* scale,
                             float epsilon, const float* dscale, const float* dbias, float* dx) {
  BY_WIDTH(input_grad, false, dy, x, mean, variance, scale, epsilon, dscale, dbias, dx);
}
