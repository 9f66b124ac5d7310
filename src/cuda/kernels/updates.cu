// The optimizers, over many tensors in one launch, with the arithmetic of backend/updates.py.
// The table of tensors travels as a parameter, so nothing is uploaded.

struct Rule {
  float lr, weight_decay, shrink, first_keep, first_gain, first_unbias;
  float second_keep, second_gain, second_unbias, epsilon, nesterov, grad_scale, clip_norm;
};

struct Update {
  float* value;
  const float* gradient;
  float* first;  // This and the next two may be null.
  float* second;
  unsigned short* bf16;  // The value's copy in bfloat16.
  long long size;
  long long first_block;
};

struct Updates {
  Rule rule;
  Update at[64];
};

struct Vector {
  const float* values;
  long long size;
  long long first_block;
};

struct Vectors {
  Vector at[160];
};

struct alignas(8) Bf16Pack {
  unsigned short at[4];
};

// The entry of the table that this block works on.
template <class Table>
__device__ __forceinline__ int entry_of_block(const Table& table, int count) {
  int low = 0, high = count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (table.at[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  return low;
}

template <bool ADAPTIVE>
__device__ __forceinline__ void advance(const Rule& rule, bool has_first, float gradient,
                                        float& value, float& mean, float& square) {
  float step = gradient * rule.grad_scale + rule.weight_decay * value;
  if (has_first) mean = rule.first_keep * mean + rule.first_gain * step;
  if (ADAPTIVE) {
    square = rule.second_keep * square + rule.second_gain * (step * step);
    step = has_first
               ? mean * rule.first_unbias / (sqrtf(square * rule.second_unbias) + rule.epsilon)
               : step / sqrtf(square + rule.epsilon);
  } else if (has_first) {
    step = rule.nesterov ? step + rule.first_keep * mean : mean;
  }
  value = rule.shrink * value - rule.lr * step;
}

// Updates N adjacent elements, from element i.
template <bool ADAPTIVE, int N>
__device__ __forceinline__ void advance_pack(const Rule& rule, const Update& u, long long i) {
  Pack<N> value = *(Pack<N>*)(u.value + i), gradient = *(const Pack<N>*)(u.gradient + i);
  Pack<N> mean = {}, square = {};
  if (u.first) mean = *(Pack<N>*)(u.first + i);
  if (ADAPTIVE) square = *(Pack<N>*)(u.second + i);
  EACH(k, N)
    advance<ADAPTIVE>(rule, u.first, gradient.at[k], value.at[k], mean.at[k], square.at[k]);
  *(Pack<N>*)(u.value + i) = value;
  if (u.first) *(Pack<N>*)(u.first + i) = mean;
  if (ADAPTIVE) *(Pack<N>*)(u.second + i) = square;
  if (!u.bf16) return;
  Bf16Pack bf16 = {};
  EACH(k, N) bf16.at[k] = rounded_to_bfloat16(value.at[k]);
  if (N == 4) *(Bf16Pack*)(u.bf16 + i) = bf16;
  else u.bf16[i] = bf16.at[0];
}

// A thread takes four elements. A graph's rule is `live`, in memory that changes between replays.
template <bool ADAPTIVE>
__device__ __forceinline__ void update(const Updates& updates, int count, const Rule* live,
                                       const float* norm) {
  Rule rule = updates.rule;
  if (live) rule = *live;
  if (norm) {
    float factor = rule.clip_norm / (fabsf(rule.grad_scale) * *norm + 1e-6f);
    rule.grad_scale *= factor > 1 ? 1 : factor;  // Keeps a NaN.
  }
  Update u = updates.at[entry_of_block(updates, count)];
  long long start = (blockIdx.x - u.first_block) * 4 * blockDim.x, end = start + 4 * blockDim.x;
  if (end <= u.size && fit_wide_packs(u.value, u.gradient, u.first, u.second, u.bf16)) {
    advance_pack<ADAPTIVE, 4>(rule, u, start + 4 * threadIdx.x);
  } else {
    for (long long i = start + threadIdx.x; i < end && i < u.size; i += blockDim.x)
      advance_pack<ADAPTIVE, 1>(rule, u, i);
  }
}

KERNEL sgd(Updates updates, int count, const Rule* live, const float* norm) {
  update<false>(updates, count, live, norm);
}

KERNEL adaptive(Updates updates, int count, const Rule* live, const float* norm) {
  update<true>(updates, count, live, norm);
}

// The norm. No atomics: the order of the sum is fixed, so ranks with equal gradients agree.

// Only thread 0 gets the result.
__device__ inline double sum_over_block(double value) {
  __shared__ double of_warp[32];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0)
    for (int warp = 1; warp < blockDim.x / 32; warp++) value += of_warp[warp];
  return value;
}

// Each block takes `span` consecutive elements of one tensor.
KERNEL sum_squares(Vectors vectors, int count, int span, double* sums) {
  Vector v = vectors.at[entry_of_block(vectors, count)];
  long long start = (blockIdx.x - v.first_block) * span, end = min(start + span, v.size);
  double sum = 0;
#pragma unroll 8
  for (long long i = start + threadIdx.x; i < end; i += blockDim.x)
    sum += (double)v.values[i] * v.values[i];
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block.
KERNEL root_of_sum(const double* sums, long long count, float* root) {
  double sum = 0;
  for (long long i = threadIdx.x; i < count; i += blockDim.x) sum += sums[i];
  sum = sum_over_block(sum);
  if (threadIdx.x == 0) *root = sqrt(sum);
}
