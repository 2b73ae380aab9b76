/* One machine vector and the arithmetic on it. The library is compiled once for each instruction set. */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define AVX512 1
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define AVX2 1
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__aarch64__)
#define NEON 1
#include <arm_neon.h>
#endif
#if LANES > 4
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define NEVER (-__builtin_inff())

typedef float vf __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t vi __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t vu __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint16_t vh __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef int8_t vb __attribute__((vector_size(LANES), aligned(1), may_alias));

/* B12 is compressed BF16. The last three are weights in groups: 8-bit codes, 4-bit codes, and 4-bit places in a table.
 * So is FP8 as a weight. */
typedef enum { F32, BF16, F16, I8, I16, B12, FP8, FP4, G8, G4, T4 } Format;

INLINE int format_bytes(Format format) { return format == F32 ? 4 : format == I8 || format >= FP8 ? 1 : 2; }
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
#if AVX512
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
#elif AVX2
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
#else
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
#endif
INLINE vf magnitude(vf x) { return (vf)((vu)x & 0x7fffffff); }

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const vi *)numbers;
}

/* Spelt out, so that every unrolling of a loop rounds alike and a row's result does not depend on its batch. */
INLINE vf fused(vf a, vf b, vf sum) {
#if AVX512
    return _mm512_fmadd_ps(a, b, sum);
#elif AVX2
    return _mm256_fmadd_ps(a, b, sum);
#elif NEON
    return vfmaq_f32(sum, a, b);
#else
    return a * b + sum;
#endif
}

INLINE float sum_lanes(vf x) {
#if AVX512
    return _mm512_reduce_add_ps(x);
#else
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
#endif
}

INLINE float max_lanes(vf x) {
#if AVX512
    return _mm512_reduce_max_ps(x);
#else
    float most = x[0];
    UNROLL for (int i = 1; i < LANES; i++) most = MAX(most, x[i]);
    return most;
#endif
}

/* The low 16 bits of each lane, read as BF16 or F16. */
INLINE vf widen(vu bits, Format format) {
    if (format == BF16) return (vf)(bits << 16);
    return (vf)((vu)((vf)((bits & 0x7fff) << 13) * 0x1p112f) | ((bits & 0x8000) << 16));
}

/* Rounds to nearest even. F16 saturates. */
INLINE vh narrow(vf x, Format format) {
    if (format == BF16) return __builtin_convertvector(((vu)x + 0x7fff + (((vu)x >> 16) & 1)) >> 16, vh);
    vu bits = (vu)(smaller(magnitude(x), splat(65504)) * 0x1p-112f);
    return __builtin_convertvector(((bits + 0xfff + ((bits >> 13) & 1)) >> 13) | (((vu)x >> 16) & 0x8000), vh);
}

/* Elements `at` to `at + LANES` of an array of floats in any format. */
INLINE vf load(const void *array, int64_t at, Format format) {
    if (format == F32) return *(const vf *)((const float *)array + at);
    const void *halves = (const uint16_t *)array + at;
#if AVX512
    __m256i raw = _mm256_loadu_si256(halves);
    return format == F16 ? (vf)_mm512_cvtph_ps(raw) : widen((vu)_mm512_cvtepu16_epi32(raw), BF16);
#elif AVX2
    __m128i raw = _mm_loadu_si128(halves);
    return format == F16 ? (vf)_mm256_cvtph_ps(raw) : widen((vu)_mm256_cvtepu16_epi32(raw), BF16);
#else
    return widen(__builtin_convertvector(*(const vh *)halves, vu), format);
#endif
}

INLINE void store(void *array, int64_t at, vf x, Format format) {
    if (format == F32) *(vf *)((float *)array + at) = x;
    else *(vh *)((uint16_t *)array + at) = narrow(x, format);
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
INLINE vi nearest(vf x) { return (vi)(x + 0x1.8p23f) - 0x4b400000; }

/* e^x, and exactly 0 below -60, which keeps slow subnormal numbers out of later products. */
INLINE vf exponential(vf x) {
    vf bounded = smaller(larger(x, splat(-60)), splat(80));
    vi twos = nearest(bounded * 1.44269504f);
    vf whole = __builtin_convertvector(twos, vf);
    vf rest = fused(whole, splat(-1.42860677e-6f), fused(whole, splat(-0.693145752f), bounded));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vf series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, rest, splat(taylor[i]));
    return (vf)(((vi)series + (twos << 23)) & (x > -60));
}

/* ln x for normal x > 0, from x = m * 2^n with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)). */
INLINE vf logarithm(vf x) {
    vi twos = ((vi)x - 0x3f3504f3) >> 23;
    vf m = (vf)((vi)x - (twos << 23)), s = (m - 1) / (m + 1), series = splat(2.f / 9);
    UNROLL for (int i = 7; i > 0; i -= 2) series = fused(series, s * s, splat(2.f / i));
    return fused(__builtin_convertvector(twos, vf), splat(0.693147181f), series * s);
}
