// Sixteen fp32 values at a time, read from and rounded to bf16.
#pragma once

enum { LANES = 16, TILE_ROWS = 8 };

typedef uint16_t number;
typedef __m512 floats;
typedef __mmask16 mask;

INLINE floats all(float value) { return _mm512_set1_ps(value); }

INLINE floats load_floats(const float *from, mask lanes) { return _mm512_maskz_loadu_ps(lanes, from); }
INLINE void store_floats(float *to, mask lanes, floats values) { _mm512_mask_storeu_ps(to, lanes, values); }

INLINE floats load(const number *from, mask lanes) {
    __m512i wide = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from));
    return (floats)_mm512_slli_epi32(wide, 16);
}

INLINE void store(number *to, mask lanes, floats values) {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(values));
}

INLINE void store_two(number *to, floats first, floats second) {
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
// Outside `lanes`, these two leave `a` as it is.
INLINE floats larger_in(mask lanes, floats a, floats b) { return _mm512_mask_max_ps(a, lanes, a, b); }
INLINE floats added_in(mask lanes, floats a, floats b) { return _mm512_mask_add_ps(a, lanes, a, b); }

INLINE float largest_of(floats values) { return _mm512_reduce_max_ps(values); }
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
