/* Includes the file that LOOPS names once for each instruction set. That file undefines these. */

#define NAMED(name) singa_##name##_avx512
#define TARGET __attribute__((target("avx512f")))
#define INTRINSIC(name) _mm512_##name##_ps
#define Vector __m512
#define LANES 16
#define VECTORS 4 /* Times 6 rows: the sums that a product holds in registers. */
#include LOOPS

#define NAMED(name) singa_##name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define INTRINSIC(name) _mm256_##name##_ps
#define Vector __m256
#define LANES 8
#define VECTORS 2
#include LOOPS

#undef LOOPS
