/* Attention's two products on a quantised block. Codes are decoded in registers, and a scale multiplies a whole group's
 * score or a token's weight. Each read also prefetches the same place in a later block.
 */
#pragma once
#include "cache.h"

#define MOST_ROWS 12
#define WIDE_RUNS 4

INLINE void score_codes(float *scores, int64_t stride, const float *queries, const char *keys, const char *later, int64_t dim,
                        const int rows, const Format format) {
    const int64_t group = group_size(dim, format);
    int64_t scales = BLOCK * code_bytes(dim, format);
    for (int64_t first = 0; first < dim; first += group, scales += BLOCK * scale_bytes(format)) {
        vf sum[MOST_ROWS][RUN_VECTORS], key[RUN_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++) sum[r][v] = splat(0);
#define ADD_KEYS(codes, d)                                                                       \
    decode(key, codes, format);                                                                  \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++)           \
        sum[r][v] = accumulate(sum[r][v], key[v], queries[r * dim + first + (d)]);
        const int64_t start = BLOCK * code_bytes(first, format);
        for (int64_t line = 0; line < code_bytes(group, format); line += 4) {
            prefetch_kv(later + start + line * BLOCK);
            UNROLL for (int i = 0; i < 4; i++) {
                const Codes *codes = (const Codes *)(keys + start) + line + i;
                ADD_KEYS(format == FP4 ? *codes << 4 : *codes, line + i)
                if (format != FP4) continue;
                ADD_KEYS(*codes, line + i + RUN / 2)
            }
        }
        prefetch_kv(later + scales);
        decode_scales(key, keys + scales, format);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
            vf *score = (vf *)(scores + r * stride) + v;
            if (first) *score = fused(sum[r][v], key[v], *score);
            else *score = sum[r][v] * key[v];
        }
    }
}

INLINE void mix_runs(float *mixed, vf weights[][RUN_VECTORS], const char *values, const char *later, int keys, int64_t dim,
                     const int rows, const int runs, const Format format) {
    vf sum[MOST_ROWS][WIDE_RUNS * RUN_VECTORS], value[RUN_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < runs * RUN_VECTORS; v++)
        sum[r][v] = ((vf *)(mixed + r * dim))[v];
    for (int key = 0; key < keys; key++) {
        prefetch_kv(later + key * code_bytes(dim, format));
        UNROLL for (int run = 0; run < runs; run++) {
            decode(value, codes_at(values + key * code_bytes(dim, format), run * RUN, format), format);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
                vf *to = &sum[r][run * RUN_VECTORS + v];
                *to = accumulate(*to, value[v], ((const float *)weights[r])[key]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < runs * RUN_VECTORS; v++)
        ((vf *)(mixed + r * dim))[v] = sum[r][v];
}

/* Slots from `keys` on may hold any bytes. Few rows take a whole group at once, so that enough sums are under way. */
INLINE void mix_codes(float *mixed, const float *weights, int64_t stride, const char *values, const char *later, int keys,
                      int64_t dim, const int rows, const Format format) {
    const int64_t group = group_size(dim, format);
    int64_t scales = BLOCK * code_bytes(dim, format);
    for (int64_t first = 0; first < dim; first += group, scales += BLOCK * scale_bytes(format)) {
        vf scale[RUN_VECTORS], scaled[MOST_ROWS][RUN_VECTORS];
        prefetch_kv(later + scales);
        decode_scales(scale, values + scales, format);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < RUN_VECTORS; v++)
            scaled[r][v] = load(weights, r * stride + v * LANES, F32) * scale[v];
#define MIX_RUNS(d, runs) \
    mix_runs(mixed + (d), scaled, values + code_bytes(d, format), later + code_bytes(d, format), keys, dim, rows, runs, format)
        if (group == WIDE_RUNS * RUN && rows * WIDE_RUNS * RUN_VECTORS <= (LANES == 16 ? 24 : 8)) MIX_RUNS(first, WIDE_RUNS);
        else
            for (int64_t d = first; d < first + group; d += RUN) MIX_RUNS(d, 1);
    }
}
