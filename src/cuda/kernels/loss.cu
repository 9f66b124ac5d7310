// Softmax cross-entropy and its gradient in one launch, with a warp for each row.
#include "labels.cuh"

// A row's share of the loss.
__device__ inline float row_loss(long long row, const float* x, const int* target, float* dx,
                                 long long* complaint, int rows, int classes, int dense,
                                 int is_float) {
  const int lane = threadIdx.x % 32;
  x += row * classes, dx += row * classes, target += dense ? row * classes : row;

  float top = minus_infinity(), mass = 0, total = 0, loss = 0, label = -1;
  for (int c = lane; c < classes; c += 32) {
    top = fmaxf(top, x[c]);
    if (dense) mass += number(target[c], is_float);
  }
  top = warp_max(top), mass = warp_sum(mass);
  if (!dense) {
    label = number(*target, is_float);
    mass = label >= 0 && label < classes && label == floorf(label);
    if (mass == 0 && lane == 0) complain_of_label(complaint, label, row, classes);
  }
  for (int c = lane; c < classes; c += 32) total += expf(x[c] - top);
  total = warp_sum(total);

  for (int c = lane; c < classes; c += 32) {
    float share = mass == 0 ? 0 : dense ? number(target[c], is_float) / mass : c == label;
    float surprise = logf(total) - (x[c] - top);
    dx[c] = mass == 0 ? 0 : (expf(x[c] - top) / total - share) / rows;
    if (share != 0) loss += share * capped(surprise);
  }
  return warp_sum(loss) / rows;
}

__device__ unsigned ticket;

// `target` is int32 or float32: a class for each row, or with `dense` a weight for each logit.
// A row with a bad label counts for nothing, and is reported in `complaint`.
// Each block leaves a sum in `partials`, and the last to finish adds them in a fixed order.
KERNEL softmax_cross_entropy(const float* x, const int* target, float* loss, float* dx,
                             float* partials, long long* complaint, int rows, int classes,
                             int dense, int is_float) {
  const long long row = thread_index() / 32;
  float total = across_warps(
      row < rows ? row_loss(row, x, target, dx, complaint, rows, classes, dense, is_float) : 0, Sum());
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) {
      partials[blockIdx.x] = total;
      __threadfence();
    }
    if (!is_last_block(&ticket, gridDim.x)) return;
    total = 0;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += blockDim.x) total += __ldcg(partials + i);
    total = across_warps(warp_sum(total), Sum());
  }
  if (threadIdx.x == 0) *loss = total;
}
