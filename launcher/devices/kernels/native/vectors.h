// Sixteen fp32 values at a time, read from and rounded to bf16.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define LOG2_E 1.4426950408889634f

enum { LANES = 16 };

typedef uint16_t bf16;
typedef __m512 floats;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long divided_up(long count, long unit) { return (count + unit - 1) / unit; }
INLINE long rounded_up(long count, long unit) { return divided_up(count, unit) * unit; }

// A mask of the first `count` lanes, which may be none or more than there are.
INLINE uint32_t first_lanes(long count) {
    return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1;
}

INLINE floats all(float value) { return _mm512_set1_ps(value); }

INLINE floats load(const bf16 *from, __mmask16 lanes) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from));
    return (floats)_mm512_slli_epi32(wide, 16);
}

INLINE void store(bf16 *to, __mmask16 lanes, floats values) {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE void store_two(bf16 *to, floats first, floats second) {
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE float sum_of(floats values) { return _mm512_reduce_add_ps(values); }

// 2^x within 4e-6 of its size, by Taylor's series around the nearest integer. NaN stays NaN.
INLINE floats power_of_two(floats x) {
    x = _mm512_max_ps(all(-200), x);
    floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), rest = x - whole;
    floats series = 1.3333558e-3f * rest + 9.6181291e-3f;
    series = series * rest + 5.5504109e-2f;
    series = series * rest + 2.4022651e-1f;
    series = series * rest + 6.9314718e-1f;
    return _mm512_scalef_ps(series * rest + 1, whole);
}

INLINE floats sigmoid(floats x) { return 1 / (1 + power_of_two(x * -LOG2_E)); }

// Runs its statement for each vector of a row, with `at` its start and `lanes` its mask.
#define EACH_VECTOR(width) \
    for (long at = 0, lanes; lanes = first_lanes((width) - at), at < (width); at += LANES)
