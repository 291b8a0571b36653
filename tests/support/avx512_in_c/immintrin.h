// The AVX-512 instructions that our kernels use, lane by lane, for processors that lack them.
// It takes the place of the compiler's header. Like the real ones, masked lanes touch no memory.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef uint32_t __m512i __attribute__((vector_size(64), may_alias));
typedef uint16_t __m512bh __attribute__((vector_size(64), may_alias));
typedef uint16_t __m256i __attribute__((vector_size(32), may_alias));
typedef uint16_t __mmask16;

#define _MM_FROUND_TO_NEAREST_INT 0
#define IS_IN_MASK (lanes >> i & 1)

// Returns a vector whose lane `i` is `value`.
#define RETURN_LANES(type, value)                                               \
    type result;                                                                \
    for (int i = 0; i < sizeof result / sizeof result[0]; i++) result[i] = value; \
    return result

#define STORE_LANES(type, from)                                \
    for (int i = 0; i < sizeof from / sizeof from[0]; i++)     \
        if (IS_IN_MASK) ((type *)to)[i] = from[i]

// The conversions to bf16 take a subnormal number for zero.
static inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

static inline uint16_t rounded_to_bf16(float value) {
    union { float value; uint32_t bits; } number = {flushed(value)};
    if (isnan(value)) return number.bits >> 16 | 0x40;
    return (number.bits + 0x7fff + (number.bits >> 16 & 1)) >> 16;
}

static inline __m512 _mm512_set1_ps(float value) { RETURN_LANES(__m512, value); }
static inline __m512i _mm512_set1_epi32(uint32_t value) { RETURN_LANES(__m512i, value); }
static inline __m512i reversed(__m512i a) { RETURN_LANES(__m512i, a[15 - i]); }
#define _mm512_set_epi32(...) reversed((__m512i){__VA_ARGS__})

static inline __m512i _mm512_loadu_si512(const void *from) {
    __m512i result;
    memcpy(&result, from, sizeof result);
    return result;
}

static inline __m512 _mm512_maskz_loadu_ps(__mmask16 lanes, const float *from) {
    RETURN_LANES(__m512, IS_IN_MASK ? from[i] : 0);
}

static inline __m256i _mm256_maskz_loadu_epi16(__mmask16 lanes, const uint16_t *from) {
    RETURN_LANES(__m256i, IS_IN_MASK ? from[i] : 0);
}

static inline __m512bh masked_halves(uint32_t lanes, const uint16_t *from) {
    RETURN_LANES(__m512bh, IS_IN_MASK ? from[i] : 0);
}
#define _mm512_maskz_loadu_epi16(lanes, from) ((__m512i)masked_halves(lanes, from))

static inline void _mm512_storeu_si512(void *to, __m512i a) { memcpy(to, &a, sizeof a); }
static inline void _mm512_mask_storeu_ps(void *to, __mmask16 lanes, __m512 a) { STORE_LANES(float, a); }
static inline void _mm256_mask_storeu_epi16(void *to, __mmask16 lanes, __m256i a) { STORE_LANES(uint16_t, a); }

static inline void _mm512_mask_storeu_epi16(void *to, uint32_t lanes, __m512i a) {
    __m512bh halves = (__m512bh)a;
    STORE_LANES(uint16_t, halves);
}

static inline __m512i _mm512_add_epi32(__m512i a, __m512i b) { return a + b; }
static inline __m512i _mm512_or_si512(__m512i a, __m512i b) { return a | b; }
static inline __m512i _mm512_slli_epi32(__m512i a, int bits) { return a << bits; }
static inline __m512i _mm512_cvtepu16_epi32(__m256i a) { RETURN_LANES(__m512i, a[i]); }

static inline __m512i _mm512_permutex2var_epi32(__m512i a, __m512i places, __m512i b) {
    RETURN_LANES(__m512i, (places[i] & 16 ? b : a)[places[i] & 15]);
}

static inline __m512bh permuted_halves(__m512bh a, __m512bh places, __m512bh b) {
    RETURN_LANES(__m512bh, (places[i] & 32 ? b : a)[places[i] & 31]);
}
#define _mm512_permutex2var_epi16(a, places, b) \
    ((__m512i)permuted_halves((__m512bh)(a), (__m512bh)(places), (__m512bh)(b)))

static inline __m256i _mm512_cvtneps_pbh(__m512 a) { RETURN_LANES(__m256i, rounded_to_bf16(a[i])); }

static inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
    RETURN_LANES(__m512bh, rounded_to_bf16(i < 16 ? low[i] : high[i - 16]));
}

// The odd product is added first. Unlike the instruction, this keeps subnormal numbers.
static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
    sums += (__m512)((__m512i)a & 0xffff0000) * (__m512)((__m512i)b & 0xffff0000);
    return sums + (__m512)((__m512i)a << 16) * (__m512)((__m512i)b << 16);
}

// If either is NaN, the result is `b`.
static inline __m512 _mm512_max_ps(__m512 a, __m512 b) { RETURN_LANES(__m512, a[i] > b[i] ? a[i] : b[i]); }

static inline __m512 blended(__m512 kept, __mmask16 lanes, __m512 changed) {
    RETURN_LANES(__m512, IS_IN_MASK ? changed[i] : kept[i]);
}
#define _mm512_mask_max_ps(kept, lanes, a, b) blended(kept, lanes, _mm512_max_ps(a, b))
#define _mm512_mask_add_ps(kept, lanes, a, b) blended(kept, lanes, (a) + (b))

static inline float _mm512_reduce_add_ps(__m512 a) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) a[i] += a[i + half];
    return a[0];
}

static inline float _mm512_reduce_max_ps(__m512 a) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) a[i] = a[i + half] > a[i] ? a[i + half] : a[i];
    return a[0];
}

static inline __m512 _mm512_roundscale_ps(__m512 a, int mode) {
    RETURN_LANES(__m512, mode == _MM_FROUND_TO_NEAREST_INT ? nearbyintf(a[i]) : NAN);
}

// An infinite exponent wins even over a NaN.
static inline __m512 _mm512_scalef_ps(__m512 a, __m512 exponents) {
    RETURN_LANES(__m512, isinf(exponents[i]) && isnan(a[i]) ? exp2f(exponents[i])
                                                            : a[i] * exp2(floorf(exponents[i])));
}
