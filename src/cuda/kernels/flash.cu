// What goes before and after cuDNN's flash attention.
//
// With minus infinity in the mask, a query that sees no key would have no finite statistic for the
// backward pass to subtract. So a hidden key's score is lowered by 32768, which gives it a weight
// of exactly zero beside any visible key, and a blind query is known by its statistic.

constexpr float LOWERING = 32768;
constexpr unsigned short LOWERED_FLOAT16 = 0xf800, LOWERED_BFLOAT16 = 0xc700;

// The source's strides, and the last three lengths of the result, whose rows are padded.
struct Mask {
  long long stride[4];
  int heads, queries, pitch, keys;
};

KERNEL finite_mask(const float* mask, unsigned short* y, long long count, int is_float16,
                   Mask how) {
  const long long at = thread_index();
  if (at >= count) return;
  const long long key = at % how.pitch, row = at / how.pitch, matrix = row / how.queries;
  mask += matrix / how.heads * how.stride[0] + matrix % how.heads * how.stride[1] +
          row % how.queries * how.stride[2];
  const bool visible = key < how.keys && mask[key * how.stride[3]] == 0;
  y[at] = visible ? 0 : is_float16 ? LOWERED_FLOAT16 : LOWERED_BFLOAT16;
}

// A blind query gets zeros, and a statistic that makes all its weights zero in the backward pass.
// y has each position's heads together.
KERNEL clear_blind_queries(unsigned short* y, float* statistics, long long rows, int heads,
                           int queries, int width) {
  const long long row = thread_index();
  if (row >= rows || !(statistics[row] < -LOWERING / 2)) return;
  statistics[row] = LOWERING;
  const long long matrix = row / queries, position = matrix / heads * queries + row % queries;
  y += (position * heads + matrix % heads) * width;
  for (int i = 0; i < width; i++) y[i] = 0;
}

// For dropout's generator, 16 bytes apart. A graph's key is `live`.
KERNEL seed_and_offset(long long key, const long long* live, long long* words) {
  if (thread_index() == 0) words[0] = live ? *live : key, words[2] = 0;
}
