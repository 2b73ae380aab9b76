/* Computes each row's low-rank update to a matrix product, which the product then adds.
 *
 * An item is one row and one part of the matrix. Neighbouring items are a sequence's rows, so its adapter's weights
 * come from memory once. `extra` is the `Lora`, whose weights are in `format`.
 */
#include "ops.h"

#define RUN_RANKS 8 /* rows of A, or of B, that are read side by side */

/* low[k] = A[k] . x */
INLINE void shrink(float *low, const char *a, const float *x, int64_t inputs, const Format format) {
    vf sum[RUN_RANKS];
    UNROLL for (int k = 0; k < RUN_RANKS; k++) sum[k] = splat(0);
    for (int64_t i = 0; i < inputs; i += LANES) {
        vf input = load(x, i, F32);
        UNROLL for (int k = 0; k < RUN_RANKS; k++) sum[k] = fused(load(a, k * inputs + i, format), input, sum[k]);
    }
    UNROLL for (int k = 0; k < RUN_RANKS; k++) low[k] = sum_lanes(sum[k]);
}

/* y += low[k] * B[k] */
INLINE void expand(float *y, const char *b, const float *low, int64_t width, int64_t stride, const Format format) {
    for (int64_t i = 0; i < width; i += LANES) {
        vf sum = load(y, i, F32);
        UNROLL for (int k = 0; k < RUN_RANKS; k++) sum = fused(load(b, k * stride + i, format), splat(low[k]), sum);
        store(y, i, sum, F32);
    }
}

INLINE void update_as(const Op *op, const Batch *batch, int64_t item, const Format format) {
    const Lora *lora = op->extra;
    int64_t row = item % rows_of(op, batch), part = item / rows_of(op, batch);
    int64_t index = batch->adapters[op->scored ? batch->scored[row] : row] - 1;
    int64_t first = lora->starts[part], width = lora->starts[part + 1] - first, outputs = lora->starts[lora->parts];
    const float *x = (const float *)op->x + row * op->x_width;
    float *y = (float *)op->y + row * op->y_width + first, low[RUN_RANKS];
    memset(y, 0, width * sizeof *y);
    int64_t rank = index < 0 ? 0 : lora->ranks[index * lora->parts + part];
    for (int64_t k = 0; k < rank; k += RUN_RANKS) { /* `max_rank` is a multiple of the run, and the padding is zeros */
        int64_t a = ((index * lora->parts + part) * lora->max_rank + k) * op->x_width;
        int64_t b = (index * lora->max_rank + k) * outputs + first;
        shrink(low, (const char *)lora->a + a * format_bytes(format), x, op->x_width, format);
        expand(y, (const char *)lora->b + b * format_bytes(format), low, width, outputs, format);
    }
}

void lora_update(const Op *op, const Batch *batch, int64_t item) {
    if (op->format == F32) update_as(op, batch, item, F32);
    else if (op->format == F16) update_as(op, batch, item, F16);
    else update_as(op, batch, item, BF16);
}
