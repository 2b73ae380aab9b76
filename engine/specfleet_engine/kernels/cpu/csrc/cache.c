/* Writes and moves keys and values. */
#include "cache.h"

/* One token's key or value: `count` units of `size` bytes, `step` units apart. */
typedef struct {
    char *start;
    int64_t size, step, count;
} Strip;

INLINE Strip strip_of(const Cache *cache, char *block, int64_t slot, int is_value) {
    int64_t size = format_bytes(cache->format), pair = pair_of(cache->format), dim = cache->head_dim, place = slot % BLOCK;
    if (!is_value) return (Strip){block + place * pair * size, pair * size, BLOCK, dim / pair};
    int64_t first = (BLOCK + (place & -pair)) * dim + (~place & (pair - 1));
    return (Strip){block + first * size, size, pair, dim};
}

INLINE void copy_strip(Strip to, const char *from, int64_t from_step) {
    if (to.step == 1 && from_step == 1) memcpy(to.start, from, to.count * to.size);
    else if (to.size == 4)
        for (int64_t i = 0; i < to.count; i++) memcpy(to.start + 4 * i * to.step, from + 4 * i * from_step, 4);
    else
        for (int64_t i = 0; i < to.count; i++) memcpy(to.start + 2 * i * to.step, from + 2 * i * from_step, 2);
}

/* An item is one tile of rows and one KV head; `x` is the fused QKV and `extra` the Cache. */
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
        for (int is_value = 0; is_value < 2; is_value++) {
            const float *source = is_value ? k + cache->kv_heads * dim : key;
            for (int64_t i = 0; i < dim; i += LANES) store(rounded, i, load(source, i, F32), cache->format);
            copy_strip(strip_of(cache, block, row->slot, is_value), (char *)rounded, 1);
        }
    }
}

/* Copies slot `moves[2i]` to slot `moves[2i + 1]`, in order, in every layer. */
EXPORT void specfleet_move(const Cache *cache, const int64_t *pages, const int64_t *moves, int64_t count) {
    for (int64_t layer = 0; layer < cache->layers; layer++)
        for (int64_t head = 0; head < cache->kv_heads; head++)
            for (int64_t i = 0; i < count; i++) {
                int64_t old = moves[2 * i], new = moves[2 * i + 1];
                char *from = block_at(cache, pages, layer, head, old / BLOCK);
                char *to = block_at(cache, pages, layer, head, new / BLOCK);
                for (int is_value = 0; is_value < 2; is_value++) {
                    Strip source = strip_of(cache, from, old, is_value);
                    copy_strip(strip_of(cache, to, new, is_value), source.start, source.step);
                }
            }
}
