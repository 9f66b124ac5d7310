// What attention does between cuBLAS's products. cuda/attention.py describes the layouts.
#include "element.cuh"

// A (batch, key heads * group, length, width) tensor whose last axis has no gaps.
struct Heads {
  long long stride[3];
  int key_heads, group, length, width;

  // Where it has the elements that are number `at` in its stacked form.
  __device__ long long place(long long at) const {
    const long long row = at / (width / V), position = row / group, matrix = position / length;
    const long long head = matrix % key_heads * group + row % group;
    const long long start =
        matrix / key_heads * stride[0] + head * stride[1] + position % length * stride[2];
    return start / V + at % (width / V);
  }
};

KERNEL stack_heads(const Floats* x, Elements* stacked, long long count, Heads heads) {
  const long long at = thread_index();
  if (at >= count) return;
  const Floats xs = x[heads.place(at)];
  stacked[at] = elements_of([&](int i) { return xs.at[i]; });
}

KERNEL unstack_heads(const Floats* stacked, Elements* y, long long count, Heads heads) {
  const long long at = thread_index();
  if (at >= count) return;
  const Floats xs = stacked[at];
  y[heads.place(at)] = elements_of([&](int i) { return xs.at[i]; });
}

// The scores of `queries` queries from `first` on, with `keys` keys in rows of `pitch` elements.
struct Tile {
  long long bias_stride[4], key, rows;
  int key_heads, group, length, first, queries, keys, pitch;
  int ahead;  // Query t sees the keys up to t + ahead.
  unsigned least_kept;
  float gain, scale;
};

// The finaliser of MurmurHash3, as in backend/attention.py.
__device__ inline unsigned mixed(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

// One query of one head, which a warp takes. A graph's dropout key is `live`.
struct Query {
  const float* bias;
  long long bias_step, start;
  int visible;
  unsigned seed, least_kept;
  float gain, scale;

  __device__ Query(long long row, const float* biases, const long long* live, const Tile& tile)
      : bias(biases), bias_step(tile.bias_stride[3]), start(row * (tile.pitch / V)),
        least_kept(tile.least_kept), gain(tile.gain), scale(tile.scale) {
    const long long matrix = row / tile.group / tile.queries, example = matrix / tile.key_heads;
    const int t = tile.first + row / tile.group % tile.queries, member = row % tile.group;
    const int head = matrix % tile.key_heads * tile.group + member;
    if (bias)
      bias += example * tile.bias_stride[0] + head * tile.bias_stride[1] + t * tile.bias_stride[2];
    visible = min(tile.keys, t + tile.ahead + 1);
    const unsigned long long key = live ? *live : tile.key;
    const unsigned number = (matrix * tile.group + member) * tile.length + t;
    seed = mixed(mixed(number ^ unsigned(key)) + unsigned(key >> 32));
  }

  // What a row holds beyond the keys that it sees is never used.
  __device__ Floats scores(const Floats* products, int at) const {
    Floats xs = {};
    if (at * V < visible) xs = products[start + at];
    EACH(i, V) {
      const int key = at * V + i;
      if (key >= visible) xs.at[i] = minus_infinity();
      else xs.at[i] = xs.at[i] * scale + (bias ? bias[key * bias_step] : 0);
    }
    return xs;
  }

  __device__ float kept(int key) const {
    return !least_kept || mixed(seed + key * 0x9E3779B9u) >= least_kept ? gain : 0;
  }

  // The gradient of the weights, from that of the ones that dropout left.
  __device__ Floats slopes(const Floats* dused, int at) const {
    Floats ds = {};
    if (at * V < visible) ds = dused[start + at];
    EACH(i, V) ds.at[i] = at * V + i < visible ? ds.at[i] * kept(at * V + i) : 0;
    return ds;
  }
};

#define EACH_PACK(at, length) for (int at = threadIdx.x % 32; at * V < length; at += 32)

// A query that sees no key has weights of zero.
__device__ inline float reciprocal(float total) { return total == 0 ? 0 : 1 / total; }

// `used` is softmax's weights after dropout.
KERNEL attention_weights(const Floats* products, const float* bias, const long long* live,
                         Elements* used, Tile tile) {
  const long long row = thread_index() / 32;
  if (row >= tile.rows) return;
  const Query query(row, bias, live, tile);
  Exponentials terms;
  EACH_PACK(at, query.visible) {
    const Floats xs = query.scores(products, at);
    terms.make_room_for(xs.at);
    EACH(i, V) terms.total += terms.of(xs.at[i]);
  }
  terms.raise_top(warp_max(terms.top));
  const float share = reciprocal(warp_sum(terms.total));
  EACH_PACK(at, tile.keys) {
    const Floats xs = query.scores(products, at);
    used[query.start + at] =
        elements_of([&](int i) { return terms.of(xs.at[i]) * share * query.kept(at * V + i); });
  }
}

// The same again, and the gradient of the products from that of `used`.
KERNEL attention_weights_grad(const Floats* products, const Floats* dused, const float* bias,
                              const long long* live, Elements* used, Elements* dproducts,
                              Tile tile) {
  const long long row = thread_index() / 32;
  if (row >= tile.rows) return;
  const Query query(row, bias, live, tile);
  Exponentials terms;
  float mean_slope = 0;
  EACH_PACK(at, query.visible) {
    const Floats xs = query.scores(products, at), ds = query.slopes(dused, at);
    mean_slope *= terms.make_room_for(xs.at);
    EACH(i, V) {
      const float term = terms.of(xs.at[i]);
      terms.total += term, mean_slope += term * ds.at[i];
    }
  }
  mean_slope *= terms.raise_top(warp_max(terms.top));
  const float share = reciprocal(warp_sum(terms.total));
  mean_slope = warp_sum(mean_slope) * share;
  EACH_PACK(at, tile.keys) {
    Floats weights = query.scores(products, at);
    const Floats ds = query.slopes(dused, at);
    EACH(i, V) weights.at[i] = terms.of(weights.at[i]) * share;
    used[query.start + at] =
        elements_of([&](int i) { return weights.at[i] * query.kept(at * V + i); });
    dproducts[query.start + at] =
        elements_of([&](int i) { return weights.at[i] * (ds.at[i] - mean_slope) * tile.scale; });
  }
}
