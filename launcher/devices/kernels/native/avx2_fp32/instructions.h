// Eight fp32 values at a time.
#pragma once

enum { LANES = 8, TILE_ROWS = 6 };

typedef float number;
typedef __m256 floats;
typedef uint8_t mask;

INLINE floats all(float value) { return _mm256_set1_ps(value); }

// AVX2 reads a mask from the sign bit of each lane.
INLINE __m256i as_signs(mask lanes) {
    return _mm256_sllv_epi32(_mm256_set1_epi32(lanes), _mm256_set_epi32(24, 25, 26, 27, 28, 29, 30, 31));
}

// Masked moves are slow on AMD's processors.
INLINE bool is_whole(mask lanes) { return __builtin_expect(lanes == UINT8_MAX, true); }

INLINE floats load_floats(const float *from, mask lanes) {
    return is_whole(lanes) ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, as_signs(lanes));
}

INLINE void store_floats(float *to, mask lanes, floats values) {
    if (is_whole(lanes)) _mm256_storeu_ps(to, values);
    else _mm256_maskstore_ps(to, as_signs(lanes), values);
}

INLINE floats load(const number *from, mask lanes) { return load_floats(from, lanes); }
INLINE void store(number *to, mask lanes, floats values) { store_floats(to, lanes, values); }

INLINE void store_two(number *to, floats first, floats second) {
    _mm256_storeu_ps(to, first);
    _mm256_storeu_ps(to + LANES, second);
}

INLINE floats replaced_in(mask lanes, floats kept, floats replacement) {
    return is_whole(lanes) ? replacement : _mm256_blendv_ps(kept, replacement, (floats)as_signs(lanes));
}

INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
// Outside `lanes`, these two leave `a` as it is.
INLINE floats larger_in(mask lanes, floats a, floats b) { return replaced_in(lanes, a, larger(a, b)); }
INLINE floats added_in(mask lanes, floats a, floats b) { return replaced_in(lanes, a, a + b); }

INLINE float largest_of(floats values) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

INLINE float sum_of(floats values) {
    __m128 half = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

// 2^x within 2e-7 of its size, by Taylor's series around the nearest integer. It is 0 below -126.5
// and infinite above 127.5, and NaN stays NaN.
INLINE floats power_of_two(floats x) {
    x = _mm256_min_ps(all(128), _mm256_max_ps(all(-127), x));
    floats whole = _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC), rest = x - whole;
    floats series = 1.5252734e-5f * rest + 1.5403530e-4f;
    series = series * rest + 1.3333558e-3f;
    series = series * rest + 9.6181291e-3f;
    series = series * rest + 5.5504109e-2f;
    series = series * rest + 2.4022651e-1f;
    series = series * rest + 6.9314718e-1f;
    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(whole), _mm256_set1_epi32(127));
    return (series * rest + 1) * (floats)_mm256_slli_epi32(exponent, 23);
}
