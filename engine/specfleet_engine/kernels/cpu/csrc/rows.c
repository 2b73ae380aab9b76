/* Operations on one row at a time. */
#include <math.h>

#include "ops.h"

void embed_row(const Op *op, const Batch *batch, int64_t row) {
    int64_t width = op->y_width, start = batch->rows[row].token * width;
    for (int64_t i = 0; i < width; i += LANES) store(op->y, row * width + i, load(op->weight, start + i, op->format), F32);
}

INLINE void normalise(const vf *x, vf *y, const vf *weight, int64_t width, float epsilon) {
    int64_t count = width / LANES;
    vf squares = {0};
    for (int64_t i = 0; i < count; i++) squares = fused(x[i], x[i], squares);
    float scale = 1 / sqrtf(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < count; i++) y[i] = x[i] * scale * weight[i];
}

void norm_row(const Op *op, const Batch *batch, int64_t row) {
    int64_t start = row * op->x_width / LANES;
    normalise((const vf *)op->x + start, (vf *)op->y + start, op->weight, op->x_width, op->epsilon);
}

/* In place. `extra` is a `LayerCache`, for its sizes. */
void norm_heads(const Op *op, const Batch *batch, int64_t row) {
    const LayerCache *cache = op->extra;
    vf *x = (vf *)op->x + row * op->x_width / LANES;
    for (int64_t head = 0; head < cache->heads + cache->kv_heads; head++) {
        int64_t start = head * cache->head_dim / LANES;
        normalise(x + start, x + start, (const vf *)op->weight + start, cache->head_dim, op->epsilon);
    }
}

/* In place. `extra` is a `LayerCache`, for its sizes. */
void norm_qk(const Op *op, const Batch *batch, int64_t row) {
    const LayerCache *cache = op->extra;
    int64_t query_width = cache->heads * cache->head_dim, first_key = query_width / LANES;
    vf *x = (vf *)op->x + row * op->x_width / LANES;
    normalise(x, x, op->weight, query_width, op->epsilon);
    normalise(x + first_key, x + first_key, (const vf *)op->weight + first_key, cache->kv_heads * cache->head_dim, op->epsilon);
}

/* Normalises `x` in place, and adds it to `y`. */
void add_normed(const Op *op, const Batch *batch, int64_t row) {
    vf *x = (vf *)op->x + row * op->x_width / LANES, *y = (vf *)op->y + row * op->y_width / LANES;
    normalise(x, x, op->weight, op->y_width, op->epsilon);
    for (int64_t i = 0; i < op->y_width / LANES; i++) y[i] += x[i];
}

/* In place. */
void add_bias(const Op *op, const Batch *batch, int64_t row) {
    vf *x = (vf *)op->x + row * op->x_width / LANES;
    for (int64_t i = 0; i < op->y_width / LANES; i++) x[i] += load(op->weight, i * LANES, F32);
}

void clear_row(const Op *op, const Batch *batch, int64_t row) {
    memset((float *)op->y + row * op->y_width, 0, op->y_width * sizeof(float));
}

void select_row(const Op *op, const Batch *batch, int64_t row) {
    int64_t width = op->x_width;
    memcpy((float *)op->y + row * width, (const float *)op->x + batch->scored[row] * width, width * sizeof(float));
}
