// Operations on each row by itself. They work in fp32 and round once.
#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads)") for (long row = 0; row < rows; row++)

void rms_norm(const bf16 *hidden, const bf16 *weight, float epsilon, bf16 *output, float *inverses,
              long rows, long width, int threads) {
    EACH_ROW {
        const bf16 *values = hidden + row * width;
        floats squares = all(0);
        EACH_VECTOR(width) squares += load(values + at, lanes) * load(values + at, lanes);
        float inverse = inverses[row] = 1 / sqrtf(sum_of(squares) / width + epsilon);
        EACH_VECTOR(width)
            store(output + row * width + at, lanes, load(values + at, lanes) * inverse * load(weight + at, lanes));
    }
}

// `of_weight` is [part, width] and zero. Fixed parts keep the sums the same on any threads.
void rms_norm_backward(const bf16 *upstream, const bf16 *hidden, const bf16 *weight,
                       const float *inverses, bf16 *of_hidden, float *of_weight, long parts,
                       long rows, long width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long part = 0; part < parts; part++)
        for (long row = part * rows / parts; row < (part + 1) * rows / parts; row++) {
            const bf16 *values = hidden + row * width, *of_output = upstream + row * width;
            float inverse = inverses[row], *totals = of_weight + part * width;
            floats along = all(0);
            EACH_VECTOR(width) {
                floats product = load(of_output + at, lanes) * load(values + at, lanes) * inverse;
                _mm512_mask_storeu_ps(totals + at, lanes, _mm512_maskz_loadu_ps(lanes, totals + at) + product);
                along += product * load(weight + at, lanes);
            }
            float mean = sum_of(along) * inverse / width;
            EACH_VECTOR(width) {
                floats of_normed = load(of_output + at, lanes) * load(weight + at, lanes);
                store(of_hidden + row * width + at, lanes, (of_normed - load(values + at, lanes) * mean) * inverse);
            }
        }
}

// up * gate * sigmoid(linear * gate + cubic * gate^3), which is SwiGLU or GeGLU.
void gated(const bf16 *gate_and_up, float linear, float cubic, bf16 *output, long rows, long width,
           int threads) {
    EACH_ROW {
        const bf16 *gates = gate_and_up + 2 * row * width;
        EACH_VECTOR(width) {
            floats gate = load(gates + at, lanes), up = load(gates + width + at, lanes);
            store(output + row * width + at, lanes, up * gate * sigmoid(gate * (linear + cubic * gate * gate)));
        }
    }
}

void gated_backward(const bf16 *upstream, const bf16 *gate_and_up, float linear, float cubic,
                    bf16 *gradient, long rows, long width, int threads) {
    EACH_ROW {
        const bf16 *gates = gate_and_up + 2 * row * width;
        bf16 *of_gates = gradient + 2 * row * width;
        EACH_VECTOR(width) {
            floats gate = load(gates + at, lanes), up = load(gates + width + at, lanes);
            floats share = sigmoid(gate * (linear + cubic * gate * gate));
            floats of_linear = load(upstream + row * width + at, lanes) * share;
            floats slope = 1 + (1 - share) * gate * (linear + 3 * cubic * gate * gate);
            store(of_gates + at, lanes, of_linear * up * slope);
            store(of_gates + width + at, lanes, of_linear * gate);
        }
    }
}

// `heads` are [row, head, size], and `cos` and `sin` [row, pair]. `direction` is 1 or -1.
void rotate(const bf16 *heads, long row_step, long head_step, const float *cos, const float *sin,
            float direction, bf16 *output, long rows, long count, long size, long pairs, int threads) {
    EACH_ROW {
        for (long head = 0; head < count; head++) {
            const bf16 *values = heads + row * row_step + head * head_step;
            bf16 *turned = output + (row * count + head) * size;
            EACH_VECTOR(pairs) {
                floats first = load(values + at, lanes), second = load(values + pairs + at, lanes);
                floats cosine = _mm512_maskz_loadu_ps(lanes, cos + row * pairs + at);
                floats sine = _mm512_maskz_loadu_ps(lanes, sin + row * pairs + at) * direction;
                store(turned + at, lanes, first * cosine - second * sine);
                store(turned + pairs + at, lanes, second * cosine + first * sine);
            }
            for (long at = 2 * pairs; at < size; at++) turned[at] = values[at];
        }
    }
}

// Given `weights`, the logits become the gradient of the losses' weighted sum.
void softmax_loss(bf16 *logits, const int64_t *labels, const float *weights, float *losses, long rows,
                  long width, int threads) {
    EACH_ROW {
        bf16 *values = logits + row * width;
        floats largest = all(-INFINITY), sum = all(0);
        EACH_VECTOR(width) largest = _mm512_mask_max_ps(largest, lanes, largest, load(values + at, lanes));
        float shift = _mm512_reduce_max_ps(largest);
        EACH_VECTOR(width)
            sum = _mm512_mask_add_ps(sum, lanes, sum, power_of_two((load(values + at, lanes) - shift) * LOG2_E));
        float total = sum_of(sum);
        losses[row] = logf(total) + (shift - load(values + labels[row], 1)[0]);
        if (!weights) continue;
        float factor = weights[row] / total;
        EACH_VECTOR(width)
            store(values + at, lanes, power_of_two((load(values + at, lanes) - shift) * LOG2_E) * factor);
        store(values + labels[row], 1, all(weights[row] * expm1f(-losses[row])));
    }
}
