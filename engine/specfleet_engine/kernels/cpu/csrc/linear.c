/* Matrix products over prepacked weights.
 *
 * A word is 32 bits of one output's weights: one F32, two BF16, F16 or I16, or four I8. A panel is [word][2][LANES], the
 * weights of two vectors of outputs, so a thread reads memory as one stream. Inputs are first staged as
 * [chunk][row][...] in the form that the products want. Every row is summed in the same order, whatever the batch.
 */
#include "linear.h"

#include "groups.h"

#define CHUNK_BLOCKS (4 * CHUNK / BLOCK_INPUTS) /* in a chunk of weights in groups */
#define BLOCK_ROWS 96   /* rows for one reading of the weights */

/* Zen 3 reads two streams faster than one, and fastest without hints. So on AVX2 the halves of a panel lie `apart`, as
 * [2][panel][word][LANES], and a single row prefetches nothing. */
#if AVX2
#define STREAMS 2
#define HAS_I16 1
#else
#define STREAMS 1
#define HAS_I16 0
#endif
#define WORD_VECTORS (2 / STREAMS) /* of a word, in each stream */
#define WORD_BYTES (WORD_VECTORS * (int64_t)sizeof(vu))

#if AVX512 || NEON /* 32 registers */
#define TILE_ROWS(format) ((format) == I8 ? 6 : 12)
#elif AVX2
#define TILE_ROWS(format) ((format) == F32 ? 6 : 4)
#else
#define TILE_ROWS(format) ((format) == I8 ? 2 : 4)
#endif

#if defined(__AMX_BF16__)
#include "amx.h"
#endif

INLINE int per_word(Format format) { return 4 / format_bytes(format); }

INLINE int is_integer(Format format) { return format == I8 || format == I16; }

INLINE int is_grouped(Format format) { return format >= FP8; }

/* Words whose inputs share a scale. Inputs have outliers, so groups are small. */
INLINE int group_words(Format format) { return format == I8 ? 8 : format == I16 ? 64 : CHUNK; }

/* Words in one staged row of a chunk. Integers have a scale and an offset for each group after their values. */
INLINE int64_t staged_words(Format format) {
    if (is_grouped(format)) return CHUNK_BLOCKS * (block_words(format) + 3);
    return CHUNK * parts_of(format) + is_integer(format) * 2 * CHUNK / group_words(format);
}

EXPORT int64_t specfleet_lanes(void) { return LANES; }
EXPORT int64_t specfleet_streams(void) { return STREAMS; }
EXPORT int64_t specfleet_has_i16(void) { return HAS_I16; }

EXPORT int64_t specfleet_staged_floats(int64_t format, int64_t width) {
    return CEIL_DIV(width, CHUNK * per_word(format)) * staged_words(format);
}

INLINE void stage_bytes(const vf *x, Word *staged, Word *about, const Format format) {
    enum { VECTORS = 32 / LANES };
    vf most = {0}, sum = {0};
    /* `smaller` turns NaN into infinity, so that the scale passes the fault on where rounding would hide it. */
    UNROLL for (int i = 0; i < VECTORS; i++) most = larger(most, smaller(magnitude(x[i]), splat(__builtin_inff())));
    float scale = MAX(max_lanes(most), 1e-20f) / 127;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        vi rounded = nearest(x[i] * (1 / scale));
        if (format == G4) ((vb *)staged)[i] = __builtin_convertvector(rounded, vb);
        else store_bytes(staged + i * LANES / 4 * parts_of(I8), rounded);
        sum += __builtin_convertvector(rounded, vf);
    }
    about[0].value = scale;
    about[1].bits = -offset_of(format) * (int32_t)sum_lanes(sum);
    if (format != I8) about[2].value = scale * sum_lanes(sum);
}

/* A group's length is scaled to under 2^15 after rounding, and its weights' is at most 2^16, so a sum fits 32 bits. */
INLINE void stage_shorts(const vf *x, int vectors, Word *staged, Word *about) {
    vf squares = {0};
    for (int i = 0; i < vectors; i++) squares = fused(x[i], x[i], squares);
    float scale = about->value = (__builtin_sqrtf(sum_lanes(squares)) + 1e-18f) / 32750;
    for (int i = 0; i < vectors; i++) ((vh *)staged)[i] = __builtin_convertvector(nearest(x[i] * (1 / scale)), vh);
}

/* Converts one row to the staged form. `weight`, if set, lists the inputs in the order that the matrix has them. */
void stage_row(const Op *op, const Batch *batch, int64_t row) {
    Format format = op->format;
    int64_t step = CHUNK * per_word(format), rows = rows_of(op, batch);
    int64_t source = op->kind == STAGE_EXPERT ? op->expert_rows->rows[row].row : row;
    for (int64_t start = 0; start < op->x_width; start += step) {
        const float *all = (const float *)op->x + source * op->x_width, *x = all + start;
        Word *staged = (Word *)op->y + (start / step * rows + row) * staged_words(format);
        int count = MIN(step, op->x_width - start);
        float ordered[4 * CHUNK];
        if (op->weight) {
            for (int i = 0; i < count; i++) ordered[i] = all[((const int64_t *)op->weight)[start + i]];
            x = ordered;
        }
        if (format > FP8) {
            Word *about = staged + CHUNK_BLOCKS * block_words(format);
            for (int i = 0; i < count; i += BLOCK_INPUTS, about += 3, staged += block_words(format))
                stage_bytes((const vf *)(x + i), staged, about, format);
        } else if (is_integer(format)) {
            int size = group_words(format) * per_word(format);
            Word *about = staged + CHUNK * parts_of(format);
            for (int i = 0; i < count; i += size, about += 2, staged += group_words(format) * parts_of(format))
                if (format == I8) stage_bytes((const vf *)(x + i), staged, about, I8);
                else stage_shorts((const vf *)(x + i), MIN(size, count - i) / LANES, staged, about);
        } else if ((format == BF16 && BF16_DOT) || format == B12)
            for (int i = 0; i < count; i += LANES) store(staged, i, load(x, i, F32), BF16);
        else memcpy(staged, x, count * sizeof(float));
    }
}

/* The tiles of a chunk share its prefetching, so that memory is busy for as long as the arithmetic is. */
typedef struct {
    const char *next;
    int64_t step;
} Prefetch;

INLINE void prefetch(Prefetch *ahead, int64_t apart) {
    __builtin_prefetch(ahead->next, 0, LOCALITY);
    if (STREAMS == 2) __builtin_prefetch((const vu *)ahead->next + apart, 0, LOCALITY);
    if (LANES == 16) __builtin_prefetch(ahead->next + ahead->step / 2, 0, LOCALITY);
    ahead->next += ahead->step;
}

/* Prefetches for a whole group of I8 words, in the build where that is faster. Returns whether it did. */
INLINE int prefetch_group(Prefetch *ahead) {
#if defined(__AMX_BF16__)
    for (int word = 0; word < group_words(I8); word += STRIDE / WORD_BYTES) {
        prefetch_across(ahead->next - AHEAD);
        ahead->next += STRIDE / WORD_BYTES * ahead->step;
    }
    return 1;
#else
    return 0;
#endif
}

/* A word's parts take turns, so that few registers hold weights. */
INLINE void multiply_word(vf sum[][2], vi dot[][2], const vu *weights, int64_t apart, const Word *x, const int rows,
                          const Format format) {
    UNROLL for (int part = 0; part < parts_of(format); part++) {
        EACH_SUM {
            Word input = x[r * staged_words(format) + part];
            if (format == I8) dot[r][half] = dot_bytes(dot[r][half], weights[half * apart], part, input.bits);
#if HAS_I16
            else if (format == I16) dot[r][half] = dot_shorts(dot[r][half], weights[half * apart], input.bits);
#endif
            else sum[r][half] = dot_floats(sum[r][half], weights[half * apart], part, input, format);
        }
    }
}

INLINE void multiply_tile(vf sums[][2], const vu *weights, int64_t apart, const Word *x, int words, Prefetch ahead,
                          const int rows, const Format format) {
    const int64_t stride = staged_words(format), parts = parts_of(format), run = is_integer(format) ? 8 : MAX(parts, STREAMS);
    const Word *about = x + CHUNK * parts;
    vf held[12][2], (*sum)[2] = format == I16 ? sums : held; /* I16 adds to them too seldom to spend registers on it */
    vi dot[12][2];
    EACH_SUM sum[r][half] = sums[r][half];
    for (; words > 0; words -= group_words(format), about += 2) {
        if (is_integer(format)) EACH_SUM dot[r][half] = (vi)spread(format == I8 ? about[r * stride + 1].bits : 0);
        const vu *end = weights + WORD_VECTORS * (format == I8 ? group_words(I8) : MIN(words, group_words(format)));
        const int prefetched = format == I8 && prefetch_group(&ahead);
        do {
            UNROLL for (int word = 0; word < run; word++, weights += WORD_VECTORS, x += parts) {
                if (!prefetched && (STREAMS == 1 || (rows > 1 && word % 2 == 0))) prefetch(&ahead, apart);
                multiply_word(sum, dot, weights, apart, x, rows, format);
            }
        } while (format != I8 && weights < end);
        if (is_integer(format))
            EACH_SUM sum[r][half] = fused(__builtin_convertvector(dot[r][half], vf), splat(about[r * stride].value), sum[r][half]);
    }
    EACH_SUM sums[r][half] = sum[r][half];
}

INLINE void multiply_block(vf sums[][2], const vu *panel, int64_t apart, const Word *x, int64_t words, int rows,
                           int64_t all_rows, const Format format) {
    int tiles = CEIL_DIV(rows, TILE_ROWS(format));
    for (int64_t start = 0; start < words; start += CHUNK, x += all_rows * staged_words(format)) {
        const vu *weights = panel + WORD_VECTORS * start;
        int count = MIN(CHUNK, words - start);
        Prefetch ahead = {(const char *)weights + AHEAD + (tiles > 1 ? CHUNK * WORD_BYTES : 0), CEIL_DIV(STREAMS * WORD_BYTES, tiles)};
        for (int tile = 0, row = 0; tile < tiles; tile++, ahead.next += count * WORD_BYTES / tiles) {
            int height = CEIL_DIV(rows - row, tiles - tile);
#define TILE(n)                                                                                         \
    if (n <= TILE_ROWS(format) && height == n)                                                          \
        multiply_tile(sums + row, weights, apart, x + row * staged_words(format), count, ahead, MIN(n, TILE_ROWS(format)), format);
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
            row += height;
        }
    }
}

INLINE void multiply_groups(vf sums[][2], const Op *op, int64_t panel, const Word *x, int rows, int64_t all_rows,
                            const Format format) {
    const Groups *groups = op->extra;
    const int64_t blocks = op->x_width / BLOCK_INPUTS, each = groups->group / BLOCK_INPUTS, stride = staged_words(format);
    const int64_t size = block_vectors(format), halves = 2 * LANES * (1 + groups->has_zeros);
    const int tiles = CEIL_DIV(rows, GROUP_TILE_ROWS), lines = size * sizeof(vu) / 64;
    for (int64_t start = 0; start < blocks; start += CHUNK_BLOCKS, x += all_rows * stride) {
        const int count = MIN(CHUNK_BLOCKS, blocks - start);
        const vu *codes = (const vu *)op->weight + (panel * blocks + start) * size;
        const uint16_t *first = groups->factors + (panel * blocks + start) / each * halves;
        const char *ahead = (const char *)(codes + (tiles > 1) * CHUNK_BLOCKS * size) + AHEAD;
        for (int tile = 0, row = 0; tile < tiles; tile++) {
            int height = CEIL_DIV(rows - row, tiles - tile), left = each - start % each;
            const uint16_t *factors = first;
            const Word *inputs = x + row * stride, *about = inputs + CHUNK_BLOCKS * block_words(format);
#define GROUP_TILE(n)                                                                                            \
    if (n <= GROUP_TILE_ROWS && height == n)                                                                     \
        for (int block = 0; block < count; block++, inputs += block_words(format), about += 3) {                 \
            UNROLL for (int i = 0; i < lines; i++) __builtin_prefetch(ahead + 64 * i / tiles, 0, LOCALITY);      \
            __builtin_prefetch(factors + AHEAD / 8, 0, LOCALITY);                                                \
            ahead += 64 * lines / tiles;                                                                         \
            add_block(sums + row, codes + block * size, factors, groups, inputs, about, stride, MIN(n, GROUP_TILE_ROWS), format); \
            if (!--left) left = each, factors += halves;                                                         \
        }
            GROUP_TILE(1) GROUP_TILE(2) GROUP_TILE(3) GROUP_TILE(4) GROUP_TILE(5) GROUP_TILE(6) GROUP_TILE(7) GROUP_TILE(8)
            row += height;
        }
    }
}

/* A gated panel holds LANES gate outputs and their LANES up outputs, and gives one vector. */
INLINE int64_t panels_of(const Op *op) { return op->y_width / (op->kind == LINEAR_GATE ? LANES : 2 * LANES); }

int64_t panel_items(const Op *op, const Batch *batch) { return panels_of(op) * CEIL_DIV(rows_of(op, batch), BLOCK_ROWS); }

/* Each output's scale, or null if the format has none. */
INLINE const vf *output_scales(const Op *op) {
    if (is_grouped(op->format)) return (const vf *)((const Groups *)op->extra)->scales;
    return is_integer(op->format) ? op->extra : NULL;
}

INLINE vf activate(vf gate, vf up, const Activation *activation) {
    if (!activation) return gate / (1 + exponential(-gate)) * up;
    vf limit = splat(activation->limit); /* as the first argument, so that NaN passes through */
    gate = smaller(limit, gate);
    up = larger(-limit, smaller(limit, up)) + (float)activation->up_offset;
    vf slope = fused(gate * gate, splat(activation->cubic), splat(activation->slope));
    return gate / (1 + exponential(-slope * gate)) * up;
}

/* Writes a panel's `sums` to `y`, from row `first`. Without `extras`, it skips the bias, the update and the `Activation`. */
INLINE void write_panel(const Op *op, const Batch *batch, vf (*sums)[2], int64_t panel, int64_t first, int64_t rows, const int extras) {
    const vf *scales = output_scales(op);
    const int gated = op->kind == LINEAR_GATE;
    int64_t outputs = op->y_width << gated; /* and where the panel's two vectors lie among them: */
    int64_t a_at = (gated ? panel : 2 * panel) * LANES, b_at = a_at + (gated ? op->y_width : LANES);
    for (int64_t r = 0; r < rows; r++) {
        vf a = sums[r][0], b = sums[r][1], *y = (vf *)((float *)op->y + (first + r) * op->y_width);
        if (scales) a *= scales[2 * panel], b *= scales[2 * panel + 1];
        if (extras && op->bias) a += load(op->bias, a_at, F32), b += load(op->bias, b_at, F32);
        if (extras && op->update && batch->adapters) {
            const float *update = op->update + (first + r) * outputs;
            a += load(update, a_at, F32), b += load(update, b_at, F32);
        }
        if (op->expert_rows && op->kind == LINEAR_ADD) { /* an expert's output goes back to the row that chose it */
            ExpertRow member = op->expert_rows->rows[first + r];
            a *= (float)member.weight, b *= (float)member.weight, y = (vf *)((float *)op->y + member.row * op->y_width);
        }
        if (gated) y[panel] = activate(a, b, extras ? op->activation : NULL);
        else if (op->kind == LINEAR_ADD) y[2 * panel] += a, y[2 * panel + 1] += b;
        else y[2 * panel] = a, y[2 * panel + 1] = b;
    }
}

/* Inlined, its set-up would be run for every panel of a model that has no extras. */
static __attribute__((noinline)) void write_with_extras(const Op *op, const Batch *batch, vf (*sums)[2], int64_t panel, int64_t first, int64_t rows) {
    write_panel(op, batch, sums, panel, first, rows, 1);
}

/* `x` is staged. `extra` is the `Groups` or the `Compressed`, or for other integers each output's scale. */
void multiply_panel(const Op *op, const Batch *batch, int64_t item) {
    int64_t all_rows = rows_of(op, batch), blocks = CEIL_DIV(all_rows, BLOCK_ROWS), block = item / panels_of(op);
    int64_t first = all_rows * block / blocks, rows = all_rows * (block + 1) / blocks - first;
    int64_t panel = item % panels_of(op), words = op->x_width / per_word(op->format);
    const vu *weights = (const vu *)op->weight + WORD_VECTORS * words * panel;
    int64_t apart = STREAMS == 2 ? words * panels_of(op) : 1;
    const Word *x = (const Word *)op->x + first * staged_words(op->format);
    vf sums[BLOCK_ROWS][2] __attribute__((aligned(64)));
    memset(sums, 0, rows * sizeof *sums);
    switch (op->format) {
    case F32: multiply_block(sums, weights, apart, x, words, rows, all_rows, F32); break;
#if defined(__AMX_BF16__)
    case BF16: multiply_on_amx(sums, weights, x, words, rows, all_rows); break;
#else
    case BF16: multiply_block(sums, weights, apart, x, words, rows, all_rows, BF16); break;
#endif
    case F16: multiply_block(sums, weights, apart, x, words, rows, all_rows, F16); break;
#if HAS_I16
    case I16: multiply_block(sums, weights, apart, x, words, rows, all_rows, I16); break;
#endif
#if HAS_B12
    case B12: multiply_compressed(sums, op, panel, x, rows, all_rows); break;
#endif
    case FP8: multiply_groups(sums, op, panel, x, rows, all_rows, FP8); break;
    case G8: multiply_groups(sums, op, panel, x, rows, all_rows, G8); break;
    case G4: multiply_groups(sums, op, panel, x, rows, all_rows, G4); break;
    case T4: multiply_groups(sums, op, panel, x, rows, all_rows, T4); break;
    default: multiply_block(sums, weights, apart, x, words, rows, all_rows, I8);
    }
    if (op->bias || op->update || op->activation) write_with_extras(op, batch, sums, panel, first, rows);
    else write_panel(op, batch, sums, panel, first, rows, 0);
}
