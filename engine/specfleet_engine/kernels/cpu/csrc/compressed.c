/* BF16 weights in 12 bits each, with nothing lost, so that a pass reads a quarter fewer bytes.
 *
 * A weight's high byte is its sign and most of its exponent, and in a trained matrix it takes few values. So a weight is
 * held as its low byte and a 4-bit code for its high byte. The rare weight that has no code is an outlier: it is held as
 * 0, and listed apart.
 *
 * A panel is a list of `WordPair`s. They are decoded in registers, by units that the products leave idle.
 */
#include "linear.h"

EXPORT int64_t specfleet_has_b12(void) { return HAS_B12; }

/* Two words of a panel's outputs, with two bytes for each output in each vector. */
typedef struct {
    vu low_bytes[2];
    vu codes; /* the first word's in the low halves of the bytes, and the second word's in the high */
} WordPair;

typedef struct {
    uint32_t input;
    uint16_t output; /* within its panel */
    uint16_t weight; /* BF16 */
} Outlier;

/* Everything but the panels of a compressed matrix. */
typedef struct {
    const uint8_t *high_bytes; /* for each of the 16 codes. Code 0 stands for 0. */
    int64_t *starts;           /* [panels + 1]: where each panel's outliers start */
    Outlier *outliers;
} Compressed;

/* Where an output's two bytes lie in a vector. `decompress` takes four outputs of each half from every 16 bytes. */
INLINE int first_byte(int output) {
    int half = output / LANES;
    int lane = output % LANES;
    return lane / 4 * 16 + half * 8 + lane % 4 * 2;
}

/* Packs `weights`, [panels][2 * LANES][inputs], into `pairs`, and fills in the outliers of `matrix` and their starts.
 * Returns 0 if there are more than `max_outliers`. */
EXPORT int64_t specfleet_compress(const uint16_t *weights, int64_t panels, int64_t inputs, WordPair *pairs,
                                  const Compressed *matrix, int64_t max_outliers) {
    uint8_t code_of[256] = {0};
    for (int code = 1; code < 16; code++) code_of[matrix->high_bytes[code]] = code;
    int64_t outliers = 0;
    for (int64_t panel = 0; panel < panels; panel++, pairs += inputs / 4) {
        matrix->starts[panel] = outliers;
        for (int output = 0; output < 2 * LANES; output++, weights += inputs) {
            for (int64_t first = 0; first < inputs; first += 4) {
                uint8_t low_bytes[4], codes[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    uint16_t weight = weights[first + i];
                    codes[i] = code_of[weight >> 8];
                    low_bytes[i] = weight;
                    if (codes[i]) continue;
                    low_bytes[i] = 0;
                    if (!weight) continue;
                    if (outliers == max_outliers) return 0;
                    matrix->outliers[outliers++] = (Outlier){first + i, output, weight};
                }
                WordPair *pair = &pairs[first / 4];
                UNROLL for (int i = 0; i < 2; i++) {
                    int at = first_byte(output) + i;
                    ((uint8_t *)&pair->low_bytes[0])[at] = low_bytes[i];
                    ((uint8_t *)&pair->low_bytes[1])[at] = low_bytes[2 + i];
                    ((uint8_t *)&pair->codes)[at] = codes[i] | codes[2 + i] << 4;
                }
            }
        }
    }
    matrix->starts[panels] = outliers;
    return 1;
}

#if HAS_B12
#define TILE_ROWS 12
#define CHUNK_BYTES (CHUNK / 2 * (int)sizeof(WordPair))

/* Decodes one word of a pair into two vectors of BF16. `high_bytes` has the table in each 128 bits. */
INLINE void decompress(vu weights[2], const WordPair *pair, int word, __m512i high_bytes) {
    __m512i low = (__m512i)pair->low_bytes[word];
    __m512i high = _mm512_shuffle_epi8(high_bytes, (__m512i)(pair->codes >> 4 * word & 0x0f0f0f0f));
    weights[0] = (vu)_mm512_unpacklo_epi8(low, high);
    weights[1] = (vu)_mm512_unpackhi_epi8(low, high);
}

/* The BF16 product of `dot_floats`. With the intrinsic, the compiler moves the sums between registers. */
INLINE vf dot_in_place(vf sum, vu weights, Word x) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(spread(x.bits)));
    return sum;
}

/* Each pair of words prefetches three places from `ahead` on, which are `step` bytes apart. */
INLINE void multiply_tile(vf sums[][2], const WordPair *pairs, __m512i high_bytes, const Word *x, int words,
                          const char *ahead, int64_t step, const int rows) {
    vf sum[TILE_ROWS][2];
    EACH_SUM sum[r][half] = sums[r][half];
    for (const WordPair *pair = pairs; pair < pairs + words / 2; pair++) {
        UNROLL for (int i = 0; i < 3; i++, ahead += step) __builtin_prefetch(ahead, 0, LOCALITY);
        UNROLL for (int word = 0; word < 2; word++, x++) {
            vu weights[2];
            decompress(weights, pair, word, high_bytes);
            EACH_SUM sum[r][half] = dot_in_place(sum[r][half], weights[half], x[r * CHUNK]);
        }
    }
    EACH_SUM sums[r][half] = sum[r][half];
}

/* An outlier is multiplied as a word of weights in which all the others are 0. */
INLINE void add_outlier(vf sums[][2], Outlier outlier, const Word *x, int rows, int64_t all_rows) {
    uint32_t word = outlier.input / 2;
    uint32_t bits = (uint32_t)outlier.weight << outlier.input % 2 * 16;
    vu weights = (vu)_mm512_maskz_set1_epi32(1 << outlier.output % LANES, bits);
    int half = outlier.output / LANES;
    x += word / CHUNK * all_rows * CHUNK + word % CHUNK;
    for (int r = 0; r < rows; r++) sums[r][half] = dot_in_place(sums[r][half], weights, x[r * CHUNK]);
}

void multiply_compressed(vf sums[][2], const Op *op, int64_t panel, const Word *x, int rows, int64_t all_rows) {
    const Compressed *matrix = op->extra;
    const Outlier *first = matrix->outliers + matrix->starts[panel];
    const Outlier *end = matrix->outliers + matrix->starts[panel + 1];
    for (const char *line = (const char *)first; line < (const char *)end + 64; line += 64) __builtin_prefetch(line);

    const __m512i high_bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)matrix->high_bytes));
    const int64_t words = op->x_width / 2;
    const int tiles = CEIL_DIV(rows, TILE_ROWS);
    const int step = CEIL_DIV(64, tiles);
    /* Several tiles prefetch the next chunk between them, and it must fit the first-level cache beside this one. */
    const int ahead_bytes = tiles == 1 ? AHEAD : CHUNK_BYTES + AHEAD / 4;
    for (int64_t start = 0; start < words; start += CHUNK) {
        const WordPair *pairs = (const WordPair *)op->weight + (panel * words + start) / 2;
        const Word *inputs = x + start * all_rows;
        const char *ahead = (const char *)pairs + ahead_bytes;
        int count = MIN(CHUNK, words - start);
        int share_bytes = count / 2 * (int)sizeof(WordPair) / tiles;
        for (int tile = 0, row = 0; tile < tiles; tile++, ahead += share_bytes) {
            int height = rows / tiles + (tile < rows % tiles);
#define TILE(n) \
    if (height == n) multiply_tile(sums + row, pairs, high_bytes, inputs + row * CHUNK, count, ahead, step, n);
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
            row += height;
        }
    }
    for (const Outlier *outlier = first; outlier < end; outlier++) add_outlier(sums, *outlier, x, rows, all_rows);
}
#endif
