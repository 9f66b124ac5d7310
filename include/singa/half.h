/* Between float32 and float16, rounding to nearest even. F16C does it where the CPU has it. */
#ifndef SINGA_HALF_H
#define SINGA_HALF_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t singa_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float singa_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint16_t singa_to_half_one(float value) {
  uint16_t sign = singa_bits(value) >> 16 & 0x8000;
  float size = fabsf(value);
  if (isnan(size)) return sign | 0x7e00;
  if (size >= 65520.0f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | (uint16_t)lrintf(size * 0x1p24f);
  uint32_t bits = singa_bits(size) - (112u << 23);
  return sign | (uint16_t)((bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

static inline float singa_widen_one(uint16_t half) {
  uint32_t rest = half & 0x7fff;
  float size = rest < 0x400    ? rest * 0x1p-24f
               : rest < 0x7c00 ? singa_float((rest << 13) + (112u << 23))
                               : singa_float(rest << 13 | 0x7f800000);
  return half & 0x8000 ? -size : size;
}

/* The wide versions return how many elements they have done. */
#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

/* Every CPU with AVX2 has F16C, and not every compiler can ask for the latter. */
#define SINGA_WITH_F16C(call) (__builtin_cpu_supports("avx2") ? call : 0)

__attribute__((target("avx,f16c"))) static inline size_t singa_to_half_wide(
    const float *x, uint16_t *y, size_t n) {
  for (size_t i = 0; i + 8 <= n; i += 8)
    _mm_storeu_si128((__m128i *)(y + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT));
  return n - n % 8;
}

__attribute__((target("avx,f16c"))) static inline size_t singa_widen_wide(
    const uint16_t *x, float *y, size_t n) {
  for (size_t i = 0; i + 8 <= n; i += 8)
    _mm256_storeu_ps(y + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(x + i))));
  return n - n % 8;
}
#else
#define SINGA_WITH_F16C(call) 0
#endif

static inline void singa_to_half(const float *x, uint16_t *y, size_t n) {
  for (size_t i = SINGA_WITH_F16C(singa_to_half_wide(x, y, n)); i < n; i++)
    y[i] = singa_to_half_one(x[i]);
}

static inline void singa_widen(const uint16_t *x, float *y, size_t n) {
  for (size_t i = SINGA_WITH_F16C(singa_widen_wide(x, y, n)); i < n; i++)
    y[i] = singa_widen_one(x[i]);
}

/* Sums `count` vectors, `stride` elements apart, in their order and in float32. `total` may be
 * one of them. */
static inline void singa_sum_halves(const uint16_t *terms, size_t count, size_t stride,
                                    uint16_t *total, size_t n) {
  enum { SPAN = 512 };
  float sum[SPAN], term[SPAN];
  for (size_t at = 0; at < n; at += SPAN) {
    size_t span = n - at < SPAN ? n - at : SPAN;
    singa_widen(terms + at, sum, span);
    for (size_t each = 1; each < count; each++) {
      singa_widen(terms + each * stride + at, term, span);
      for (size_t i = 0; i < span; i++) sum[i] += term[i];
    }
    singa_to_half(sum, total + at, span);
  }
}

#endif
