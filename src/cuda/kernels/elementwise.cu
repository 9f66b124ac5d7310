// A thread for each element of the result.

KERNEL fill(float* y, long long size, float value) {
  long long i = thread_index();
  if (i < size) y[i] = value;
}

// The axes in the order of the target's memory, outermost first, with the source's strides.
struct Walk {
  long long length[4];
  long long stride[4];
};

// Moves bits, so it serves int32 too.
KERNEL copy(const int* source, int* target, long long size, Walk walk) {
  long long i = thread_index();
  if (i >= size) return;
  long long rest = i, offset = 0;
  for (int axis = 3; axis >= 0; axis--) {
    offset += rest % walk.length[axis] * walk.stride[axis];
    rest /= walk.length[axis];
  }
  target[i] = source[offset];
}

// x may be y.
KERNEL add_bias(const float* x, const float* bias, float* y, long long size, int channels) {
  long long i = thread_index();
  if (i < size) y[i] = x[i] + bias[i % channels];
}

// y[i] is the sum of x[i], x[i + width], ... A few folds sum a column, always in the same order.
KERNEL fold(const float* x, float* y, long long size, long long width) {
  long long i = thread_index();
  if (i >= width) return;
  float total = 0;
#pragma unroll 8
  for (long long at = i; at < size; at += width) total += x[at];
  y[i] = total;
}
