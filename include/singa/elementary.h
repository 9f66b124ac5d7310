/* exp, erf, tanh and what is built on them, without branches or calls, so that loops over them are
   vectorised. They use no fused multiply-add, and give the same bits at every vector width. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "singa/wide.h"

SINGA_INLINE float singa_from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

/* exp(x) / 2^n, for the nearest whole n, which it stores. */
SINGA_INLINE float singa_exp_fraction(float x, int32_t *n) {
  const float rounder = 12582912; /* 1.5 * 2^23: a sum with it has no fraction. */
  float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  *n = (int32_t)(bits - 0x4B400000u);
  float r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f; /* ln 2, in two parts. */
  float square = r * r;
  float tail = (0.49999994f + 0.16666521f * r) +
               square * ((0.041668389f + 0.0083687100f * r) + square * 0.0013814613f);
  return 1 + (r + square * tail);
}

SINGA_INLINE float singa_power_of_two(int32_t n) {
  return singa_from_bits(((uint32_t)n + 127) << 23);
}

SINGA_INLINE float singa_exp(float x) {
  int32_t n;
  /* What rounds to 0, as a masked score does, skips the product that would underflow slowly. */
  float near = x < -104 ? 0 : x, fraction = singa_exp_fraction(near > 90 ? 90 : near, &n);
  float y = fraction * singa_power_of_two(n >> 1) * singa_power_of_two(n - (n >> 1));
  return x < -104 ? 0 : y;
}

/* For x <= 0. Below 1e-28 it is 0, since products with subnormal numbers are slow. */
SINGA_INLINE float singa_decay(float x) {
  int32_t n;
  float fraction = singa_exp_fraction(x, &n), y = fraction * singa_power_of_two(n);
  return x < -64 ? 0 : y;
}

SINGA_INLINE float singa_sigmoid(float x) { return 1 / (1 + singa_exp(-x)); }

SINGA_INLINE float singa_tanh(float x) {
  float s = x * x;
  float series = -1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f +
                 s * (-1382 / 155925.f + s * (21844 / 6081075.f)))));
  float small = singa_decay(-2 * fabsf(x)), far = (1 - small) / (1 + small);
  return copysignf(s < 0.16f ? x + x * s * series : far, x);
}

/* erfc(x) / exp(-x^2) for x >= 0, by Abramowitz and Stegun's 7.1.26. */
SINGA_INLINE float singa_erfc_factor(float x) {
  float t = 1 / (1 + 0.3275911f * x);
  return t * (0.254829592f +
              t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
}

SINGA_INLINE float singa_erf(float x) {
  float s = x * x;
  float series = 1 + s * (-1 / 3.f + s * (1 / 10.f + s * (-1 / 42.f + s * (1 / 216.f +
                 s * (-1 / 1320.f + s * (1 / 9360.f))))));
  float far = 1 - singa_erfc_factor(fabsf(x)) * singa_decay(-s);
  return copysignf(s < 0.25f ? 1.12837917f * x * series : far, x);
}

/* The normal distribution's share below x. `bell` is exp(-x^2 / 2). */
SINGA_INLINE float singa_normal_below(float x, float bell) {
  float tail = 0.5f * singa_erfc_factor(fabsf(x) * 0.70710678f) * bell;
  return x < 0 ? tail : 1 - tail;
}

SINGA_INLINE float singa_gelu(float x) {
  return x * singa_normal_below(x, singa_decay(-0.5f * x * x));
}

SINGA_INLINE float singa_gelu_slope(float x) {
  float bell = singa_decay(-0.5f * x * x);
  return singa_normal_below(x, bell) + 0.39894228f * x * bell;
}

/* The sigmoid where 1e-28 may as well be 0. */
SINGA_INLINE float singa_gate(float x) {
  float small = singa_decay(-fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}

SINGA_INLINE float singa_tanh_gate(float x) {
  return singa_gate(1.59576912f * x * (1 + 0.044715f * x * x));
}

SINGA_INLINE float singa_gelu_tanh_slope(float x) {
  float gate = singa_tanh_gate(x), near = fabsf(x) > 20 ? 0 : x; /* The cube may overflow. */
  return gate + gate * (1 - gate) * 1.59576912f * near * (1 + 0.134145f * near * near);
}

SINGA_INLINE float singa_silu_slope(float x) {
  float gate = singa_gate(x);
  return gate * (1 + x * (1 - gate));
}
