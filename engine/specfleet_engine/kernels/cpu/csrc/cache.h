/* The layout of the KV cache. A page is [layer][kv_head][block], and a block is the keys, then the values, of BLOCK tokens.
 *
 * Keys are [head_dim / pair][BLOCK][pair] and values [BLOCK / pair][head_dim][pair], where `pair` is 2 if the format has
 * a product of pairs. That product adds the high half first, so the earlier token's value goes there: a sum over tokens
 * then runs in their order, and rounds alike wherever a tree has put them. Arm's product does not round that way.
 *
 * Quantised keys and values lie likewise, with bytes of codes for dimensions. After each come its scales, [group][BLOCK].
 */
#pragma once
#include "codes.h"
#include "dots.h"
#include "ops.h"

#define BLOCK 16
_Static_assert(BLOCK == RUN, "one dimension of a block's keys is decoded at once");

INLINE int pair_of(Format format) {
#if BF16_DOT && AVX512
    if (format == BF16) return 2;
#endif
    return 1;
}

/* Starts to read a line of the cache. Each group of rows asks again for lines that are already in the first level, which
 * is slow on AMD's processors if the hint names the second. Those with this mix of instructions are nearly all AMD's. */
INLINE void prefetch_kv(const char *line) {
#if AVX512 && BF16_DOT && !defined(__AMX_BF16__)
    __builtin_prefetch(line, 0, 3);
#else
    __builtin_prefetch(line, 0, 2);
#endif
}

INLINE int64_t half_block_bytes(const LayerCache *cache) { return BLOCK * cache->head_bytes; }

INLINE char *block_at(const LayerCache *cache, const int64_t *pages, int64_t head, uint32_t block) {
    uint32_t per_page = cache->page_tokens / BLOCK;
    int64_t index = head * per_page + block % per_page;
    int64_t page = pages[block / per_page * cache->groups + cache->group];
    return cache->memory + page * cache->page_bytes + index * 2 * half_block_bytes(cache);
}

/* Implements HeadFormat.hadamard of kernels/kv_formats.py. */
static inline void hadamard(float *head, int64_t dim) {
    int64_t size = dim & -dim;
    float next[dim], scale = 1 / __builtin_sqrtf(size);
    for (int64_t stage = 1; stage < size; stage *= 2) {
        for (int64_t at = 0; at < dim; at += size)
            for (int64_t i = 0; i < size / 2; i++) {
                float even = head[at + 2 * i], odd = head[at + 2 * i + 1];
                next[at + i] = even + odd, next[at + size / 2 + i] = even - odd;
            }
        memcpy(head, next, sizeof next);
    }
    for (int64_t i = 0; i < dim; i++) head[i] *= scale;
}

INLINE void rotate(float *restrict to, const float *restrict from, const LayerCache *cache, int64_t position, float scale) {
    int64_t half = cache->rotary_dim / 2;
    const float *cos = cache->rope + position * cache->rope_stride, *sin = cos + half;
    for (int64_t i = 0; i < half; i++) {
        to[i] = (from[i] * cos[i] - from[half + i] * sin[i]) * scale;
        to[half + i] = (from[half + i] * cos[i] + from[i] * sin[i]) * scale;
    }
    for (int64_t i = 2 * half; i < cache->head_dim; i++) to[i] = from[i] * scale;
    if (cache->format == FP4) hadamard(to, cache->head_dim);
}
