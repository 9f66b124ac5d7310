// Sparse exchange. A value's key is its magnitude and then its distance from the end, so no two
// keys are equal. The k-th largest is found a byte at a time, by counting: nothing is sorted.

typedef unsigned long long u64;

constexpr int DIGITS = 256;  // One for each thread of a block.

// Starts as zeros.
struct Search {
  u64 prefix;  // The bytes of the k-th key that are known.
  u64 above;   // How many keys are known to be larger.
  u64 counts[DIGITS];
};

__device__ inline int magnitude(float value) { return __float_as_int(value) & 0x7fffffff; }

__device__ inline u64 key_of(float value, long long i, long long size, int index_bits) {
  return (u64)magnitude(value) << index_bits | (u64)(size - 1 - i);
}

KERNEL fill_words(int* words, long long size, int value) {
  long long i = thread_index();
  if (i < size) words[i] = value;
}

KERNEL add_residual(float* values, const float* residual, long long size) {
  long long i = thread_index();
  if (i < size) values[i] += residual[i];
}

// Counts the byte at `shift` of the keys that begin with the prefix.
KERNEL count_digits(const float* values, Search* search, long long size, int index_bits,
                    int shift) {
  __shared__ unsigned counts[DIGITS];
  counts[threadIdx.x] = 0;
  __syncthreads();
  u64 prefix = search->prefix;
  for (long long i = thread_index(); i < size; i += (long long)gridDim.x * blockDim.x) {
    u64 head = key_of(values[i], i, size, index_bits) >> shift;
    if (head / DIGITS == prefix) atomicAdd(&counts[head % DIGITS], 1u);
  }
  __syncthreads();
  if (counts[threadIdx.x]) atomicAdd(&search->counts[threadIdx.x], (u64)counts[threadIdx.x]);
}

// One block. It extends the prefix, and clears the counts.
KERNEL choose_digit(Search* search, long long k) {
  __shared__ u64 counts[DIGITS];
  u64 above = search->above, own = search->counts[threadIdx.x];
  counts[threadIdx.x] = own;
  search->counts[threadIdx.x] = 0;
  __syncthreads();
  for (int digit = threadIdx.x + 1; digit < DIGITS; digit++) above += counts[digit];
  if (above < (u64)k && (u64)k <= above + own) {
    search->prefix = search->prefix * DIGITS + threadIdx.x;
    search->above = above;
  }
}

KERNEL count_selected(const float* values, int* total, long long size, int least) {
  int count = 0;
  for (long long i = thread_index(); i < size; i += (long long)gridDim.x * blockDim.x)
    count += magnitude(values[i]) >= least;
  for (int step = 16; step; step /= 2) count += __shfl_xor_sync(0xffffffff, count, step);
  if (threadIdx.x % 32 == 0 && count) atomicAdd(total, count);
}

// Selects by a finished search, or without one by `least`. `residual` and `pairs` may be null.
// The pairs come in any order, which cannot show: one rank's indices all differ.
KERNEL select_values(float* values, float* residual, int* pairs, unsigned* filled,
                     const Search* search, long long size, int index_bits, int least) {
  long long i = thread_index();
  if (i >= size) return;
  float value = values[i];
  bool selected =
      search ? key_of(value, i, size, index_bits) >= search->prefix : magnitude(value) >= least;
  values[i] = selected && !pairs ? value : 0;
  if (residual) residual[i] = selected ? 0 : value;
  if (selected && pairs) {
    int* pair = pairs + 2LL * atomicAdd(filled, 1u);
    pair[0] = (int)i, pair[1] = __float_as_int(value);
  }
}

// One rank's pairs, so no two threads meet.
KERNEL add_pairs(const int* pairs, float* values, long long count) {
  long long i = thread_index();
  if (i < count && pairs[2 * i] >= 0) values[pairs[2 * i]] += __int_as_float(pairs[2 * i + 1]);
}
