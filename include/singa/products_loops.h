/* The loops of products.h for one instruction set. */
#define HELPER static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 6")
#define PANEL (VECTORS * LANES)
#define SPAN 32 /* Of the depth. The CPU foresees the end of so short a loop. */

/* A tile is up to 6 rows of a few vectors. Both counts are constants, so that the sums are
   registers. */
typedef Vector NAMED(sums)[6][VECTORS];

HELPER void NAMED(start)(NAMED(sums) sums, singa_matrix c, int rows, int vectors) {
  UNROLLED for (int i = 0; i < rows; i++, c.values += c.row) {
    SINGA_OPAQUE(c.values);
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = INTRINSIC(setzero)();
    UNROLLED for (int j = 0; j < vectors * LANES; j += 16) __builtin_prefetch(c.values + j, 1);
  }
}

/* Adds column k of a times row k of b. */
HELPER void NAMED(add)(NAMED(sums) sums, singa_matrix a, singa_matrix b, ssize_t k, int rows,
                       int vectors) {
  Vector right[VECTORS];
  UNROLLED for (int j = 0; j < vectors; j++)
    right[j] = INTRINSIC(loadu)(b.values + k * b.row + j * LANES);
  UNROLLED for (int i = 0; i < rows; i++) {
    Vector left = INTRINSIC(set1)(*singa_from(a, i, k).values);
    UNROLLED for (int j = 0; j < vectors; j++)
      sums[i][j] = INTRINSIC(fmadd)(left, right[j], sums[i][j]);
  }
}

HELPER void NAMED(finish)(NAMED(sums) sums, singa_matrix c, int adds, int rows, int vectors) {
  UNROLLED for (int i = 0; i < rows; i++, c.values += c.row) {
    SINGA_OPAQUE(c.values);
    UNROLLED for (int j = 0; j < vectors; j++) {
      if (adds) sums[i][j] += INTRINSIC(loadu)(c.values + j * LANES);
      INTRINSIC(storeu)(c.values + j * LANES, sums[i][j]);
    }
  }
}

HELPER void NAMED(tile)(singa_matrix a, singa_matrix b, singa_matrix c, ssize_t depth, int adds,
                        int rows, int vectors) {
  NAMED(sums) sums;
  NAMED(start)(sums, c, rows, vectors);
  _Pragma("GCC unroll 4") for (ssize_t k = 0; k < depth; k++) {
    NAMED(add)(sums, a, b, 0, rows, vectors);
    a.values += a.column, b.values += b.row;
  }
  NAMED(finish)(sums, c, adds, rows, vectors);
}

HELPER void NAMED(tiles_down)(singa_matrix a, singa_matrix b, singa_matrix c, ssize_t rows,
                              ssize_t depth, int adds, int vectors) {
  ssize_t i = 0;
#define ROWS(count)                       \
  for (; i + count <= rows; i += count) \
  NAMED(tile)(singa_from(a, i, 0), b, singa_from(c, i, 0), depth, adds, count, vectors)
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

/* A whole tile, whose depth is whole spans. In each of those it asks for one cache line of the rows
   of a that come next, so that no tile waits for memory. The hints are those that measured best. */
HELPER void NAMED(whole_tile)(singa_matrix a, float *panel, singa_matrix c, ssize_t depth, int adds,
                              singa_matrix next, int is_packed) {
  NAMED(sums) sums;
  singa_matrix b = {panel, PANEL, 1};
  NAMED(start)(sums, c, 6, VECTORS);
  _Pragma("GCC unroll 1") for (; depth; depth -= SPAN, next = singa_from(next, 0, SPAN)) {
    if (is_packed)
      __builtin_prefetch(next.values, 0, 2);
    else
      __builtin_prefetch(next.values);
    _Pragma("GCC unroll 1") for (int pair = 0; pair < SPAN / 2; pair++) {
      UNROLLED for (int k = 0; k < 2; k++) {
        if (!is_packed) singa_prefetch(singa_from(b, k + 6, 0).values, PANEL);
        NAMED(add)(sums, a, b, k, 6, VECTORS);
      }
      a = singa_from(a, 0, 2), b = singa_from(b, 2, 0);
      SINGA_OPAQUE(a.values);
      SINGA_OPAQUE(b.values);
    }
  }
  NAMED(finish)(sums, c, adds, 6, VECTORS);
}

/* A band of a times the packed panels of b. If it `is_packed` too, that copy is in `scratch`. */
HELPER void NAMED(multiply_band)(singa_matrix band, float *scratch, float *panels, singa_matrix c,
                                 ssize_t rows, ssize_t columns, ssize_t depth, int adds,
                                 int is_packed) {
  for (ssize_t i = 0; i < rows; i += 6) {
    singa_matrix a = is_packed ? (singa_matrix){scratch + i * SINGA_PACKED_ROW, 1, 6}
                               : (singa_matrix){band.values + i * band.row, band.row, 1};
    ssize_t j = 0, down = singa_min(6, rows - i);
    if (down == 6 && depth % SPAN == 0)
      for (size_t tile = 0; j + PANEL <= columns; j += PANEL, tile++) {
        /* Twelve tiles cover the next 6 rows, or an eighth of the next band. */
        size_t turn = tile < 12 ? tile : 11;
        singa_matrix next = singa_from(a, 6 + turn / 2, turn % 2 * 16);
        if (is_packed) next = singa_from(band, SINGA_BAND + turn / 4 * 16, i / 6 * 4 + turn % 4);
        NAMED(whole_tile)(a, panels + j * depth, singa_from(c, i, j), depth, adds, next, is_packed);
      }
    for (; j < columns; j += PANEL) {
      singa_matrix panel = {panels + j * depth, PANEL, 1}, to = singa_from(c, i, j);
      ssize_t across = singa_min(PANEL, columns - j);
      if (across == PANEL) {
        NAMED(multiply_tiles)(a, panel, to, down, PANEL, depth, adds);
        continue;
      }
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
#undef SPAN
#undef NAMED
#undef TARGET
#undef INTRINSIC
#undef Vector
#undef LANES
#undef VECTORS
