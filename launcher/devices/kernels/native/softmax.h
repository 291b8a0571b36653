// One query's softmax over its products with the keys, in fp32 and with logits in base 2.
// Rows are aligned, their `width` is a multiple of 2 * LANES, and `position` counts from their start.
#pragma once

#include "vectors.h"

typedef struct {
    long window;
    // The scale is positive. A soft cap of 0 is none.
    float scale, soft_cap;
} Scoring;

// The hyperbolic tangent inside the soft cap.
INLINE floats bounded(Scoring scoring, floats products) {
    floats x = products * (scoring.scale / scoring.soft_cap), square = x * x;
    floats series = square * (62.f / 2835) - 17.f / 315;
    series = series * square + 2.f / 15;
    series = series * square - 1.f / 3;
    // Near 0 the subtraction would cancel most digits, and the cap would multiply that error.
    return where(square < all(1.f / 16), x + x * square * series, 2 * sigmoid(2 * x) - 1);
}

// What turns products into logits, once they are bounded if there is a soft cap.
INLINE float logit_factor(Scoring scoring) {
    return (scoring.soft_cap ? scoring.soft_cap : scoring.scale) * LOG2_E;
}

// The keys that the query does not see lie at the two ends, so no other loop has to look for them.
INLINE void hide_unseen(Scoring scoring, float *products, long width, long position) {
    floats hidden = all(-INFINITY);
    EACH_VECTOR(least(width, position + 1 - scoring.window))
        store_floats(products + at, lanes, hidden);
    for (long at = most(0, position + 1) / LANES * LANES; at < width; at += LANES)
        store_floats(products + at, ~first_lanes(position + 1 - at), hidden);
}

// Writes weights that are yet to be divided by the sum that it returns. It spoils `products`.
INLINE float softmax(Scoring scoring, float *products, number *weights, long width, long position,
                     float sink, float *log_sum) {
    if (scoring.soft_cap)
        for (long at = 0; at < width; at += LANES)
            store_aligned(products + at, bounded(scoring, load_aligned(products + at)));
    hide_unseen(scoring, products, width, position);
    floats largest = all(-INFINITY), sum = all(0);
    for (long at = 0; at < width; at += 2 * LANES) {
        floats first = load_aligned(products + at), second = load_aligned(products + at + LANES);
        largest = larger(largest, larger(first, second));
    }
    float factor = logit_factor(scoring), shift = largest_of(largest) * factor;
    if (sink > shift) shift = sink;
    for (long at = 0; at < width; at += 2 * LANES) {
        floats first = power_of_two(load_aligned(products + at) * factor - shift);
        floats second = power_of_two(load_aligned(products + at + LANES) * factor - shift);
        store_two(weights + at, first, second);
        sum += first + second;
    }
    float total = sum_of(sum) + (sink == -INFINITY ? 0 : exp2f(sink - shift));
    *log_sum = shift + log2f(total);
    return total;
}

// Writes the weights again, and the gradient of the products. It spoils both rows of floats.
INLINE void softmax_backward(Scoring scoring, float *products, float *of_weights, number *weights,
                             number *of_products, long width, long position, float log_sum, float mean) {
    if (scoring.soft_cap) {
        for (long at = 0; at < width; at += LANES) {
            floats values = bounded(scoring, load_aligned(products + at)), slope = 1 - values * values;
            store_aligned(products + at, values);
            store_aligned(of_weights + at, (load_aligned(of_weights + at) - mean) * slope);
        }
        mean = 0;
    }
    hide_unseen(scoring, products, width, position);
    float factor = logit_factor(scoring), scale = scoring.scale;
    for (long at = 0; at < width; at += 2 * LANES) {
        floats first = power_of_two(load_aligned(products + at) * factor - log_sum);
        floats second = power_of_two(load_aligned(products + at + LANES) * factor - log_sum);
        store_two(weights + at, first, second);
        store_two(of_products + at, (load_aligned(of_weights + at) - mean) * scale * first,
                  (load_aligned(of_weights + at + LANES) - mean) * scale * second);
    }
}
