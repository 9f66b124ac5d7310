/* The stream of NumPy's PCG64, from any place in it, so that threads can share out a draw. */
#pragma once
#include <stdint.h>

typedef unsigned __int128 singa_uint128;

typedef struct {
  singa_uint128 state, increment;
} singa_pcg64;

#define SINGA_UINT128(high, low) ((singa_uint128)(high) << 64 | (low))
#define SINGA_PCG64_FACTOR SINGA_UINT128(0x2360ED051FC65DA4u, 0x4385DF649FCCF645u)

/* The generator after this many draws. Two steps of one affine map are a step of another. */
static singa_pcg64 singa_pcg64_after(singa_pcg64 generator, uint64_t draws) {
  singa_uint128 factor = SINGA_PCG64_FACTOR, term = generator.increment;
  for (; draws; draws >>= 1, term *= factor + 1, factor *= factor)
    if (draws & 1) generator.state = generator.state * factor + term;
  return generator;
}

static inline uint64_t singa_pcg64_draw(singa_pcg64 *generator) {
  generator->state = generator->state * SINGA_PCG64_FACTOR + generator->increment;
  uint64_t high = generator->state >> 64, bits = high ^ (uint64_t)generator->state;
  return bits >> (high >> 58) | bits << (-(high >> 58) & 63);
}
