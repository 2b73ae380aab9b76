/* The operations of a forward pass and their arguments. library.py mirrors the structures here. */
#pragma once
#include "layer_cache.h"
#include "vector.h"

#define EXPORT __attribute__((visibility("default")))

/* A token of the batch. It attends to the slots below `visible_len`, and to slot `visible_len + i` for each bit i of `mask`. */
typedef struct {
    int64_t token, position, slot, visible_len, mask;
    int64_t table; /* where its sequence's page table starts in Batch.pages */
} Row;

/* Consecutive rows of one sequence, which share their reads of the cache. */
typedef struct {
    int64_t first, count;
} Tile;

/* Where a row's attention scores are accumulated. `sums` is for the first KV head, and is null if the row is not
 * observed. Each later head's is `head_bytes` further on. */
typedef struct {
    char *sums;
    int64_t head_bytes;
} ScoreTarget;

typedef struct {
    int64_t row_count, scored_count, tile_count;
    const Row *rows;
    const int64_t *scored, *pages;
    const Tile *tiles;
    const ScoreTarget *score_targets; /* for each row, or null if none is observed */
    const int64_t *adapters;          /* each row's LoRA slot, or null if all are 0 */
} Batch;

typedef struct {
    double temperature, top_p;
    int64_t top_k;
    uint64_t key;
} SamplingParams;

typedef struct {
    int64_t row;
    double weight;
} ExpertRow;

/* The rows that were routed to one expert. A thread may read `count` long after its operation has ended, so each layer
 * has its own. Only a thread inside an item reads `rows`, so the layers share that memory. */
typedef struct {
    int64_t count;
    ExpertRow *rows;
} ExpertRows;

typedef struct {
    int64_t experts, chosen, normalised;
} Routing;

/* Everything but the codes of a matrix that is quantised in groups. */
typedef struct {
    const float *scales;     /* for each output */
    const uint16_t *factors; /* [panel][group][factors, and zeros if it has them][2][LANES] of F16 */
    const uint8_t *table;    /* of T4: sixteen I8 weights */
    int64_t group, has_zeros;
} Groups;

/* See `Activation` of kernels/interface.py. */
typedef struct {
    double slope, cubic, limit, up_offset;
} Activation;

/* See `Lora` of kernels/interface.py. */
typedef struct {
    const void *a, *b;
    const int64_t *ranks;
    int64_t parts, max_rank;
    int64_t starts[4]; /* each part's first output, and then the end of the last */
} Lora;

typedef enum {
    EMBED, NORM, SELECT, STAGE, LINEAR, LINEAR_ADD, LINEAR_GATE, STORE_KV, ATTEND, SAMPLE, NORM_HEADS, CLEAR, ROUTE, STAGE_EXPERT,
    ADD_BIAS, ADD_NORMED, NORM_QK, LORA
} OpKind;

/* `x` and `y` are float32 rows unless an operation says otherwise. */
typedef struct {
    int64_t kind, format;
    int64_t scored; /* whether it runs on the scored rows alone */
    int64_t x_width, y_width;
    double epsilon;
    void *x, *y;
    const void *weight, *extra;
    const ExpertRows *expert_rows; /* set if it runs on one expert's rows alone */
    /* Each of these may be null. They are for matrix products, and take effect in this order. */
    const float *bias;            /* [outputs] */
    const float *update;          /* [row][outputs], from LORA; it counts only if the batch has adapters */
    const Activation *activation; /* of LINEAR_GATE, in place of SiLU */
} Op;

INLINE int64_t rows_of(const Op *op, const Batch *batch) {
    return op->expert_rows ? op->expert_rows->count : op->scored ? batch->scored_count : batch->row_count;
}

/* An operation is a number of independent items, which any thread may take. */
typedef void Work(const Op *op, const Batch *batch, int64_t item);
Work embed_row, norm_row, select_row, stage_row, multiply_panel, store_kv, attend, sample_row, norm_heads, clear_row, route;
Work add_bias, add_normed, norm_qk, lora_update;
int64_t panel_items(const Op *op, const Batch *batch);
