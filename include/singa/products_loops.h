/* The loops of products.h for one instruction set. */
#define HELPER static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 6")
#define PANEL (VECTORS * LANES)

/* Up to 6 rows of a few vectors. Both counts are constants, so that the sums are registers.
   If b `streams` from the second-level cache, its next rows are fetched early. */
HELPER void NAMED(tile)(singa_matrix a, singa_matrix b, singa_matrix c, ssize_t depth, int adds,
                        int rows, int vectors, int streams) {
  Vector sums[6][VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = INTRINSIC(setzero)();
    UNROLLED for (int j = 0; j < vectors * LANES; j += 16)
      __builtin_prefetch(c.values + i * c.row + j, 1);
  }
  _Pragma("GCC unroll 2") for (ssize_t k = 0; k < depth; k++) {
    Vector right[VECTORS];
    if (streams)
      for (int j = 0; j < vectors * LANES; j += 16) __builtin_prefetch(b.values + 6 * b.row + j);
    UNROLLED for (int j = 0; j < vectors; j++) right[j] = INTRINSIC(loadu)(b.values + j * LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
      Vector left = INTRINSIC(set1)(a.values[i * a.row]);
      UNROLLED for (int j = 0; j < vectors; j++)
        sums[i][j] = INTRINSIC(fmadd)(left, right[j], sums[i][j]);
    }
    a.values += a.column, b.values += b.row;
  }
  UNROLLED for (int i = 0; i < rows; i++)
    UNROLLED for (int j = 0; j < vectors; j++) {
      float *to = c.values + i * c.row + j * LANES;
      if (adds) sums[i][j] += INTRINSIC(loadu)(to);
      INTRINSIC(storeu)(to, sums[i][j]);
    }
}

HELPER void NAMED(tiles_down)(singa_matrix a, singa_matrix b, singa_matrix c, ssize_t rows,
                              ssize_t depth, int adds, int vectors) {
  ssize_t i = 0;
#define ROWS(count)                       \
  for (; i + count <= rows; i += count) \
  NAMED(tile)(singa_from(a, i, 0), b, singa_from(c, i, 0), depth, adds, count, vectors, 0)
  ROWS(6);
  ROWS(4);
  ROWS(2);
  ROWS(1);
#undef ROWS
}

static TARGET void NAMED(multiply_tiles)(singa_matrix a, singa_matrix b, singa_matrix c,
                                         ssize_t rows, ssize_t columns, ssize_t depth, int adds) {
  ssize_t j = 0;
#define COLUMNS(vectors)                                       \
  for (; j + vectors * LANES <= columns; j += vectors * LANES) \
  NAMED(tiles_down)(a, singa_from(b, 0, j), singa_from(c, 0, j), rows, depth, adds, vectors)
  COLUMNS(VECTORS);
#if PANEL > SINGA_STRIP
  COLUMNS(2);
  COLUMNS(1);
#endif
#undef COLUMNS
}

/* In panels, one after another, whose last is filled up with zeros. */
static TARGET void NAMED(pack_right)(singa_matrix b, ssize_t depth, ssize_t columns, float *to) {
  ssize_t j = 0, whole = columns / PANEL * PANEL;
  if (b.column == 1) {
    for (ssize_t top = 0; top < depth; top += 8) /* A few long rows at a time. */
      for (j = 0; j < whole; j += PANEL)
        for (ssize_t k = top; k < singa_min(top + 8, depth); k++) {
          __builtin_prefetch(b.values + (k + 8) * b.row + j);
          for (int v = 0; v < PANEL; v += LANES)
            INTRINSIC(storeu)(to + j * depth + k * PANEL + v,
                              INTRINSIC(loadu)(b.values + k * b.row + j + v));
        }
  }
  for (; j < columns; j += PANEL) {
    singa_matrix panel = {to + j * depth, PANEL, 1};
    if (j == whole) memset(panel.values, 0, depth * sizeof(float[PANEL]));
    singa_copy_matrix(singa_from(b, 0, j), panel, depth, singa_min(PANEL, columns - j), 1);
  }
}

/* Of a factor whose rows are adjacent: each 6 of them together, column by column. */
static TARGET void NAMED(pack_left)(singa_matrix a, ssize_t rows, ssize_t depth, float *to) {
  for (ssize_t k = 0; k < depth; k++) {
    const float *column = a.values + k * a.column;
    for (ssize_t i = 0; i < rows; i += 16) __builtin_prefetch(column + 12 * a.column + i);
    ssize_t i = 0;
    for (; i + 8 <= rows; i += 6) memcpy(to + i * SINGA_PACKED_ROW + 6 * k, column + i, 32);
    for (; i + 6 <= rows; i += 6) memcpy(to + i * SINGA_PACKED_ROW + 6 * k, column + i, 24);
    for (ssize_t r = i; r < rows; r++) to[i * SINGA_PACKED_ROW + 6 * k + r - i] = column[r];
  }
}

/* Each tile asks for a little of the rows of a that come next, so that none waits for memory. */
HELPER void NAMED(fetch_ahead)(singa_matrix a, ssize_t i, ssize_t j, int is_packed) {
  for (ssize_t at = j; at < j + PANEL; at += 16)
    if (is_packed) {
      ssize_t k = (i / 6 * SINGA_BLOCK_COLUMNS + at) / 16;
      for (int row = 0; row < SINGA_BAND; row += 16)
        __builtin_prefetch(singa_from(a, SINGA_BAND + row, k).values, 0, 2);
    } else if (at < SINGA_BLOCK_DEPTH) {
      for (int row = 6; row < 12; row++) __builtin_prefetch(singa_from(a, i + row, at).values);
    }
}

/* A band of a times the packed panels of b. If it `is_packed` too, that copy is in `scratch`. */
HELPER void NAMED(multiply_band)(singa_matrix band, float *scratch, float *panels, singa_matrix c,
                                 ssize_t rows, ssize_t columns, ssize_t depth, int adds,
                                 int is_packed) {
  for (ssize_t i = 0; i < rows; i += 6)
    for (ssize_t j = 0; j < columns; j += PANEL) {
      singa_matrix a = is_packed ? (singa_matrix){scratch + i * SINGA_PACKED_ROW, 1, 6}
                                 : (singa_matrix){band.values + i * band.row, band.row, 1};
      singa_matrix panel = {panels + j * depth, PANEL, 1}, to = singa_from(c, i, j);
      ssize_t down = singa_min(6, rows - i), across = singa_min(PANEL, columns - j);
      NAMED(fetch_ahead)(band, i, j, is_packed);
      if (down == 6 && across == PANEL) {
        NAMED(tile)(a, panel, to, depth, adds, 6, VECTORS, !is_packed);
      } else if (across == PANEL) {
        NAMED(multiply_tiles)(a, panel, to, down, PANEL, depth, adds);
      } else {
        float sums[6 * PANEL] = {0};
        singa_matrix edge = {sums, PANEL, 1};
        if (adds) singa_copy_matrix(to, edge, down, across, 1);
        NAMED(multiply_tiles)(a, panel, edge, down, PANEL, depth, adds);
        singa_copy_matrix(edge, to, down, across, 1);
      }
    }
}

static TARGET void NAMED(work_on)(singa_product *product, float *scratch) {
  float *panels = scratch + SINGA_PACKED_ROW * SINGA_BAND;
  ssize_t bands = singa_blocks(product->rows, SINGA_BAND), packed = -1;
  ssize_t layers = singa_blocks(product->depth, SINGA_BLOCK_DEPTH);
  ssize_t tasks = bands * layers * singa_blocks(product->columns, SINGA_BLOCK_COLUMNS);
  for (ssize_t task; (task = product->taken) < tasks;) {
    ssize_t block = task / bands, i = task % bands * SINGA_BAND;
    ssize_t j = block / layers * SINGA_BLOCK_COLUMNS, k = block % layers * SINGA_BLOCK_DEPTH;
    ssize_t rows = singa_min(SINGA_BAND, product->rows - i);
    ssize_t columns = singa_min(SINGA_BLOCK_COLUMNS, product->columns - j);
    ssize_t depth = singa_min(SINGA_BLOCK_DEPTH, product->depth - k);
    if (block != packed) NAMED(pack_right)(singa_from(product->b, k, j), depth, columns, panels);
    packed = block;
    /* This block adds to the last one's sums. A thread holds no task while it waits for those,
       or on a busy host two threads would wait for each other's time slices in turn. */
    singa_wait_for(&product->done, block * bands);
    if (!atomic_compare_exchange_strong(&product->taken, &task, task + 1)) continue;
    singa_matrix a = singa_from(product->a, i, k), c = singa_from(product->c, i, j);
    if (a.row == 1) {
      NAMED(pack_left)(a, rows, depth, scratch);
      NAMED(multiply_band)(a, scratch, panels, c, rows, columns, depth, k > 0, 1);
    } else {
      singa_matrix copy = {scratch, SINGA_PACKED_ROW, 1};
      if (a.column != 1) singa_copy_matrix(a, copy, rows, depth, 1), a = copy;
      NAMED(multiply_band)(a, scratch, panels, c, rows, columns, depth, k > 0, 0);
    }
    product->done++;
  }
}

static const singa_products NAMED(products) = {NAMED(multiply_tiles), NAMED(work_on)};

#undef HELPER
#undef UNROLLED
#undef PANEL
#undef NAMED
#undef TARGET
#undef INTRINSIC
#undef Vector
#undef LANES
#undef VECTORS
