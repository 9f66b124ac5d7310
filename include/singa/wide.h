/* SINGA_WIDE compiles a function for AVX-512 and AVX2 too; the loader picks one by the CPU. */
#pragma once
#include <stdlib.h> /* For __GLIBC__, whose loader does the picking. */

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define SINGA_WIDE __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SINGA_WIDE
#endif

/* For what such a function calls, which would otherwise be compiled for the narrowest only. */
#define SINGA_INLINE static inline __attribute__((always_inline))
