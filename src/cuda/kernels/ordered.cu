// Scattering in a fixed order, where CuPy's would depend on which thread comes first.

// dx[outer][indices[j]][inner] += dy[outer][j][inner], for j in order. dx has `length` places along
// the axis. They are dealt out to `parts` threads, a power of two, each of which reads all indices.
KERNEL add_in_order(const float* dy, const int* indices, float* dx, long long outer,
                    long long count, long long length, long long inner, int parts) {
  const long long at = thread_index(), slice = at / inner / parts;
  if (slice >= outer) return;
  const int part = at / inner % parts;
  dy += slice * count * inner + at % inner, dx += slice * length * inner + at % inner;
  for (long long j = 0; j < count; j++) {
    const int index = indices[j];
    if ((index & (parts - 1)) == part) dx[index * inner] += dy[j * inner];
  }
}

// last[p], which starts at zero, becomes the last j at which positions[j] is p.
KERNEL find_last(const int* positions, int* last, int count) {
  const long long j = thread_index();
  if (j < count) atomicMax(last + positions[j], int(j));
}
