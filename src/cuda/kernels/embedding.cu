// The rows of a table. A bad index becomes `length`, which stands for a row of zeros.
#include "labels.cuh"

KERNEL check_indices(const int* indices, int* rows, long long* complaint, long long count,
                     int length, int is_float) {
  const long long at = thread_index();
  if (at >= count) return;
  const double index = exact_number(indices[at], is_float);
  const bool good = is_index(index, length);
  if (!good) complain_of_index(complaint, index, length);
  rows[at] = good ? int(index) : length;
}

// A warp for each of the `count` rows. It moves bits.
KERNEL take_rows(const int* table, const int* rows, int* y, long long count, int length,
                 long long width) {
  const long long at = thread_index() / 32;
  if (at >= count) return;
  const int row = rows[at];
  for (long long i = threadIdx.x % 32; i < width; i += 32)
    y[at * width + i] = row < length ? table[row * width + i] : 0;
}
