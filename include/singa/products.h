/* Matrix products, of factors with any strides.

   The loops are in products_loops.h, compiled once for each instruction set. Every sum runs along
   the depth in blocks of one length, so no result depends on the vector width or on which thread
   has which part. */
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/types.h>

#include "singa/prefetch.h"
#include "singa/wide.h"

/* Element (i, j) is at `values[i * row + j * column]`. */
typedef struct {
  float *values;
  ssize_t row, column;
} singa_matrix;

#define SINGA_STRIP 16 /* Columns that fill whole vectors of either width. */

/* A packed block of b stays in the second-level cache, while a passes by in bands of rows. */
#define SINGA_BLOCK_DEPTH 192
#define SINGA_BLOCK_COLUMNS 384
#define SINGA_BAND 48
#define SINGA_PACKED_ROW (SINGA_BLOCK_DEPTH + 8) /* So that rows do not meet in the cache. */
#define SINGA_PRODUCT_SCRATCH (SINGA_PACKED_ROW * (SINGA_BAND + SINGA_BLOCK_COLUMNS))

/* c = a b, where c has adjacent columns. Its tasks are each band of a times each block of b, which
   any number of threads take in order. The counts of those start at 0. */
typedef struct {
  _Alignas(64) singa_matrix a;
  singa_matrix b, c;
  ssize_t rows, columns, depth;
  _Atomic ssize_t taken, done;
} singa_product;

typedef struct {
  /* c = a b, or c += a b, of factors that are in the cache. b and c have adjacent columns, in whole
     strips. */
  void (*multiply_tiles)(singa_matrix a, singa_matrix b, singa_matrix c, ssize_t rows,
                         ssize_t columns, ssize_t depth, int adds);
  /* Does tasks until all are taken. Each thread has its own scratch memory. */
  void (*work_on)(singa_product *product, float *scratch);
} singa_products;

SINGA_INLINE singa_matrix singa_from(singa_matrix m, ssize_t row, ssize_t column) {
  m.values += row * m.row + column * m.column;
  return m;
}

SINGA_INLINE singa_matrix singa_transposed(singa_matrix m) {
  return (singa_matrix){m.values, m.column, m.row};
}

SINGA_INLINE ssize_t singa_min(ssize_t a, ssize_t b) { return a < b ? a : b; }

SINGA_INLINE ssize_t singa_blocks(ssize_t size, ssize_t each) { return (size + each - 1) / each; }

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

/* Keeps a pointer in a register that moves on. The compiler would rather work out all its values
   before the loop, and then has no registers for them. */
#define SINGA_OPAQUE(pointer) __asm__("" : "+r"(pointer))

/* It spins for about as long as a task takes, and then lets other threads have the core. */
static void singa_wait_for(_Atomic ssize_t *count, ssize_t least) {
  for (ssize_t spins = 0; *count < least; spins++)
    if (spins < 5000)
      _mm_pause();
    else
      sched_yield();
}

/* to = from * factor. */
SINGA_INLINE void singa_copy_matrix(singa_matrix from, singa_matrix to, ssize_t rows,
                                    ssize_t columns, float factor) {
  if (to.column != 1) {
    ssize_t count = rows;
    from = singa_transposed(from), to = singa_transposed(to), rows = columns, columns = count;
  }
  ssize_t i = 0;
  if (from.column == 1 && to.column == 1) {
    for (; i < rows; i++) {
      const float *restrict source = from.values + i * from.row;
      float *restrict target = to.values + i * to.row;
      ssize_t j = 0;
      for (; j + 16 <= columns; j += 16) { /* The CPU does not foresee the jump to another row. */
        __builtin_prefetch(source + 4 * from.row + j);
        __builtin_prefetch(target + 4 * to.row + j, 1);
        for (int k = 0; k < 16; k++) target[j + k] = source[j + k] * factor;
      }
      for (; j < columns; j++) target[j] = source[j] * factor;
    }
  } else if (from.row == 1 && to.column == 1) {
    for (; i + 4 <= rows; i += 4) {
      ssize_t j = 0;
      for (; j + 4 <= columns; j += 4) {
        __m128 v[4];
        for (int k = 0; k < 4; k++) v[k] = _mm_loadu_ps(singa_from(from, i, j + k).values) * factor;
        _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
        for (int k = 0; k < 4; k++) _mm_storeu_ps(singa_from(to, i + k, j).values, v[k]);
      }
      for (; j < columns; j++)
        for (int k = 0; k < 4; k++)
          *singa_from(to, i + k, j).values = *singa_from(from, i + k, j).values * factor;
    }
  }
  for (; i < rows; i++)
    for (ssize_t j = 0; j < columns; j++)
      *singa_from(to, i, j).values = *singa_from(from, i, j).values * factor;
}

#define LOOPS "singa/products_loops.h"
#include "singa/each_vector_width.h"

/* The loops for vectors of this many floats, or null if the CPU has none. */
static const singa_products *singa_products_for(int lanes) {
  if (lanes == 16 && __builtin_cpu_supports("avx512f")) return &singa_products_avx512;
  if (lanes == 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return &singa_products_avx2;
  return 0;
}
#else
SINGA_INLINE void singa_copy_matrix(singa_matrix from, singa_matrix to, ssize_t rows,
                                    ssize_t columns, float factor) {
  for (ssize_t i = 0; i < rows; i++)
    for (ssize_t j = 0; j < columns; j++)
      *singa_from(to, i, j).values = *singa_from(from, i, j).values * factor;
}

static const singa_products *singa_products_for(int lanes) { return 0; }
#endif
