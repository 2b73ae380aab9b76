/* Writes, reads and moves keys and values. */
#include "cache.h"

/* One token's key or value, or its scales: `count` units of `size` bytes, `step` units apart. */
typedef struct {
    char *start;
    int64_t size, step, count;
} Strip;

INLINE Strip strip_of(const LayerCache *cache, char *block, int64_t slot, int is_value) {
    int64_t size = format_bytes(cache->format), pair = pair_of(cache->format), place = slot % BLOCK;
    int64_t units = code_bytes(cache->head_dim, cache->format);
    if (!is_value) return (Strip){block + place * pair * size, pair * size, BLOCK, units / pair};
    int64_t first = (place & -pair) * units + (~place & (pair - 1));
    return (Strip){block + half_block_bytes(cache) + first * size, size, pair, units};
}

INLINE Strip scales_of(const LayerCache *cache, char *block, int64_t slot, int is_value) {
    int64_t size = scale_bytes(cache->format), dim = cache->head_dim;
    char *scales = block + is_value * half_block_bytes(cache) + BLOCK * code_bytes(dim, cache->format);
    return (Strip){scales + slot % BLOCK * size, size, BLOCK, dim / group_size(dim, cache->format)};
}

INLINE Strip in_a_row(const void *start, Strip like) { return (Strip){(char *)start, like.size, 1, like.count}; }

INLINE void copy_strip(Strip to, Strip from) {
#define COPY(size) \
    for (int64_t i = 0; i < to.count; i++) memmove(to.start + size * i * to.step, from.start + size * i * from.step, size)
    if (to.step == 1 && from.step == 1) memmove(to.start, from.start, to.count * to.size);
    else if (to.size == 4) COPY(4);
    else if (to.size == 2) COPY(2);
    else COPY(1);
}

INLINE void convert(void *to, Format to_format, const void *from, Format from_format, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(to, i, load(from, i, from_format), to_format);
}

static void write_head(const LayerCache *cache, char *block, int64_t slot, int is_value, const float *values) {
    int64_t dim = cache->head_dim, format = cache->format, group = group_size(dim, format);
    char data[4 * dim], scales[dim];
    if (is_quantised(format)) {
        for (int64_t i = 0, g = 0; i < dim; i += group, g++)
            encode(data + code_bytes(i, format), scales + g * scale_bytes(format), values + i, group, format);
        Strip to = scales_of(cache, block, slot, is_value);
        copy_strip(to, in_a_row(scales, to));
    } else convert(data, format, values, F32, dim);
    Strip to = strip_of(cache, block, slot, is_value);
    copy_strip(to, in_a_row(data, to));
}

static void read_head(const LayerCache *cache, char *block, int64_t slot, int is_value, float *values) {
    int64_t dim = cache->head_dim, format = cache->format, group = group_size(dim, format);
    char data[4 * dim];
    Strip from = strip_of(cache, block, slot, is_value);
    copy_strip(in_a_row(data, from), from);
    if (!is_quantised(format)) return convert(values, F32, data, format, dim);
    Strip scales = scales_of(cache, block, 0, is_value);
    for (int64_t first = 0; first < dim; first += group, scales.start += BLOCK * scales.size) {
        vf scale[RUN_VECTORS], run[RUN_VECTORS];
        decode_scales(scale, scales.start, format);
        for (int64_t i = first; i < first + group; i += RUN) {
            decode(run, codes_at(data, i, format), format);
            for (int v = 0; v < RUN_VECTORS; v++) store(values, i + v * LANES, run[v] * ((float *)scale)[slot % BLOCK], F32);
        }
    }
}

/* An item is one tile of rows and one KV head; `x` is the fused QKV and `extra` the LayerCache. */
void store_kv(const Op *op, const Batch *batch, int64_t item) {
    const LayerCache *cache = op->extra;
    Tile tile = batch->tiles[item % batch->tile_count];
    int64_t head = item / batch->tile_count, dim = cache->head_dim;
    float key[dim];
    for (int64_t r = tile.first; r < tile.first + tile.count; r++) {
        const Row *row = &batch->rows[r];
        const float *k = (const float *)op->x + r * op->x_width + (cache->heads + head) * dim;
        char *block = block_at(cache, batch->pages + row->table, head, row->slot / BLOCK);
        rotate(key, k, cache, row->position, 1);
        write_head(cache, block, row->slot, 0, key);
        write_head(cache, block, row->slot, 1, k + cache->kv_heads * dim);
    }
}

/* Starts to read a slot's key, which is spread over its whole half of the block, and its value. */
INLINE void prefetch_slot(const LayerCache *cache, const int64_t *pages, int64_t head, int64_t slot) {
    char *block = block_at(cache, pages, head, slot / BLOCK);
    for (int is_value = 0; is_value < 2; is_value++) {
        Strip strip = strip_of(cache, block, slot, is_value);
        for (int64_t at = 0; at < strip.count * strip.step * strip.size; at += 64) __builtin_prefetch(strip.start + at);
    }
}

/* Copies slot `moves[2i]` to slot `moves[2i + 1]`, in order, in every layer. */
EXPORT void specfleet_move(const LayerCache *caches, int64_t layers, const int64_t *pages, const int64_t *moves, int64_t count) {
    for (const LayerCache *cache = caches; cache < caches + layers; cache++)
        for (int64_t head = 0; head < cache->kv_heads; head++)
            for (int64_t i = 0; i < count; i++) {
                int64_t old = moves[2 * i], new = moves[2 * i + 1];
                if (head + 1 < cache->kv_heads) {
                    prefetch_slot(cache, pages, head + 1, old);
                    prefetch_slot(cache, pages, head + 1, new);
                }
                char *from = block_at(cache, pages, head, old / BLOCK), *to = block_at(cache, pages, head, new / BLOCK);
                for (int is_value = 0; is_value < 2; is_value++) {
                    copy_strip(strip_of(cache, to, new, is_value), strip_of(cache, from, old, is_value));
                    if (is_quantised(cache->format))
                        copy_strip(scales_of(cache, to, new, is_value), scales_of(cache, from, old, is_value));
                }
            }
}

/* `values` is [page_tokens][layers][2][kv_heads][head_dim] in `format`. */
EXPORT void specfleet_copy_page(const LayerCache *caches, int64_t layers, int64_t page, char *values, int64_t format, int64_t write) {
    int64_t dim = caches->head_dim, heads = caches->kv_heads;
    float floats[dim];
    for (int64_t layer = 0; layer < layers; layer++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t slot = 0; slot < caches->page_tokens; slot++)
                for (int is_value = 0; is_value < 2; is_value++) {
                    char *block = block_at(caches + layer, &page, head, slot / BLOCK);
                    char *given = values + (((slot * layers + layer) * 2 + is_value) * heads + head) * dim * format_bytes(format);
                    if (write) convert(floats, F32, given, format, dim), write_head(caches + layer, block, slot, is_value, floats);
                    else read_head(caches + layer, block, slot, is_value, floats), convert(given, format, floats, F32, dim);
                }
}
