/* Winograd's F(4x4, 3x3): a 4x4 tile of a 3x3 convolution in 36 multiplications instead of 144.

   Inputs and filters are evaluated at 6x6 points. At each point the sum over the channels is a
   matrix product, and the tile is interpolated from the 36 results. The points are 0, +-5/8, +-3/2
   and infinity, which round several times less than the usual 0, +-1 and +-2.

   The loops are in winograd_loops.h, compiled once for each instruction set. */
#include <sys/types.h>

#define SINGA_POINTS 36
#define SINGA_PANEL 64 /* The columns of one product. Channels are a multiple of this. */

/* A channels-last image, cut into tiles whose 6x6 patches start `top` and `left` outside it. */
typedef struct {
  float *pixels;
  ssize_t height, width, channels, top, left, tiles_high, tiles_wide;
} singa_tiled;

/* Element (i, j) of the matrix at point p is at `values[p * point + i * row + j * column]`. */
typedef struct {
  float *values;
  ssize_t point, row, column;
} singa_points;

typedef struct {
  void (*evaluate_patch)(const singa_tiled *, ssize_t tile, float *to, ssize_t point);
  void (*evaluate_tile)(const singa_tiled *, ssize_t tile, float *to, ssize_t point);
  void (*evaluate_filters)(const float *w, ssize_t cell, ssize_t channel, float *to, ssize_t point);
  void (*interpolate_tile)(const singa_tiled *, ssize_t tile, ssize_t channel, const float *from,
                           ssize_t point);
  void (*interpolate_filter)(const float *from, ssize_t point, ssize_t channels, float *dw);
  void (*multiply)(const singa_points *a, const singa_points *b, const singa_points *c,
                   ssize_t point, ssize_t rows, ssize_t depth, int adds);
} singa_winograd;

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define LOOPS "singa/winograd_loops.h"
#include "singa/each_vector_width.h"

/* The loops for vectors of this many floats, or null if the CPU has none. */
static const singa_winograd *singa_winograd_for(int lanes) {
  if (lanes == 16 && __builtin_cpu_supports("avx512f")) return &singa_loops_avx512;
  if (lanes == 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return &singa_loops_avx2;
  return 0;
}
#else
static const singa_winograd *singa_winograd_for(int lanes) { return 0; }
#endif
