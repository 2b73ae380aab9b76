/* Operations on one row at a time. */
#include <math.h>

#include "ops.h"

void embed_row(const Op *op, const Pass *pass, int64_t row) {
    int64_t width = op->y_width, start = pass->rows[row].token * width;
    for (int64_t i = 0; i < width; i += LANES) store(op->y, row * width + i, load(op->weight, start + i, op->format), F32);
}

void norm_row(const Op *op, const Pass *pass, int64_t row) {
    int64_t count = op->x_width / LANES;
    const vf *x = (const vf *)op->x + row * count, *weight = op->weight;
    vf *y = (vf *)op->y + row * count, squares = {0};
    for (int64_t i = 0; i < count; i++) squares = fused(x[i], x[i], squares);
    float scale = 1 / sqrtf(sum_lanes(squares) / op->x_width + (float)op->epsilon);
    for (int64_t i = 0; i < count; i++) y[i] = x[i] * scale * weight[i];
}

void select_row(const Op *op, const Pass *pass, int64_t row) {
    int64_t width = op->x_width;
    memcpy((float *)op->y + row * width, (const float *)op->x + pass->scored[row] * width, width * sizeof(float));
}
