// Rotary positions of a (batch, heads, length, width) tensor whose last axis has no gaps.

struct Turning {
  long long stride[3];
  long long table_stride;  // From one example's angles to the next one's.
  int heads, length, width, pairs;
};

// A warp for each of the `rows` heads. Backward, `sign` is -1.
KERNEL rotate(const float* x, const float* cos, const float* sin, float* y, long long rows,
              float sign, Turning how) {
  const long long row = thread_index() / 32;
  if (row >= rows) return;
  const long long at[3] = {row / how.heads / how.length, row % how.heads,
                           row / how.heads % how.length};
  EACH(axis, 3) x += at[axis] * how.stride[axis], y += at[axis] * how.stride[axis];
  const long long angles = at[0] * how.table_stride + at[2] * how.pairs;
  for (int i = threadIdx.x % 32; i < how.pairs; i += 32) {
    const float c = cos[angles + i], s = sign * sin[angles + i];
    const float first = x[i], second = x[i + how.pairs];
    y[i] = first * c - second * s, y[i + how.pairs] = second * c + first * s;
  }
  for (int i = 2 * how.pairs + threadIdx.x % 32; i < how.width; i += 32) y[i] = x[i];
}
