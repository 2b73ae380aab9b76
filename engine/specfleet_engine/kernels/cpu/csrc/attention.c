/* Paged tree attention. An item is one tile of rows and one KV head; `x` is the fused QKV and `extra` the LayerCache.
 * `weight`, if set, has each query head's sink. */
#include <math.h>
#include <stdlib.h>

#include "quantised.h"

#define KEY_VECTORS (BLOCK / LANES)
#define SCORE_ROWS (LANES == 16 ? 12 : 8 / KEY_VECTORS)
#define MIX_ROWS (LANES == 16 ? 6 : 4)
#define MIX_VECTORS (LANES == 16 ? 4 : 2)
#define BLOCKS_AHEAD 3

/* Rounds a row of floats, in place, to what multiplies the cache. Values come high half first, so their weights do too. */
INLINE void to_operand(float *row, int64_t count, int for_values, Format format) {
#if BF16_DOT && AVX512
    for (int64_t i = 0; pair_of(format) == 2 && i < count; i += LANES) {
        __m256i pairs = (__m256i)_mm512_cvtneps_pbh(load(row, i, F32));
        _mm256_storeu_si256((void *)(row + i / 2), for_values ? _mm256_rol_epi32(pairs, 16) : pairs);
    }
#endif
}

/* Each read also prefetches the same place in a later block, which spreads the requests evenly. */
INLINE vu cached(const char *data, const char *later, int64_t at, Format format) {
    prefetch_kv(later + at * pair_of(format) * format_bytes(format));
    return pair_of(format) == 2 ? *(const vu *)(data + 4 * at) : (vu)load(data, at, format);
}

INLINE vf dot_cached(vf sum, vu data, const float *x, int64_t at, Format format) {
    return dot_floats(sum, data, 0, ((const Word *)x)[at], pair_of(format) == 2 ? format : F32);
}

INLINE void score_block(float *scores, int64_t stride, const float *queries, const char *keys, const char *later, int64_t dim,
                        const int rows, const Format format) {
    if (is_quantised(format)) return score_codes(scores, stride, queries, keys, later, dim, rows, format);
    vf sum[SCORE_ROWS][KEY_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < KEY_VECTORS; v++) sum[r][v] = splat(0);
    for (int64_t d = 0; d < dim / pair_of(format); d++) UNROLL for (int v = 0; v < KEY_VECTORS; v++) {
        vu key = cached(keys, later, d * BLOCK + v * LANES, format);
        UNROLL for (int r = 0; r < rows; r++) sum[r][v] = dot_cached(sum[r][v], key, queries, r * dim + d, format);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < KEY_VECTORS; v++)
        ((vf *)(scores + r * stride))[v] = sum[r][v];
}

/* Adds one block's weighted values to `output`. Slots from `keys` on may hold NaN, so they are not even multiplied by 0. */
INLINE void mix_block(float *output, const float *weights, int64_t stride, const char *values, const char *later, int keys, int64_t dim,
                      const int rows, const int vectors, const Format format) {
    if (is_quantised(format)) return mix_codes(output, weights, stride, values, later, keys, dim, rows, format);
    const int pair = pair_of(format);
    for (int64_t d = 0; d < dim; d += vectors * LANES) {
        vf sum[MIX_ROWS][MIX_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] = ((vf *)(output + r * dim + d))[v];
#define ADD_VALUES(word, bits)                                                                                       \
    UNROLL for (int v = 0; v < vectors; v++) {                                                                       \
        vu value = cached(values, later, (word) * dim + d + v * LANES, format) & (bits);                                    \
        UNROLL for (int r = 0; r < rows; r++) sum[r][v] = dot_cached(sum[r][v], value, weights, r * stride + (word), format); \
    }
        for (int word = 0; word < keys / pair; word++) ADD_VALUES(word, 0xffffffff)
        if (keys % pair) ADD_VALUES(keys / pair, 0xffff0000)
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            ((vf *)(output + r * dim + d))[v] = sum[r][v];
    }
}

/* Turns scores into unnormalised softmax weights, with 0 for masked slots, and returns their sum. Each key is added to
 * the lane that its position on the row's own path gives it, so a tree node rounds exactly as plain decoding would.
 * A `sink` is the score of one more key, which has no slot. */
static float masked_softmax(float *scores, int64_t padded, const Row *row, const float *sink) {
    for (int64_t i = 0; i < padded - row->visible_len; i++)
        if (i >= 64 || !(row->mask >> i & 1)) scores[row->visible_len + i] = NEVER;
    vf *vectors = (vf *)scores, most = splat(NEVER), sum = {0};
    for (int64_t i = 0; i < padded / LANES; i++) most = larger(most, vectors[i]);
    float top = max_lanes(most);
    for (int64_t i = 0; i < padded / LANES; i++) {
        vectors[i] = exponential(vectors[i] - top);
        if ((i + 1) * LANES <= row->visible_len) sum += vectors[i];
        else sum += choose(lane_numbers() < (int32_t)(row->visible_len - i * LANES), vectors[i], splat(0));
    }
    float lanes[LANES];
    *(vf *)lanes = sum;
    for (int64_t mask = row->mask, place = row->visible_len; mask; mask &= mask - 1, place++)
        lanes[place % LANES] += scores[row->visible_len + __builtin_ctzll(mask)];
    return sum_lanes(*(vf *)lanes) + (sink ? expf(*sink - top) : 0);
}

/* Hides the first `behind` keys on the row's own path: slots of the context, and then its oldest ancestors. */
static void apply_window(float *scores, const Row *row, int64_t behind) {
    for (int64_t i = 0; i < MIN(behind, row->visible_len); i++) scores[i] = NEVER;
    for (int64_t mask = row->mask, place = row->visible_len; mask && place < behind; mask &= mask - 1, place++)
        scores[row->visible_len + __builtin_ctzll(mask)] = NEVER;
}

/* How many blocks lie before the window of every row. They are not read. */
INLINE int64_t blocks_behind(const LayerCache *cache, const Row *rows, int64_t count) {
    if (!cache->window) return 0;
    int64_t first = rows->slot;
    for (const Row *row = rows; row < rows + count; row++) first = MIN(first, MIN(row->visible_len, row->position + 1 - cache->window));
    return first > 0 ? first / BLOCK : 0;
}

/* One past the last slot that a tile attends to. The mask of its last row may name later slots. */
INLINE int64_t end_slot(const Row *last) {
    int64_t masked_end = last->mask ? last->visible_len + 64 - __builtin_clzll(last->mask) : 0;
    return masked_end > last->slot ? masked_end : last->slot + 1;
}

static void add_attention_scores(ScoreTarget target, int64_t head, const float *weights, int64_t padded, float sum) {
    if (!target.sums) return;
    vf *sums = (vf *)(target.sums + head * target.head_bytes), share = splat(1 / sum);
    for (int64_t i = 0; i < padded / LANES; i++) sums[i] = fused(((const vf *)weights)[i], share, sums[i]);
}

static float *scratch(int64_t floats) {
    static _Thread_local float *memory;
    static _Thread_local int64_t size;
    if (floats > size) {
        free(memory);
        size = 2 * CEIL_DIV(floats, 16) * 16;
        if (!(memory = aligned_alloc(64, size * sizeof(float)))) abort();
    }
    return memory;
}

/* Blocks lie far apart, so the hardware prefetcher cannot follow them. This visits them in the order of their use, and
 * goes on into the next item, which the same thread is likely to take. */
typedef struct {
    const Op *op;
    const Batch *batch;
    const int64_t *pages;
    int64_t item, head, skipped, blocks, turn;
} Prefetcher;

INLINE const char *next_block(Prefetcher *prefetcher) {
    const LayerCache *cache = prefetcher->op->extra;
    const Batch *batch = prefetcher->batch;
    if (prefetcher->turn == 2 * prefetcher->blocks) {
        if (prefetcher->item + 1 == batch->tile_count * cache->kv_heads) return cache->memory;
        Tile tile = batch->tiles[++prefetcher->item % batch->tile_count];
        const Row *last = &batch->rows[tile.first + tile.count - 1];
        prefetcher->pages = batch->pages + last->table, prefetcher->head = prefetcher->item / batch->tile_count;
        prefetcher->skipped = blocks_behind(cache, batch->rows + tile.first, tile.count);
        prefetcher->blocks = CEIL_DIV(end_slot(last), BLOCK) - prefetcher->skipped, prefetcher->turn = 0;
    }
    int64_t half = half_block_bytes(cache), is_value = prefetcher->turn >= prefetcher->blocks;
    const char *data = block_at(cache, prefetcher->pages, prefetcher->head, prefetcher->skipped + prefetcher->turn++ - is_value * prefetcher->blocks);
    return data + is_value * half;
}

INLINE void attend_as(const Op *op, const Batch *batch, int64_t item, const int64_t dim, const Format format) {
    const LayerCache *cache = op->extra;
    Tile tile = batch->tiles[item % batch->tile_count];
    const Row *rows = batch->rows + tile.first;
    const int64_t *pages = batch->pages + rows->table;
    int64_t head = item / batch->tile_count, group = cache->heads / cache->kv_heads;
    int64_t skipped = blocks_behind(cache, rows, tile.count), origin = skipped * BLOCK; /* the slot of the first score */
    int64_t count = tile.count * group, keys = end_slot(rows + tile.count - 1) - origin, blocks = CEIL_DIV(keys, BLOCK);
    int64_t stride = (blocks | 1) * BLOCK, half = half_block_bytes(cache);
    float *queries = scratch(count * (2 * dim + stride + 1)); /* [count][dim], like `output` */
    float *output = queries + count * dim, *scores = output + count * dim, *sums = scores + count * stride;

    for (int64_t r = tile.first; r < tile.first + tile.count; r++)
        for (int64_t i = head * group * dim; i < (head + 1) * group * dim; i += 16) {
            __builtin_prefetch((const float *)op->x + r * op->x_width + i, 0, 2);
            __builtin_prefetch((const float *)op->y + r * op->y_width + i, 1, 2);
        }
    for (int64_t q = 0; q < count; q++) {
        const float *x = (const float *)op->x + (tile.first + q / group) * op->x_width;
        rotate(queries + q * dim, x + (head * group + q % group) * dim, cache, rows[q / group].position, 1 / sqrtf(dim));
        to_operand(queries + q * dim, dim, 0, format);
    }
    memset(output, 0, count * dim * sizeof(float));

    /* Keys of every block, then values. */
    Prefetcher ahead = {op, batch, pages, item, head, skipped, blocks, 0};
    for (int i = 0; i < BLOCKS_AHEAD; i++) next_block(&ahead);
    for (int64_t block = 0; block < blocks; block++) {
        const char *data = block_at(cache, pages, head, skipped + block);
        const char *later = next_block(&ahead);
        for (int64_t q = 0; q < count; q += SCORE_ROWS, later = data) {
#define SCORE(n)                                                                                                     \
    case n:                                                                                                          \
        if (n <= SCORE_ROWS)                                                                                         \
            score_block(scores + q * stride + block * BLOCK, stride, queries + q * dim, data, later, dim, MIN(n, SCORE_ROWS), format); \
        break;
            switch (MIN(count - q, SCORE_ROWS)) {
                SCORE(1) SCORE(2) SCORE(3) SCORE(4) SCORE(5) SCORE(6) SCORE(7) SCORE(8) SCORE(9) SCORE(10) SCORE(11) SCORE(12)
            }
        }
    }
    for (int64_t q = 0; q < count; q++) {
        Row row = rows[q / group];
        row.visible_len -= origin;
        if (cache->window) apply_window(scores + q * stride, &row, row.position + 1 - cache->window - origin);
        const float *sink = op->weight ? (const float *)op->weight + head * group + q % group : NULL;
        sums[q] = masked_softmax(scores + q * stride, blocks * BLOCK, &row, sink);
        if (batch->score_targets) add_attention_scores(batch->score_targets[tile.first + q / group], head, scores + q * stride, blocks * BLOCK, sums[q]);
        to_operand(scores + q * stride, blocks * BLOCK, 1, format);
    }
    for (int64_t block = 0; block < blocks; block++) {
        const char *data = block_at(cache, pages, head, skipped + block) + half;
        const float *weights = scores + block * BLOCK / pair_of(format);
        int filled = MIN(BLOCK, keys - block * BLOCK);
        const char *later = next_block(&ahead);
        for (int64_t q = 0; q < count; q += MIX_ROWS, later = data) {
#define MIX(n, vectors)                                     \
    if (n <= MIX_ROWS && MIN(count - q, MIX_ROWS) == n)     \
        mix_block(output + q * dim, weights + q * stride, stride, data, later, filled, dim, MIN(n, MIX_ROWS), vectors, format);
#define MIXES(vectors) MIX(1, vectors) MIX(2, vectors) MIX(3, vectors) MIX(4, vectors) MIX(5, vectors) MIX(6, vectors)
            if (is_quantised(format) || dim % (MIX_VECTORS * LANES)) {
                MIXES(1)
            } else {
                MIXES(MIX_VECTORS)
            }
        }
    }

    for (int64_t q = 0; q < count; q++) {
        int64_t at = (tile.first + q / group) * op->y_width + (head * group + q % group) * dim;
        for (int64_t d = 0; d < dim; d += LANES) store(op->y, at + d, load(output, q * dim + d, F32) / sums[q], F32);
    }
}

/* Not inlined, so that it does not affect how the other formats are compiled. */
static __attribute__((noinline)) void attend_quantised(const Op *op, const Batch *batch, int64_t item, int64_t dim, Format format) {
    if (format == FP4) attend_as(op, batch, item, dim, FP4);
    else if (format == FP8) dim == 64 ? attend_as(op, batch, item, 64, FP8) : attend_as(op, batch, item, dim, FP8);
    else dim == 64 ? attend_as(op, batch, item, 64, I8) : attend_as(op, batch, item, dim, I8);
}

void attend(const Op *op, const Batch *batch, int64_t item) {
    const LayerCache *cache = op->extra;
    int64_t dim = cache->head_dim;
    if (is_quantised(cache->format)) attend_quantised(op, batch, item, dim, cache->format);
    else if (cache->format == F32) attend_as(op, batch, item, dim, F32);
    else if (cache->format == F16) attend_as(op, batch, item, dim, F16);
    else if (dim == 64) attend_as(op, batch, item, 64, BF16); /* a known size frees a register for each row */
    else attend_as(op, batch, item, dim, BF16);
}
