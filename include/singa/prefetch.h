/* A loop that computes for long on each element would otherwise leave the memory idle meanwhile. */
#pragma once
#include "singa/wide.h"

/* It may reach past the end of an array, since a prefetch never faults. */
SINGA_INLINE void singa_prefetch(const float *x, long size) {
  for (long i = 0; i < size; i += 16) __builtin_prefetch(x + i);
}
