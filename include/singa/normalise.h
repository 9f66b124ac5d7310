/* The inner loops of batchnorm.pyx, over rows `start` to `stop`. They are in C for `restrict`, and
   each is called with constant flags, so that the compiler vectorises every variant. */
#include <stdint.h>
#include <sys/types.h>

#include "wide.h"

#define SINGA_GROUP 32 /* The rows that share a word of the mask. */

typedef struct {
  const float *x, *mean, *gain, *bias, *residual;
  float *y;
  uint32_t *signs; /* Null without ReLU. */
} singa_affine;

typedef struct {
  const float *first, *second;
  const uint32_t *signs;
  float *kept;
  const float *x, *mean;
} singa_flow;

SINGA_INLINE void singa_affine_row(const float *restrict x, const float *restrict mean,
                                   const float *restrict gain, const float *restrict bias,
                                   const float *restrict residual, float *restrict y,
                                   uint32_t *restrict signs, uint32_t bit, ssize_t width, int adds,
                                   int rectifies) {
  for (ssize_t c = 0; c < width; c++) {
    float value = (x[c] - mean[c]) * gain[c] + bias[c];
    if (adds) value += residual[c];
    if (rectifies) signs[c] |= value > 0 ? bit : 0;
    y[c] = rectifies && value < 0 ? 0 : value;
  }
}

/* One group of rows. */
SINGA_WIDE static void singa_affine_rows(const singa_affine *a, ssize_t start, ssize_t stop,
                                         ssize_t width) {
  uint32_t *signs = a->signs ? a->signs + start / SINGA_GROUP * width : 0;
  for (ssize_t c = 0; signs && c < width; c++) signs[c] = 0;
  for (ssize_t row = start; row < stop; row++) {
    ssize_t at = row * width;
#define ROW(adds, rectifies)                                                                     \
  singa_affine_row(a->x + at, a->mean, a->gain, a->bias, adds ? a->residual + at : 0, a->y + at, \
                   signs, 1u << (row - start), width, adds, rectifies)
    if (a->residual)
      signs ? ROW(1, 1) : ROW(1, 0);
    else
      signs ? ROW(0, 1) : ROW(0, 0);
#undef ROW
  }
}

/* For loops that read several rows side by side, which the CPU's own prefetcher does not follow. */
SINGA_INLINE void singa_prefetch(const float *rows, ssize_t size) {
  for (ssize_t i = 0; size <= 1024 && i < size; i += 16) __builtin_prefetch(rows + 1024 + i, 0, 2);
}

/* With d = x - x's first row: adds the sums of d and of d * d to the two halves of `sums`. */
SINGA_WIDE static void singa_sum_moments(const float *restrict x, ssize_t start, ssize_t stop,
                                         ssize_t width, double *restrict sums) {
  double *restrict squares = sums + width;
  ssize_t row = start;
  for (; row + 4 <= stop; row += 4) { /* Four at once, to load and store the sums less often. */
    const float *rows = x + row * width;
    singa_prefetch(rows, 4 * width);
    for (ssize_t c = 0; c < width; c++) {
      double d0 = rows[c] - x[c], d1 = rows[width + c] - x[c];
      double d2 = rows[2 * width + c] - x[c], d3 = rows[3 * width + c] - x[c];
      sums[c] += (d0 + d1) + (d2 + d3);
      squares[c] += (d0 * d0 + d1 * d1) + (d2 * d2 + d3 * d3);
    }
  }
  for (; row < stop; row++)
    for (ssize_t c = 0; c < width; c++) {
      double d = x[row * width + c] - x[c];
      sums[c] += d;
      squares[c] += d * d;
    }
}

SINGA_INLINE void singa_flow_rows(const float *restrict first, const float *restrict second,
                                  const uint32_t *restrict signs, float *restrict kept,
                                  const float *restrict x, const float *restrict mean,
                                  double *restrict sums, double *restrict products, uint32_t bit,
                                  ssize_t width, int rows, int adds, int masks, int keeps) {
  for (ssize_t c = 0; c < width; c++) {
    double sum = 0, product = 0;
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) {
      ssize_t at = row * width + c;
      float dy = adds ? first[at] + second[at] : first[at];
      if (masks) dy = signs[c] & bit << row ? dy : 0;
      if (keeps) kept[at] = dy;
      sum += dy;
      product += (double)dy * (x[at] - mean[c]);
    }
    sums[c] += sum;
    products[c] += product;
  }
}

SINGA_INLINE void singa_flow_step(const singa_flow *f, ssize_t row, ssize_t width, double *sums,
                                  int rows) {
  ssize_t at = row * width;
  singa_prefetch(f->first + at, rows * width);
  singa_prefetch(f->x + at, rows * width);
  if (f->second) singa_prefetch(f->second + at, rows * width);
#define ROWS(adds, masks, keeps)                                                              \
  singa_flow_rows(f->first + at, adds ? f->second + at : 0,                                   \
                  masks ? f->signs + row / SINGA_GROUP * width : 0, keeps ? f->kept + at : 0, \
                  f->x + at, f->mean, sums, sums + width, 1u << row % SINGA_GROUP, width, rows, \
                  adds, masks, keeps)
  if (!f->signs)
    f->second ? ROWS(1, 0, 1) : ROWS(0, 0, 0);
  else if (f->second)
    ROWS(1, 1, 1);
  else
    f->kept ? ROWS(0, 1, 1) : ROWS(0, 1, 0);
#undef ROWS
}

/* Adds the sums of dy and of dy * (x - mean) to the two halves of `sums`. */
SINGA_WIDE static void singa_sum_flow(const singa_flow *f, ssize_t start, ssize_t stop,
                                      ssize_t width, double *sums) {
  ssize_t row = start;
  for (; row + 2 <= stop; row += 2) singa_flow_step(f, row, width, sums, 2);
  if (row < stop) singa_flow_step(f, row, width, sums, 1);
}

SINGA_INLINE void singa_gradient_row(const float *restrict dy, const uint32_t *restrict signs,
                                     const float *restrict x, const float *restrict mean,
                                     const float *restrict terms, float *restrict dx, uint32_t bit,
                                     ssize_t width, int masks) {
  const float *offset = terms, *slope = terms + width, *gain = terms + 2 * width;
  for (ssize_t c = 0; c < width; c++) {
    float gradient = dy[c];
    if (masks) gradient = signs[c] & bit ? gradient : 0;
    dx[c] = (gradient - offset[c] - (x[c] - mean[c]) * slope[c]) * gain[c];
  }
}

/* One group of rows. */
SINGA_WIDE static void singa_gradient_rows(const singa_flow *f, const float *terms, float *dx,
                                           ssize_t start, ssize_t stop, ssize_t width) {
  for (ssize_t row = start; row < stop; row++) {
    ssize_t at = row * width;
#define ROW(masks)                                                                             \
  singa_gradient_row(f->first + at, masks ? f->signs + start / SINGA_GROUP * width : 0,        \
                     f->x + at, f->mean, terms, dx + at, 1u << (row - start), width, masks)
    f->signs ? ROW(1) : ROW(0);
#undef ROW
  }
}
