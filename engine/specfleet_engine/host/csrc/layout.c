/* Encodes a batch as the metadata that the GPU's kernels read. kernels/cuda/layout.py gives the format. */
#include <string.h>

#include "forest.h"

/* A slice of n times as many rows has that many times the tiles, so its keys get 1/n of the splits. */
enum { FULLY_SPLIT_ROWS = 32 };

typedef struct { int64_t items, items_offset, merges, merges_offset; } Header;
typedef struct { int64_t token, position, pool_slot, visible_len, mask, selected; } Row;
typedef struct { int64_t first_row, rows, table, first_key, end_key, first_masked, partial; } Item;
typedef struct { int64_t row, partial, stride, splits; } Merge;

/* A `ForwardBatch`. */
typedef struct {
    const int64_t *pages, *tables, *starts, *sizes, *context_lens, *scored, *tokens, *positions, *masks;
    int64_t num_pages, num_slices;
} Batch;

typedef struct {
    int64_t rows, has_targets, page_tokens, groups, window;
    int64_t tile_rows, max_splits, split_keys, partial_rows;
} Shape;

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Whether every slice has rows, and pages for them. */
static int is_in_bounds(const Batch *batch, const Shape *shape) {
    for (int64_t slice = 0; slice < batch->num_slices; slice++) {
        int64_t table_end = slice + 1 < batch->num_slices ? batch->tables[slice + 1] : batch->num_pages;
        int64_t slots = (table_end - batch->tables[slice]) / shape->groups * shape->page_tokens;
        if (batch->sizes[slice] < 1 || batch->starts[slice] + batch->sizes[slice] > slots) return 0;
    }
    return 1;
}

/* `tables` is where the page tables begin in the metadata. */
static void write_rows(const Batch *batch, const Shape *shape, int64_t tables, Row *rows) {
    for (int64_t row = 0; row < shape->rows; row++) rows[row] = (Row){.pool_slot = -1};
    for (int64_t slice = 0, row = 0, selected = 0; slice < batch->num_slices; slice++) {
        for (int64_t offset = 0; offset < batch->sizes[slice]; offset++, row++) {
            int64_t slot = batch->starts[slice] + offset;
            int64_t entry = batch->tables[slice] + slot / shape->page_tokens * shape->groups;
            int64_t page = shape->groups == 1 ? batch->pages[entry] : tables + entry;
            rows[row].token = batch->tokens[row];
            rows[row].position = batch->positions[row];
            rows[row].pool_slot = page * shape->page_tokens + slot % shape->page_tokens;
            rows[row].visible_len = MIN(slot + 1, batch->context_lens[slice]);
            rows[row].mask = batch->masks[row];
            if (offset >= batch->sizes[slice] - batch->scored[slice]) rows[selected++].selected = row;
        }
    }
}

/* The item that has all the keys of the tile at `offset` in a slice. */
static Item whole_tile(const Batch *batch, const Shape *shape, int64_t slice, int64_t first_row, int64_t offset) {
    int64_t rows = MIN(shape->tile_rows, batch->sizes[slice] - offset), slot = batch->starts[slice] + offset;
    int64_t context_len = batch->context_lens[slice], first_key = shape->window ? context_len : 0;
    for (int64_t row = first_row; shape->window && row < first_row + rows; row++)
        first_key = MIN(first_key, MAX(0, batch->positions[row] + 1 - shape->window));
    int64_t last_mask = batch->masks[first_row + rows - 1]; /* it may name later slots */
    int64_t end_key = MAX(slot + rows, last_mask ? context_len + 64 - __builtin_clzll(last_mask) : 0);
    return (Item){first_row, rows, batch->tables[slice], first_key, end_key, MIN(slot + 1, context_len), -1};
}

/* Fills `metadata`, all but the targets of attention scores, and returns its length, or 0 for a faulty batch.
 *
 * A tile's keys are split among items, as in FlashDecoding, so that one long context does not idle the GPU. The split
 * depends on the tile's own slice alone, so that the rest of the batch does not change how its sums are rounded.
 * The exception is a pass whose partial results would not fit.
 */
EXPORT int64_t specfleet_encode_batch(const Batch *batch, const Shape *shape, int64_t *metadata) {
    Header *header = (Header *)metadata;
    Row *rows = (Row *)(header + 1);
    int64_t *pages = (int64_t *)(rows + shape->rows) + shape->has_targets * shape->rows;
    Item *items = (Item *)(pages + batch->num_pages);
    if (!is_in_bounds(batch, shape)) return 0;
    write_rows(batch, shape, pages - metadata, rows);
    memcpy(pages, batch->pages, batch->num_pages * sizeof *pages);

    int64_t end_row = 0, count = 0, partial = 0;
    for (int64_t slice = 0; slice < batch->num_slices; slice++) end_row += batch->sizes[slice];
    /* From last to first, so that a prompt's longest tiles start early. */
    for (int64_t slice = batch->num_slices - 1; slice >= 0; end_row -= batch->sizes[slice--]) {
        int64_t size = batch->sizes[slice], max_splits = ceil_div(shape->max_splits, ceil_div(size, FULLY_SPLIT_ROWS));
        for (int64_t offset = (size - 1) / shape->tile_rows * shape->tile_rows; offset >= 0; offset -= shape->tile_rows) {
            Item tile = whole_tile(batch, shape, slice, end_row - size + offset, offset);
            int64_t keys = tile.end_key - tile.first_key;
            int64_t step = ceil_div(keys, max_splits * shape->split_keys) * shape->split_keys;
            int is_split = step < keys && partial + ceil_div(keys, step) * tile.rows <= shape->partial_rows;
            tile.table += pages - metadata;
            if (!is_split) items[count++] = tile;
            for (int64_t key = tile.first_key; is_split && key < tile.end_key; key += step, partial += tile.rows) {
                items[count] = tile;
                items[count].first_key = key;
                items[count].end_key = MIN(key + step, tile.end_key);
                items[count++].partial = partial;
            }
        }
    }

    Merge *merges = (Merge *)(items + count), *merge = merges;
    for (int64_t first = 0, splits; first < count; first += splits) {
        const Item *item = &items[first];
        for (splits = 1; first + splits < count && item[splits].first_row == item->first_row;) splits++;
        for (int64_t row = 0; splits > 1 && row < item->rows; row++)
            *merge++ = (Merge){item->first_row + row, item->partial + row, item->rows, splits};
    }
    *header = (Header){count, (int64_t *)items - metadata, merge - merges, (int64_t *)merges - metadata};
    return (int64_t *)merge - metadata;
}
