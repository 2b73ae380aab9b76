/* Paged tree attention. An item is one tile of rows and one KV head; `x` is the fused QKV and `extra` the Cache. */
#include <math.h>
#include <stdlib.h>

#include "ops.h"

#define KEY_VECTORS (BLOCK / LANES)
#define SCORE_ROWS (8 / KEY_VECTORS)
#define MIX_ROWS 4
#define MIX_VECTORS (LANES == 16 ? 4 : 2)

INLINE int64_t half_block_bytes(const Cache *cache) { return BLOCK * cache->head_dim * format_bytes(cache->format); }

INLINE char *block_at(const Cache *cache, const int64_t *pages, int64_t layer, int64_t head, uint32_t block) {
    uint32_t per_page = cache->page_tokens / BLOCK;
    int64_t index = (layer * cache->kv_heads + head) * per_page + block % per_page;
    return cache->memory + pages[block / per_page] * cache->page_bytes + index * 2 * half_block_bytes(cache);
}

INLINE void copy_strided(char *to, int to_step, const char *from, int from_step, int64_t count, Format format) {
    if (format == F32)
        for (int64_t i = 0; i < count; i++) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    else
        for (int64_t i = 0; i < count; i++) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
}

INLINE void rotate(float *restrict to, const float *restrict from, const Cache *cache, int64_t position, float scale) {
    int64_t half = cache->head_dim / 2;
    const float *cos = cache->rope + position * 2 * half, *sin = cos + half;
    for (int64_t i = 0; i < half; i++) {
        to[i] = (from[i] * cos[i] - from[half + i] * sin[i]) * scale;
        to[half + i] = (from[half + i] * cos[i] + from[i] * sin[i]) * scale;
    }
}

void store_kv(const Op *op, const Pass *pass, int64_t item) {
    const Cache *cache = op->extra;
    Tile tile = pass->tiles[item % pass->tile_count];
    int64_t head = item / pass->tile_count, dim = cache->head_dim;
    float key[dim], rounded[dim];
    for (int64_t r = tile.first; r < tile.first + tile.count; r++) {
        const Row *row = &pass->rows[r];
        const float *k = (const float *)op->x + r * op->x_width + (cache->heads + head) * dim;
        char *block = block_at(cache, pass->pages + row->table, op->layer, head, row->slot / BLOCK);
        rotate(key, k, cache, row->position, 1);
        for (int64_t i = 0; i < dim; i += LANES) {
            store(rounded, i, load(key, i, F32), cache->format);
            store(block, (BLOCK + row->slot % BLOCK) * dim + i, load(k, cache->kv_heads * dim + i, F32), cache->format);
        }
        copy_strided(block + row->slot % BLOCK * format_bytes(cache->format), BLOCK, (char *)rounded, 1, dim, cache->format);
    }
}

/* Copies slot `moves[2i]` to slot `moves[2i + 1]`, in order, in every layer. */
EXPORT void specfleet_move(const Cache *cache, const int64_t *pages, const int64_t *moves, int64_t count) {
    int64_t size = format_bytes(cache->format), dim = cache->head_dim;
    for (int64_t layer = 0; layer < cache->layers; layer++)
        for (int64_t head = 0; head < cache->kv_heads; head++)
            for (int64_t i = 0; i < count; i++) {
                int64_t old = moves[2 * i], new = moves[2 * i + 1];
                char *from = block_at(cache, pages, layer, head, old / BLOCK);
                char *to = block_at(cache, pages, layer, head, new / BLOCK);
                copy_strided(to + new % BLOCK * size, BLOCK, from + old % BLOCK * size, BLOCK, dim, cache->format);
                memcpy(to + (BLOCK + new % BLOCK) * dim * size, from + (BLOCK + old % BLOCK) * dim * size, dim * size);
            }
}

INLINE void score_block(float *scores, int64_t stride, const float *queries, const char *keys, int64_t dim,
                        const int rows, const Format format) {
    vf sum[SCORE_ROWS][KEY_VECTORS] = {0};
    for (int64_t d = 0; d < dim; d++) UNROLL for (int v = 0; v < KEY_VECTORS; v++) {
        vf key = load(keys, d * BLOCK + v * LANES, format);
        UNROLL for (int r = 0; r < rows; r++) sum[r][v] = fused(key, splat(queries[r * dim + d]), sum[r][v]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < KEY_VECTORS; v++)
        ((vf *)(scores + r * stride))[v] = sum[r][v];
}

INLINE void mix_block(float *mixed, const float *weights, int64_t stride, const char *values, int keys, int64_t dim,
                      const int rows, const int vectors, const Format format) {
    for (int64_t d = 0; d < dim; d += vectors * LANES) {
        vf sum[MIX_ROWS][MIX_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] = ((vf *)(mixed + r * dim + d))[v];
        for (int key = 0; key < keys; key++) UNROLL for (int v = 0; v < vectors; v++) {
            vf value = load(values, key * dim + d + v * LANES, format);
            UNROLL for (int r = 0; r < rows; r++) sum[r][v] = fused(value, splat(weights[r * stride + key]), sum[r][v]);
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            ((vf *)(mixed + r * dim + d))[v] = sum[r][v];
    }
}

/* Turns scores into weights, with 0 for unseen slots, and returns their sum. A key is added to the lane that its
 * place on the row's own path gives it, so a tree node rounds exactly as plain decoding of that path would. */
static float soften(float *scores, int64_t padded, const Row *row) {
    for (int64_t i = 0; i < padded - row->seen; i++)
        if (i >= 64 || !(row->mask >> i & 1)) scores[row->seen + i] = NEVER;
    vf *vectors = (vf *)scores, most = splat(NEVER), sum = {0};
    for (int64_t i = 0; i < padded / LANES; i++) most = larger(most, vectors[i]);
    float top = max_lanes(most);
    for (int64_t i = 0; i < padded / LANES; i++) {
        vectors[i] = exponential(vectors[i] - top);
        sum += choose(lane_numbers() < (int32_t)(row->seen - i * LANES), vectors[i], splat(0));
    }
    float lanes[LANES];
    *(vf *)lanes = sum;
    for (int64_t mask = row->mask, place = row->seen; mask; mask &= mask - 1, place++)
        lanes[place % LANES] += scores[row->seen + __builtin_ctzll(mask)];
    return sum_lanes(*(vf *)lanes);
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

INLINE void attend_as(const Op *op, const Pass *pass, int64_t item, const Format format) {
    const Cache *cache = op->extra;
    Tile tile = pass->tiles[item % pass->tile_count];
    const Row *rows = pass->rows + tile.first;
    const int64_t *pages = pass->pages + rows->table;
    int64_t head = item / pass->tile_count, dim = cache->head_dim, group = cache->heads / cache->kv_heads;
    int64_t count = tile.count * group, keys = rows[tile.count - 1].slot + 1, blocks = CEIL_DIV(keys, BLOCK);
    int64_t stride = (blocks | 1) * BLOCK, half = half_block_bytes(cache);
    float *queries = scratch(count * (2 * dim + stride + 1)); /* [count][dim], like `mixed` */
    float *mixed = queries + count * dim, *scores = mixed + count * dim, *sums = scores + count * stride;

    for (int64_t q = 0; q < count; q++) {
        const float *x = (const float *)op->x + (tile.first + q / group) * op->x_width;
        rotate(queries + q * dim, x + (head * group + q % group) * dim, cache, rows[q / group].position, 1 / sqrtf(dim));
    }
    memset(mixed, 0, count * dim * sizeof(float));

    /* Keys of every block, then values. Blocks lie far apart, where the processor would not look ahead. */
    for (int64_t turn = 0; turn < 2 * blocks; turn++) {
        int64_t block = turn < blocks ? turn : turn - blocks, later = MIN(turn + 2, 2 * blocks - 1);
        const char *next = later < blocks ? block_at(cache, pages, op->layer, head, later)
                                          : block_at(cache, pages, op->layer, head, later - blocks) + half;
        for (int64_t i = 0; i < half; i += 64) __builtin_prefetch(next + i, 0, 2);
        const char *data = block_at(cache, pages, op->layer, head, block);
        if (turn == blocks)
            for (int64_t q = 0; q < count; q++) sums[q] = soften(scores + q * stride, blocks * BLOCK, &rows[q / group]);
        for (int64_t q = 0; turn < blocks && q < count; q += SCORE_ROWS) {
#define SCORE(n)                                                                                                   \
    if (n <= SCORE_ROWS && MIN(count - q, SCORE_ROWS) == n)                                                        \
        score_block(scores + q * stride + block * BLOCK, stride, queries + q * dim, data, dim, MIN(n, SCORE_ROWS), format);
            SCORE(1) SCORE(2) SCORE(3) SCORE(4) SCORE(5) SCORE(6) SCORE(7) SCORE(8)
        }
        for (int64_t q = 0; turn >= blocks && q < count; q += MIX_ROWS) {
            int filled = MIN(BLOCK, keys - block * BLOCK); /* later slots may hold any bytes */
#define MIX(n, vectors)                      \
    if (MIN(count - q, MIX_ROWS) == n)       \
        mix_block(mixed + q * dim, scores + q * stride + block * BLOCK, stride, data + half, filled, dim, n, vectors, format);
            if (dim % (MIX_VECTORS * LANES)) {
                MIX(1, 1) MIX(2, 1) MIX(3, 1) MIX(4, 1)
            } else {
                MIX(1, MIX_VECTORS) MIX(2, MIX_VECTORS) MIX(3, MIX_VECTORS) MIX(4, MIX_VECTORS)
            }
        }
    }

    for (int64_t q = 0; q < count; q++) {
        int64_t at = (tile.first + q / group) * op->y_width + (head * group + q % group) * dim;
        for (int64_t d = 0; d < dim; d += LANES) store(op->y, at + d, load(mixed, q * dim + d, F32) / sums[q], F32);
    }
}

void attend(const Op *op, const Pass *pass, int64_t item) {
    switch (((const Cache *)op->extra)->format) {
    case F32: attend_as(op, pass, item, F32); break;
    case BF16: attend_as(op, pass, item, BF16); break;
    default: attend_as(op, pass, item, F16);
    }
}
