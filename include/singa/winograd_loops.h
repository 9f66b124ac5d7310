/* The loops of winograd.h for one instruction set. A vector holds neighbouring channels. */
#define HELPER static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 6")
#define LOAD INTRINSIC(loadu)
#define STORE INTRINSIC(storeu)
#define ZERO INTRINSIC(setzero)()
#define A 0.625f
#define B 1.5f
/* The denominators of Lagrange's polynomials. */
#define AT_0 (1 / (A * A * B * B))
#define AT_A (1 / (2 * A * A * (A * A - B * B)))
#define AT_B (1 / (2 * B * B * (B * B - A * A)))

/* Each transform works in place on a row (step 1) or a column (step 6) of a 6x6 square. */
#define V(i) v[(i) * step]

HELPER void NAMED(patch_to_points)(Vector *v, int step) {
  Vector even_a = V(4) - B * B * V(2), odd_a = A * (V(3) - B * B * V(1));
  Vector even_b = V(4) - A * A * V(2), odd_b = B * (V(3) - A * A * V(1));
  V(0) = A * A * B * B * V(0) - (A * A + B * B) * V(2) + V(4);
  V(5) = A * A * B * B * V(1) - (A * A + B * B) * V(3) + V(5);
  V(1) = even_a + odd_a, V(2) = even_a - odd_a, V(3) = even_b + odd_b, V(4) = even_b - odd_b;
}

HELPER void NAMED(filter_to_points)(Vector *v, int step) {
  Vector even_a = AT_A * (V(0) + A * A * V(2)), odd_a = AT_A * A * V(1);
  Vector even_b = AT_B * (V(0) + B * B * V(2)), odd_b = AT_B * B * V(1);
  V(0) = AT_0 * V(0), V(5) = V(2);
  V(1) = even_a + odd_a, V(2) = even_a - odd_a, V(3) = even_b + odd_b, V(4) = even_b - odd_b;
}

HELPER void NAMED(points_to_tile)(Vector *v, int step) {
  Vector even_a = V(1) + V(2), odd_a = V(1) - V(2), even_b = V(3) + V(4), odd_b = V(3) - V(4);
  V(0) = V(0) + even_a + even_b;
  V(1) = A * odd_a + B * odd_b;
  V(2) = A * A * even_a + B * B * even_b;
  V(3) = A * A * A * odd_a + B * B * B * odd_b + V(5);
}

/* The weights' gradient needs the transposes of the last two. */

HELPER void NAMED(tile_to_points)(Vector *v, int step) {
  Vector even_a = V(0) + A * A * V(2), odd_a = A * (V(1) + A * A * V(3));
  Vector even_b = V(0) + B * B * V(2), odd_b = B * (V(1) + B * B * V(3));
  V(5) = V(3);
  V(1) = even_a + odd_a, V(2) = even_a - odd_a, V(3) = even_b + odd_b, V(4) = even_b - odd_b;
}

HELPER void NAMED(points_to_filter)(Vector *v, int step) {
  Vector even_a = AT_A * (V(1) + V(2)), odd_a = AT_A * (V(1) - V(2));
  Vector even_b = AT_B * (V(3) + V(4)), odd_b = AT_B * (V(3) - V(4));
  V(0) = AT_0 * V(0) + even_a + even_b;
  V(1) = A * odd_a + B * odd_b;
  V(2) = A * A * even_a + B * B * even_b + V(5);
}

/* From `side` x `side` values, which `value` gives for row i and column j, to the 36 points. */
#define EVALUATE(transform, side, value, to)                                 \
  do {                                                                       \
    Vector v[SINGA_POINTS];                                                  \
    for (int i = 0; i < side; i++) {                                         \
      UNROLLED for (int j = 0; j < side; j++) v[6 * i + j] = value;          \
      NAMED(transform)(v + 6 * i, 1);                                        \
    }                                                                        \
    for (int j = 0; j < 6; j++) {                                            \
      Vector column[6];                                                      \
      UNROLLED for (int i = 0; i < side; i++) column[i] = v[6 * i + j];      \
      NAMED(transform)(column, 1);                                           \
      UNROLLED for (int i = 0; i < 6; i++) STORE(to + (6 * i + j) * point, column[i]); \
    }                                                                        \
  } while (0)

/* From the 36 points to the first `side` rows and columns of `v`. */
#define INTERPOLATE(transform, side, from, v)                                         \
  do {                                                                                \
    for (int j = 0; j < 6; j++) {                                                     \
      UNROLLED for (int i = 0; i < 6; i++) v[6 * i + j] = LOAD(from + (6 * i + j) * point); \
      NAMED(transform)(v + j, 6);                                                     \
    }                                                                                 \
    UNROLLED for (int i = 0; i < side; i++) NAMED(transform)(v + 6 * i, 1);           \
  } while (0)

/* The address of each pixel of a tile's square, or null outside the image. */
HELPER void NAMED(locate)(const singa_tiled *image, ssize_t tile, int side, float **pixels) {
  ssize_t across = tile % image->tiles_wide, down = tile / image->tiles_wide % image->tiles_high;
  ssize_t first_row = tile / (image->tiles_wide * image->tiles_high) * image->height;
  for (int i = 0; i < side; i++)
    for (int j = 0; j < side; j++) {
      ssize_t row = 4 * down - image->top + i, column = 4 * across - image->left + j;
      int inside = row >= 0 && row < image->height && column >= 0 && column < image->width;
      ssize_t at = ((first_row + row) * image->width + column) * image->channels;
      pixels[6 * i + j] = inside ? image->pixels + at : 0;
    }
}

HELPER Vector NAMED(load_or_zero)(const float *pixel, ssize_t channel) {
  if (pixel) return LOAD(pixel + channel);
  return ZERO;
}

#define PIXEL NAMED(load_or_zero)(pixels[6 * i + j], c)

static TARGET void NAMED(evaluate_patch)(const singa_tiled *x, ssize_t tile, float *to,
                                         ssize_t point) {
  float *pixels[SINGA_POINTS];
  NAMED(locate)(x, tile, 6, pixels);
  for (ssize_t c = 0; c < x->channels; c += LANES) EVALUATE(patch_to_points, 6, PIXEL, to + c);
}

static TARGET void NAMED(evaluate_tile)(const singa_tiled *dy, ssize_t tile, float *to,
                                        ssize_t point) {
  float *pixels[SINGA_POINTS];
  NAMED(locate)(dy, tile, 4, pixels);
  for (ssize_t c = 0; c < dy->channels; c += LANES) EVALUATE(tile_to_points, 4, PIXEL, to + c);
}

/* A panel of filters: cell k of the nth is at `w[k * cell + n * channel]`. */
static TARGET void NAMED(evaluate_filters)(const float *w, ssize_t cell, ssize_t channel, float *to,
                                           ssize_t point) {
  float gathered[9 * SINGA_PANEL];
  if (channel != 1) {
    for (int n = 0; n < SINGA_PANEL; n++)
      for (int k = 0; k < 9; k++) gathered[k * SINGA_PANEL + n] = w[k * cell + n * channel];
    w = gathered, cell = SINGA_PANEL;
  }
  for (int c = 0; c < SINGA_PANEL; c += LANES)
    EVALUATE(filter_to_points, 3, LOAD(w + (3 * i + j) * cell + c), to + c);
}

/* A panel of channels, from `channel` on. */
static TARGET void NAMED(interpolate_tile)(const singa_tiled *y, ssize_t tile, ssize_t channel,
                                           const float *from, ssize_t point) {
  float *pixels[SINGA_POINTS];
  NAMED(locate)(y, tile, 4, pixels);
  for (int c = 0; c < SINGA_PANEL; c += LANES) {
    Vector v[SINGA_POINTS];
    INTERPOLATE(points_to_tile, 4, from + c, v);
    UNROLLED for (int i = 0; i < 4; i++)
      UNROLLED for (int j = 0; j < 4; j++)
        if (pixels[6 * i + j]) STORE(pixels[6 * i + j] + channel + c, v[6 * i + j]);
  }
}

static TARGET void NAMED(interpolate_filter)(const float *from, ssize_t point, ssize_t channels,
                                             float *dw) {
  for (ssize_t c = 0; c < channels; c += LANES) {
    Vector v[SINGA_POINTS];
    INTERPOLATE(points_to_filter, 3, from + c, v);
    UNROLLED for (int i = 0; i < 3; i++)
      UNROLLED for (int j = 0; j < 3; j++) STORE(dw + (3 * i + j) * channels + c, v[6 * i + j]);
  }
}

HELPER void NAMED(multiply_rows)(const float *a, ssize_t a_row, ssize_t a_column, const float *b,
                                 ssize_t b_row, float *c, ssize_t c_row, ssize_t depth, int adds,
                                 int rows) {
  Vector sums[6][VECTORS];
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < VECTORS; j++) {
      sums[i][j] = ZERO;
      __builtin_prefetch(c + i * c_row + j * LANES, 1);
    }
  for (ssize_t k = 0; k < depth; k++, a += a_column, b += b_row) {
    Vector right[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) right[j] = LOAD(b + j * LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
      Vector left = INTRINSIC(set1)(a[i * a_row]);
      UNROLLED for (int j = 0; j < VECTORS; j++)
        sums[i][j] = INTRINSIC(fmadd)(left, right[j], sums[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < VECTORS; j++) {
      float *to = c + i * c_row + j * LANES;
      if (adds) sums[i][j] += LOAD(to);
      STORE(to, sums[i][j]);
    }
}

/* c = a b, or c += a b, at one point. b and c have a panel of adjacent columns. The transforms have
   laid the factors out for this, where a BLAS would spend as long copying them as multiplying. */
static TARGET void NAMED(multiply)(const singa_points *a, const singa_points *b,
                                   const singa_points *c, ssize_t point, ssize_t rows,
                                   ssize_t depth, int adds) {
  for (int column = 0; column < SINGA_PANEL; column += VECTORS * LANES) {
    ssize_t row = 0;
#define ROWS(count)                                                                               \
  for (; row + count <= rows; row += count)                                                       \
  NAMED(multiply_rows)(a->values + point * a->point + row * a->row, a->row, a->column,            \
                       b->values + point * b->point + column, b->row,                             \
                       c->values + point * c->point + row * c->row + column, c->row, depth, adds, \
                       count)
    ROWS(6);
    ROWS(4);
    ROWS(2);
    ROWS(1);
  }
}

static const singa_winograd NAMED(loops) = {
    NAMED(evaluate_patch),   NAMED(evaluate_tile),      NAMED(evaluate_filters),
    NAMED(interpolate_tile), NAMED(interpolate_filter), NAMED(multiply),
};

#undef A
#undef B
#undef V
#undef NAMED
#undef TARGET
#undef INTRINSIC
#undef Vector
#undef LANES
#undef VECTORS
