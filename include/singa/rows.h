/* Norms and softmax of one row. A sum has 16 interleaved parts, which makes it vectorise and keeps
   its bits the same at every vector width. */
#pragma once
#include <sys/types.h>

#include "singa/elementary.h"
#include "singa/prefetch.h"

#define SINGA_PARTS 16

/* Declares `total`: the sum of `term` for i from 0 to size - 1. Long sums go on in double. */
#define SINGA_SUM(total, size, term)                                              \
  double total = 0;                                                               \
  for (ssize_t start = 0; start < (size); start += 1024) {                        \
    float parts[SINGA_PARTS] = {0};                                               \
    ssize_t at = start, stop = (size) < start + 1024 ? (size) : start + 1024;     \
    for (; at + SINGA_PARTS <= stop; at += SINGA_PARTS)                           \
      _Pragma("GCC unroll 1") for (ssize_t part = 0; part < SINGA_PARTS; part++) { \
        ssize_t i = at + part;                                                    \
        parts[part] += (term);                                                    \
      }                                                                           \
    for (ssize_t i = at; i < stop; i++) parts[i - at] += (term);                  \
    total += singa_sum_parts(parts);                                              \
  }

SINGA_INLINE float singa_sum_parts(float *parts) {
  for (int i = 0; i < 8; i++) parts[i] += parts[i + 8];
  for (int i = 0; i < 4; i++) parts[i] += parts[i + 4];
  return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

/* It is RMS norm if there is no `mean` to store. `bias` may be null too. */
static SINGA_WIDE void singa_normalise_row(const float *x, const float *scale, const float *bias,
                                           float *restrict y, ssize_t size, float epsilon,
                                           float *mean, float *inverse_std) {
  float centre = 0;
  if (mean) {
    SINGA_SUM(total, size, x[i] - x[0]); /* Less x[0], so that a large mean costs no digits. */
    centre = *mean = x[0] + total / size;
  }
  SINGA_SUM(squares, size, (x[i] - centre) * (x[i] - centre));
  float factor = *inverse_std = 1 / sqrt(squares / size + epsilon);
  if (bias)
    for (ssize_t i = 0; i < size; i++) y[i] = (x[i] - centre) * factor * scale[i] + bias[i];
  else
    for (ssize_t i = 0; i < size; i++) y[i] = (x[i] - centre) * factor * scale[i];
}

/* It adds to dscale and dbias. */
static SINGA_WIDE void singa_normalise_row_grad(const float *dy, const float *x, const float *scale,
                                                float *restrict dx, float *restrict dscale,
                                                float *restrict dbias, ssize_t size,
                                                const float *mean, float factor) {
  float centre = mean ? *mean : 0;
  SINGA_SUM(total, size, dy[i] * scale[i]);
  SINGA_SUM(along, size, dy[i] * scale[i] * (x[i] - centre));
  float shift = mean ? total / size : 0, tilt = along * factor / size;
  for (ssize_t i = 0; i < size; i++) {
    float normal = (x[i] - centre) * factor;
    dx[i] = (dy[i] * scale[i] - (shift + normal * tilt)) * factor;
    dscale[i] += dy[i] * normal;
    dbias[i] += dy[i];
  }
}

/* y = exp(x - top), where it stores the largest x as top. Returns the sum of y.
   It `keeps_tiny` values for a program to see, which may take their logarithms. */
static SINGA_WIDE double singa_exponentials(const float *x, float *restrict y, ssize_t size,
                                            float *top, int keeps_tiny) {
  float parts[SINGA_PARTS], largest = -INFINITY;
  ssize_t at = 0;
  for (int i = 0; i < SINGA_PARTS; i++) parts[i] = largest;
  for (; at + SINGA_PARTS <= size; at += SINGA_PARTS)
    _Pragma("GCC unroll 1") for (ssize_t i = 0; i < SINGA_PARTS; i++)
      parts[i] = x[at + i] > parts[i] ? x[at + i] : parts[i];
  for (; at < size; at++) largest = x[at] > largest ? x[at] : largest;
  for (int i = 0; i < SINGA_PARTS; i++) largest = parts[i] > largest ? parts[i] : largest;
  if (keeps_tiny)
    for (ssize_t i = 0; i < size; i++) y[i] = singa_exp(x[i] - largest);
  else
    for (at = 0; at < size; at += 128) {
      singa_prefetch(x + size + at, 128); /* The next row. */
      singa_prefetch(y + at + 512, 128);
      ssize_t stop = at + 128 < size ? at + 128 : size;
      for (ssize_t i = at; i < stop; i++) y[i] = singa_decay(x[i] - largest);
    }
  SINGA_SUM(total, size, y[i]);
  *top = largest;
  return total;
}

/* The sum of weight * min(shift - x, most). A null `weights` is all ones. */
static SINGA_WIDE double singa_surprise(const float *x, const float *weights, ssize_t size,
                                        float top, float log_total, float most) {
#define SURPRISE (log_total - (x[i] - top) > most ? most : log_total - (x[i] - top))
  if (weights) {
    SINGA_SUM(total, size, weights[i] * SURPRISE);
    return total;
  }
  SINGA_SUM(total, size, SURPRISE);
  return total;
#undef SURPRISE
}

static SINGA_WIDE void singa_softmax_row_grad(const float *dy, const float *y, float *restrict dx,
                                              ssize_t size) {
  SINGA_SUM(total, size, dy[i] * y[i]);
  for (ssize_t i = 0; i < size; i++) dx[i] = y[i] * (dy[i] - (float)total);
}
