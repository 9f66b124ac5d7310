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

__device__ inline long long source_of(long long i, const Walk& walk) {
  long long offset = 0;
  for (int axis = 3; axis >= 0; axis--) {
    offset += i % walk.length[axis] * walk.stride[axis];
    i /= walk.length[axis];
  }
  return offset;
}

// Moves bits, so it serves int32 too.
KERNEL copy(const int* source, int* target, long long size, Walk walk) {
  long long i = thread_index();
  if (i < size) target[i] = source[source_of(i, walk)];
}

// From bfloat16 to float32.
KERNEL copy_widening(const unsigned short* source, unsigned* target, long long size, Walk walk) {
  long long i = thread_index();
  if (i < size) target[i] = unsigned(source[source_of(i, walk)]) << 16;
}
