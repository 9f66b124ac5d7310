// Softmax cross-entropy with a class for each row, for many classes or with weights, ignored rows
// or label smoothing. A row with a bad label counts for nothing, and is reported in `complaint`.
#include "element.cuh"
#include "labels.cuh"

struct Labels {
  double ignored;  // A NaN if no label is.
  int rows, classes, is_float;
  float smoothing;
};

// The row's class, or -1 if it does not count.
__device__ inline int class_of(int bits, const Labels& how) {
  const double label = exact_number(bits, how.is_float);
  return label != how.ignored && is_index(label, how.classes) ? int(label) : -1;
}

__device__ inline float block_total(float value) { return across_warps(warp_sum(value), Sum()); }

// One block sums the weights of the rows' classes into totals[0], and those of all classes into
// totals[1]. Without `weights` each is 1.
KERNEL weigh_labels(const int* labels, const float* weights, float* totals, long long* complaint,
                    Labels how) {
  float of_rows = 0, of_classes = 0;
  for (int row = threadIdx.x; row < how.rows; row += blockDim.x) {
    const int label = class_of(labels[row], how);
    if (label >= 0) of_rows += weights ? weights[label] : 1;
    else if (exact_number(labels[row], how.is_float) != how.ignored)
      complain_of_label(complaint, number(labels[row], how.is_float), row, how.classes);
  }
  if (weights)
    for (int c = threadIdx.x; c < how.classes; c += blockDim.x) of_classes += weights[c];
  of_rows = block_total(of_rows), of_classes = block_total(of_classes);
  if (threadIdx.x == 0) totals[0] = of_rows, totals[1] = weights ? of_classes : how.classes;
}

__device__ unsigned ticket;

// A block takes a row, reads it twice, and leaves its loss in `partials`. The last block to finish
// adds those in a fixed order.
KERNEL class_loss(const Floats* floats, const Elements* rounded, const int* labels,
                  const float* weights, const float* totals, float* loss, Elements* dx,
                  float* partials, Labels how) {
  const int packs = how.classes / V, label = totals[0] == 0 ? -1 : class_of(labels[blockIdx.x], how);
  const long long start = (long long)blockIdx.x * packs;
  const Either x{floats, rounded};
  dx += start;
  float total = 0;
  if (label < 0) {
    for (int at = threadIdx.x; at < packs; at += blockDim.x) dx[at] = Elements{};
  } else {
    Exponentials terms;
    for (int at = threadIdx.x; at < packs; at += blockDim.x) {
      const Floats xs = x[start + at];
      terms.make_room_for(xs.at);
      EACH(i, V) terms.total += terms.of(xs.at[i]);
    }
    terms.raise_top(across_warps(warp_max(terms.top), [](float a, float b) { return fmaxf(a, b); }));
    const float denominator = block_total(terms.total), log_denominator = logf(denominator);

    // The shares of the loss that the label and each class have, for a weight of 1.
    const float own = (1 - how.smoothing) / totals[0];
    const float spread = how.smoothing / how.classes / totals[0];
    const float gain = (own * (weights ? weights[label] : 1) + spread * totals[1]) / denominator;
    for (int at = threadIdx.x; at < packs; at += blockDim.x) {
      const Floats xs = x[start + at];
      dx[at] = elements_of([&](int i) {
        const int c = at * V + i;
        float share = c == label ? own + spread : spread;
        if (share != 0 && weights) share *= weights[c];
        if (share != 0) total += share * capped(log_denominator - (xs.at[i] - terms.shift()));
        return terms.of(xs.at[i]) * gain - share;
      });
    }
    total = block_total(total);
  }
  if (threadIdx.x == 0) {
    partials[blockIdx.x] = total;
    __threadfence();
  }
  if (!is_last_block(&ticket, gridDim.x)) return;
  total = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += blockDim.x) total += __ldcg(partials + i);
  total = block_total(total);
  if (threadIdx.x == 0) *loss = total;
}
