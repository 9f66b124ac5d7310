/* The inner loop of max pooling. With explicit vectors, the maximum so far stays in a register. */
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

#include "wide.h"

/* Defines the search over `lanes` channels. The first of equals wins, and NaN beats all. */
#define SINGA_LARGEST(name, lanes)                                                               \
  SINGA_INLINE void name(const float *image, ssize_t width, ssize_t channels, ssize_t top,       \
                         ssize_t bottom, ssize_t left, ssize_t right, float *best,               \
                         int32_t *where) {                                                       \
    typedef float Floats __attribute__((vector_size(4 * lanes)));                                \
    typedef int32_t Words __attribute__((vector_size(4 * lanes)));                               \
    Floats value, largest;                                                                       \
    Words winner = (Words){0} + (int32_t)(top * width + left);                                   \
    memcpy(&largest, image + (top * width + left) * channels, sizeof largest);                   \
    for (ssize_t row = top; row < bottom; row++)                                                 \
      for (ssize_t pixel = row * width + left; pixel < row * width + right; pixel++) {           \
        memcpy(&value, image + pixel * channels, sizeof value);                                  \
        Words wins = (value > largest) | (value != value);                                       \
        largest = (Floats)(((Words)value & wins) | ((Words)largest & ~wins));                    \
        winner = ((int32_t)pixel & wins) | (winner & ~wins);                                     \
      }                                                                                          \
    memcpy(best, &largest, sizeof largest);                                                      \
    memcpy(where, &winner, sizeof winner);                                                       \
  }

SINGA_LARGEST(singa_largest_of_8, 8)
SINGA_LARGEST(singa_largest_of_1, 1)

/* For each channel, the maximum over a window, and its pixel, counted along the image's rows. */
SINGA_INLINE void singa_find_largest(const float *image, ssize_t width, ssize_t channels,
                                     ssize_t top, ssize_t bottom, ssize_t left, ssize_t right,
                                     float *best, int32_t *where) {
  if (channels < 8) {
    for (ssize_t c = 0; c < channels; c++)
      singa_largest_of_1(image + c, width, channels, top, bottom, left, right, best + c, where + c);
    return;
  }
  for (ssize_t next = 0; next < channels; next += 8) {
    ssize_t c = next + 8 > channels ? channels - 8 : next; /* The last eight may overlap. */
    singa_largest_of_8(image + c, width, channels, top, bottom, left, right, best + c, where + c);
  }
}
