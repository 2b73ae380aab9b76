/* Routes each row of a batch to its best-scored experts. */
#include <math.h>

#include "ops.h"

/* One item for all rows. `x` holds the scores, `weight` is a `Routing` and `extra` has an `ExpertRows` for each expert. */
void route(const Op *op, const Batch *batch, int64_t item) {
    const Routing *routing = op->weight;
    const int64_t experts = routing->experts, chosen = routing->chosen;
    ExpertRows *all_rows = (ExpertRows *)op->extra;
    for (int64_t e = 0; e < experts; e++) all_rows[e].count = 0;
    for (int64_t row = 0; row < rows_of(op, batch); row++) {
        const float *scores = (const float *)op->x + row * op->x_width;
        int64_t best[chosen], count = 0;
        for (int64_t e = 0; e < experts; e++) {
            int64_t place = count < chosen ? count++ : chosen;
            for (; place > 0 && scores[e] > scores[best[place - 1]]; place--)
                if (place < chosen) best[place] = best[place - 1];
            if (place < chosen) best[place] = e;
        }
        float most = scores[best[0]], total = 0;
        if (routing->normalised) for (int64_t i = 0; i < chosen; i++) total += expf(scores[best[i]] - most);
        else for (int64_t e = 0; e < experts; e++) total += expf(scores[e] - most);
        for (int64_t i = 0; i < chosen; i++) {
            ExpertRows *routed = &all_rows[best[i]];
            routed->rows[routed->count++] = (ExpertRow){row, expf(scores[best[i]] - most) / total};
        }
    }
}
