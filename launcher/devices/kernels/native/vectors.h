// Vectors of fp32 values. A build's folder supplies its instructions, and the `number` in tensors.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define LOG2_E 1.4426950408889634f

#include "instructions.h"

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long divided_up(long count, long unit) { return (count + unit - 1) / unit; }
INLINE long rounded_up(long count, long unit) { return divided_up(count, unit) * unit; }

// A mask of the first `count` lanes, which may be none or more than there are.
INLINE uint32_t first_lanes(long count) {
    return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1;
}

INLINE floats load_aligned(const float *from) { return *(const floats *)from; }
INLINE void store_aligned(float *to, floats values) { *(floats *)to = values; }

// What a comparison gives: all bits of a lane set, or none.
typedef int32_t truths __attribute__((vector_size(sizeof(floats))));

INLINE floats where(truths holds, floats then, floats otherwise) {
    return (floats)((holds & (truths)then) | (~holds & (truths)otherwise));
}

INLINE floats sigmoid(floats x) { return 1 / (1 + power_of_two(x * -LOG2_E)); }

// Runs its statement for each vector of a row, with `at` its start and `lanes` its mask.
#define EACH_VECTOR(width) \
    for (long at = 0, lanes; lanes = first_lanes((width) - at), at < (width); at += LANES)
