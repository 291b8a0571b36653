// Operations on each row by itself. They work in fp32 and round once.
#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads)") for (long row = 0; row < rows; row++)

void rms_norm(const number *hidden, const number *weight, float epsilon, number *output, float *inverses,
              long rows, long width, int threads) {
    EACH_ROW {
        const number *values = hidden + row * width;
        floats squares = all(0);
        EACH_VECTOR(width) squares += load(values + at, lanes) * load(values + at, lanes);
        float inverse = inverses[row] = 1 / sqrtf(sum_of(squares) / width + epsilon);
        EACH_VECTOR(width)
            store(output + row * width + at, lanes, load(values + at, lanes) * inverse * load(weight + at, lanes));
    }
}

// `of_weight` is [part, width] and zero. Fixed parts keep the sums the same on any threads.
void rms_norm_backward(const number *upstream, const number *hidden, const number *weight,
                       const float *inverses, number *of_hidden, float *of_weight, long parts,
                       long rows, long width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long part = 0; part < parts; part++)
        for (long row = part * rows / parts; row < (part + 1) * rows / parts; row++) {
            const number *values = hidden + row * width, *of_output = upstream + row * width;
            float inverse = inverses[row], *totals = of_weight + part * width;
            floats along = all(0);
            EACH_VECTOR(width) {
                floats product = load(of_output + at, lanes) * load(values + at, lanes) * inverse;
                store_floats(totals + at, lanes, load_floats(totals + at, lanes) + product);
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
void gated(const number *gate_and_up, float linear, float cubic, number *output, long rows, long width,
           int threads) {
    EACH_ROW {
        const number *gates = gate_and_up + 2 * row * width;
        EACH_VECTOR(width) {
            floats gate = load(gates + at, lanes), up = load(gates + width + at, lanes);
            store(output + row * width + at, lanes, up * gate * sigmoid(gate * (linear + cubic * gate * gate)));
        }
    }
}

void gated_backward(const number *upstream, const number *gate_and_up, float linear, float cubic,
                    number *gradient, long rows, long width, int threads) {
    EACH_ROW {
        const number *gates = gate_and_up + 2 * row * width;
        number *of_gates = gradient + 2 * row * width;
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
void rotate(const number *heads, long row_step, long head_step, const float *cos, const float *sin,
            float direction, number *output, long rows, long count, long size, long pairs, int threads) {
    EACH_ROW {
        for (long head = 0; head < count; head++) {
            const number *values = heads + row * row_step + head * head_step;
            number *turned = output + (row * count + head) * size;
            EACH_VECTOR(pairs) {
                floats first = load(values + at, lanes), second = load(values + pairs + at, lanes);
                floats cosine = load_floats(cos + row * pairs + at, lanes);
                floats sine = load_floats(sin + row * pairs + at, lanes) * direction;
                store(turned + at, lanes, first * cosine - second * sine);
                store(turned + pairs + at, lanes, second * cosine + first * sine);
            }
            for (long at = 2 * pairs; at < size; at++) turned[at] = values[at];
        }
    }
}

// Given `weights`, the logits become the gradient of the losses' weighted sum.
void softmax_loss(number *logits, const int64_t *labels, const float *weights, float *losses, long rows,
                  long width, int threads) {
    EACH_ROW {
        number *values = logits + row * width;
        floats largest = all(-INFINITY), sum = all(0);
        EACH_VECTOR(width) largest = larger_in(lanes, largest, load(values + at, lanes));
        float shift = largest_of(largest);
        EACH_VECTOR(width)
            sum = added_in(lanes, sum, power_of_two((load(values + at, lanes) - shift) * LOG2_E));
        float total = sum_of(sum);
        losses[row] = logf(total) + (shift - load(values + labels[row], 1)[0]);
        if (!weights) continue;
        float factor = weights[row] / total;
        EACH_VECTOR(width)
            store(values + at, lanes, power_of_two((load(values + at, lanes) - shift) * LOG2_E) * factor);
        store(values + labels[row], 1, all(weights[row] * expm1f(-losses[row])));
    }
}
