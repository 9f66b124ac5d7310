/* Finding the few large entries of a vector. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Lists, in order, the positions whose bits without the sign exceed `bar`, and counts them. */
static inline size_t singa_find_above(const float *values, size_t n, int32_t bar,
                                      int32_t *positions) {
  size_t at = 0, found = 0;
#ifdef __SSE2__
  const __m128i unsign = _mm_set1_epi32(INT32_MAX), bars = _mm_set1_epi32(bar);
  for (; at + 64 <= n; at += 64) {
    uint64_t hits = 0;
    for (int lane = 0; lane < 64; lane += 16) {
      __m128i above[4];
      for (int i = 0; i < 4; i++) {
        __m128i bits = _mm_loadu_si128((const __m128i *)(values + at + lane) + i);
        above[i] = _mm_cmpgt_epi32(_mm_and_si128(bits, unsign), bars);
      }
      __m128i bytes = _mm_packs_epi16(_mm_packs_epi32(above[0], above[1]),
                                      _mm_packs_epi32(above[2], above[3]));
      hits |= (uint64_t)_mm_movemask_epi8(bytes) << lane;
    }
    for (; hits; hits &= hits - 1) positions[found++] = (int32_t)at + __builtin_ctzll(hits);
  }
#endif
  for (; at < n; at++) { /* With no branch, which would be mispredicted. */
    int32_t bits;
    memcpy(&bits, values + at, sizeof bits);
    positions[found] = (int32_t)at;
    found += (bits & INT32_MAX) > bar;
  }
  return found;
}
