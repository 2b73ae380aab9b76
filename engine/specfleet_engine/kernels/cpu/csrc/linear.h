/* What the matrix products of linear.c and compressed.c share. */
#pragma once
#include "dots.h"
#include "ops.h"

#define CHUNK 128 /* words of a panel that stay in the first-level cache while all rows use them */

/* Bytes of prefetch, and its locality. Processors with this mix of instructions are nearly all AMD's, which stream
 * fastest past the caches. Intel's keep more requests in flight for the second level. */
#if AVX512 && BF16_DOT && !defined(__AMX_BF16__)
enum { AHEAD = 8192, LOCALITY = 0 };
#else
enum { AHEAD = 4096, LOCALITY = 2 };
#endif

/* Compressed weights are decoded into vector registers, so they need a BF16 product that takes them from there. */
#if AVX512 && BF16_DOT && !defined(__AMX_BF16__)
#define HAS_B12 1
#else
#define HAS_B12 0
#endif

/* Adds one panel's products to `sums`. `x` is the first of `rows` staged rows, out of `all_rows`. */
void multiply_compressed(vf sums[][2], const Op *op, int64_t panel, const Word *x, int rows, int64_t all_rows);
