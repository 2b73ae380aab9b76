/* The products of one word of weights in each lane, in each instruction set's best form. */
#pragma once
#include "vector.h"

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define BF16_DOT 1
#else
#define BF16_DOT 0
#endif

typedef union __attribute__((may_alias)) {
    uint32_t bits;
    float value;
} Word;

INLINE vu spread(uint32_t bits) { return (vu){0} + bits; }

/* `x` is BF16 where the weights are and there is an instruction for it, and otherwise F32. */
INLINE vf dot_floats(vf sum, vu weights, const Word *x, int word, Format format) {
    if (format == F32) return fused((vf)weights, splat(x[word].value), sum);
#if BF16_DOT && AVX512
    if (format == BF16) return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)spread(x[word].bits));
#elif BF16_DOT
    if (format == BF16) return vbfdotq_f32(sum, vreinterpretq_bf16_u32(weights), vreinterpretq_bf16_u32(spread(x[word].bits)));
#endif
    sum = fused(widen(weights, format), splat(x[2 * word].value), sum);
    vf second = format == BF16 ? (vf)(weights & 0xffff0000) : widen(weights >> 16, format);
    return fused(second, splat(x[2 * word + 1].value), sum);
}

/* Weights are stored plus 128, since x86 multiplies unsigned bytes by signed ones. This much of it is in a product. */
#if defined(__ARM_FEATURE_DOTPROD)
#define WEIGHT_OFFSET 0
#else
#define WEIGHT_OFFSET 128
#endif

/* Adds the products of four weights and four inputs in each lane. */
INLINE vi dot_bytes(vi sum, vu weights, uint32_t x) {
#if defined(__AVX512VNNI__)
    return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)spread(x));
#elif defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sum, (int8x16_t)(weights ^ 0x80808080), (int8x16_t)spread(x));
#elif AVX512 || AVX2
#if AVX512
#define DOT_SHORTS(a, b) (vi) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#else
#define DOT_SHORTS(a, b) (vi) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#endif
    typedef int16_t vs __attribute__((vector_size(LANES * 4)));
    return sum + DOT_SHORTS(weights & 0xff00ff, (vs)(spread(x) << 8) >> 8) +
           DOT_SHORTS((weights >> 8) & 0xff00ff, (vs)spread(x) >> 8);
#else
    UNROLL for (int i = 0; i < 32; i += 8) sum += (vi)((weights >> i) & 0xff) * (int8_t)(x >> i);
    return sum;
#endif
}
