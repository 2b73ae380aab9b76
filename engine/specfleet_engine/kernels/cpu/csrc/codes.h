/* Implements kernels/kv_formats.py: the codes and scales of a quantised head.
 *
 * A small float's bits, shifted into an F16, give the same number over a power of two, which the scale makes up for.
 * In FP4, the 16 values of a group share 8 bytes: the first eight are the low halves, and the others the high.
 */
#pragma once
#include "vector.h"

#define RUN 16 /* codes that are decoded at once */
#define RUN_VECTORS (RUN / LANES)

typedef uint64_t Codes __attribute__((vector_size(RUN), aligned(1), may_alias)); /* each in the top bits of a byte */
typedef int8_t RunBytes __attribute__((vector_size(RUN)));
typedef int16_t RunHalves __attribute__((vector_size(2 * RUN)));

INLINE int is_quantised(Format format) { return format == I8 || format == FP8 || format == FP4; }
INLINE int64_t group_size(int64_t dim, Format format) { return format == FP4 ? 16 : MIN(dim & -dim, 64); }
INLINE int64_t code_bytes(int64_t count, Format format) { return format == FP4 ? count / 2 : count; }
INLINE int scale_bytes(Format format) { return format == FP4 ? 1 : 4; }

/* Values `at` to `at + RUN` of one head. */
INLINE Codes codes_at(const char *data, int64_t at, Format format) {
    if (format != FP4) return *(const Codes *)(data + at);
    uint64_t both;
    memcpy(&both, data + at / 2, 8);
    return (Codes){both << 4, both};
}

INLINE void decode(vf to[RUN_VECTORS], Codes codes, Format format) {
#if AVX512
    if (format == I8) to[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)codes));
#elif AVX2
    UNROLL for (int v = 0; v < 2; v++)
        if (format == I8) to[v] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(codes[v])));
#else
    UNROLL for (int v = 0; v < RUN_VECTORS; v++)
        if (format == I8) to[v] = __builtin_convertvector(((const vb *)&codes)[v], vf);
#endif
    if (format == I8) return;
#if LANES > 4
    RunHalves halves = (RunHalves)_mm256_cvtepi8_epi16((__m128i)codes);
#else
    RunHalves halves = __builtin_convertvector((RunBytes)codes, RunHalves);
#endif
    halves = format == FP8 ? halves * 128 & (int16_t)0xbf80 : halves * 32 & (int16_t)0x8e00;
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) to[v] = load(&halves, v * LANES, F16);
}

/* What to multiply decoded values by, for RUN stored scales. */
INLINE void decode_scales(vf to[RUN_VECTORS], const char *scales, Format format) {
    if (format == FP4) decode(to, *(const Codes *)scales, FP8);
    UNROLL for (int v = 0; v < RUN_VECTORS; v++)
        to[v] = format == FP4 ? to[v] * 0x1p22f : load(scales, v * LANES, F32) * (format == FP8 ? 0x1p8f : 1);
}

/* Rounds `size` to a small float, ties to even, by adding a power of two whose last bit is worth one level. */
INLINE vi to_code(vf *size, int mantissa, int bias) {
    vi exponent = (vi)larger(*size, (vf)((vi){0} + ((128 - bias) << 23))) >> 23;
    vf carry = (vf)((exponent + 23 - mantissa) << 23), sum = *size + carry;
    *size = sum - carry;
    return (vi)sum - (vi)carry + ((exponent - 128 + bias) << mantissa);
}

INLINE vf clamp(vf x, float least, float most) { return smaller(larger(x, splat(least)), splat(most)); }

/* Quantises one group of `count` values, at most 64. */
INLINE void encode(char *data, char *stored_scale, const float *values, int64_t count, Format format) {
    const float top = format == FP4 ? 6 : format == FP8 ? 448 : 127;
    vf most = {0};
    for (int64_t i = 0; i < count; i += LANES) most = larger(magnitude(load(values, i, F32)), most);
    vf wanted = splat(max_lanes(most) / top);
    vf scale = format == FP4 ? clamp(wanted, 0x1p-9f, 448) : clamp(wanted, 0x1p-24f, 0x1p15f / top);
    if (format == FP4) *stored_scale = to_code(&scale, 3, 7)[0];
    else to_code(&scale, 10, 15), memcpy(stored_scale, &scale, 4);

    char nibbles[64];
    for (int64_t i = 0; i < count; i += LANES) {
        vf scaled = clamp(load(values, i, F32) / scale, -top, top), size = magnitude(scaled);
        vi codes = nearest(scaled);
        if (format == FP8) codes = to_code(&size, 3, 7) | ((scaled < 0) & 128);
        if (format == FP4) codes = to_code(&size, 1, 1) | ((scaled < 0) & 8);
        *(vb *)((format == FP4 ? nibbles : data) + i) = __builtin_convertvector(codes, vb);
    }
    for (int i = 0; format == FP4 && i < RUN / 2; i++) data[i] = nibbles[i] | nibbles[RUN / 2 + i] << 4;
}
