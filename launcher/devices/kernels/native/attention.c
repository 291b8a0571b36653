// Causal attention, with any of a window, a soft cap and sinks. Scores and softmax are fp32, and
// logits are in base 2. One thread takes one head of one sequence.
#include <omp.h>
#include <string.h>

#include "panels.h"

enum { FORWARD_QUERIES = 32, BACKWARD_QUERIES = 64, BACKWARD_KEYS = 256 };

// [position, row, head, size]
typedef struct {
    bf16 *data;
    long position_step, row_step, head_step;
} Heads;

// Its queries are its last positions.
typedef struct {
    long row, first_query, queries, first_key, keys;
} Sequence;

typedef struct {
    Heads query, key, value, output;
    // [row, head, query]: the logarithm of each softmax's denominator.
    float *log_sums;
    const Sequence *sequences;
    long sequence_count, heads, heads_in_group, queries, keys, size, value_size, window;
    // A soft cap of 0 is none.
    float scale, soft_cap;
    char *workspace;
    long bytes_for_a_thread;
} Attention;

// One head of one sequence.
typedef struct {
    Sequence sequence;
    Matrix query, key, value, output;
    float *log_sums;
    char *workspace;
} Task;

INLINE Matrix head_of(Heads heads, long position, long row, long head) {
    long start = position * heads.position_step + row * heads.row_step + head * heads.head_step;
    return (Matrix){heads.data + start, heads.position_step, 1};
}

static Task task_for(const Attention *call, Sequence sequence, long head) {
    long row = sequence.row, group = head / call->heads_in_group;
    return (Task){
        sequence,
        head_of(call->query, sequence.first_query, row, head),
        head_of(call->key, sequence.first_key, row, group),
        head_of(call->value, sequence.first_key, row, group),
        head_of(call->output, sequence.first_query, row, head),
        call->log_sums + (row * call->heads + head) * call->queries + sequence.first_query,
        call->workspace + omp_get_thread_num() * call->bytes_for_a_thread,
    };
}

INLINE long padded(long count) { return rounded_up(count, PANEL); }

// More than either pass takes with `reserve`.
long attention_bytes_for_a_thread(long keys, long size, long value_size) {
    long widest = padded(most(size, value_size)), row = padded(keys) + PANEL;
    long for_keys = row * (3 * widest * sizeof(bf16) + FORWARD_QUERIES * (sizeof(float) + sizeof(bf16)));
    return for_keys + BACKWARD_QUERIES * (BACKWARD_KEYS + PANEL + widest) * 3 * sizeof(float);
}

static void *reserve(Task *task, long bytes) {
    task->workspace += bytes;
    return task->workspace - bytes;
}

static Panels packed(Task *task, Matrix right, long depth, long width) {
    return pack(reserve(task, padded(depth) * padded(width) * sizeof(bf16)), right, depth, width);
}

// The first key that a position sees, rounded down to the start of its panel.
INLINE long first_panel_seen(long position, long window) {
    return most(0, position + 1 - window) / PANEL * PANEL;
}

INLINE floats bounded(floats products, float scale, float soft_cap) {
    return 2 * sigmoid(products * (2 * scale / soft_cap)) - 1;
}

// The lanes from key `at` on that a query at `position` does not see become minus infinity.
INLINE floats hidden(floats logits, long at, long position, long window) {
    if (at + LANES - 1 <= position && at > position - window) return logits;
    __mmask16 seen = first_lanes(position + 1 - at) & ~first_lanes(position + 1 - window - at);
    return _mm512_mask_mov_ps(all(-INFINITY), seen, logits);
}

// Writes weights that are yet to be divided by the sum that it returns. `width` is padded.
INLINE float softmax(const Attention *call, float *products, bf16 *weights, long width,
                     long position, float sink, float *log_sum) {
    const float scale = call->scale, soft_cap = call->soft_cap;
    const long window = call->window;
    floats largest = all(sink), sum = all(0);
    for (long at = 0; at < width; at += LANES) {
        floats values = _mm512_load_ps(products + at);
        values = soft_cap ? bounded(values, scale, soft_cap) * (soft_cap * LOG2_E) : values * (scale * LOG2_E);
        values = hidden(values, at, position, window);
        _mm512_store_ps(products + at, values);
        largest = _mm512_max_ps(largest, values);
    }
    float shift = _mm512_reduce_max_ps(largest);
    for (long at = 0; at < width; at += LANES) {
        floats values = power_of_two(_mm512_load_ps(products + at) - shift);
        store(weights + at, 0xFFFF, values);
        sum += values;
    }
    float total = sum_of(sum) + (sink == -INFINITY ? 0 : exp2f(sink - shift));
    *log_sum = shift + log2f(total);
    return total;
}

static void forward(const Attention *call, Task task, float sink) {
    long keys = task.sequence.keys, queries = task.sequence.queries;
    long size = call->size, value_size = call->value_size;
    // Rows a power of two apart would evict each other from the cache.
    long step = padded(keys) + PANEL, sums_step = padded(value_size);
    Panels key_columns = packed(&task, transposed(task.key), size, keys);
    Panels values = packed(&task, task.value, keys, value_size);
    float *products = reserve(&task, FORWARD_QUERIES * step * sizeof(float));
    float *sums = reserve(&task, FORWARD_QUERIES * sums_step * sizeof(float));
    bf16 *weights = reserve(&task, FORWARD_QUERIES * step * sizeof(bf16));
    for (long first = 0; first < queries; first += FORWARD_QUERIES) {
        long count = least(FORWARD_QUERIES, queries - first), position = keys - queries + first;
        long start = first_panel_seen(position, call->window), seen = position + count - start;
        float totals[FORWARD_QUERIES];
        multiply(from(task.query, first, 0), panels_from(key_columns, 0, start),
                 overwriting(products, step), count, size, padded(seen));
        for (long row = 0; row < count; row++)
            totals[row] = softmax(call, products + row * step, weights + row * step, padded(seen),
                                  position + row - start, sink, task.log_sums + first + row);
        multiply((Matrix){weights, step, 1}, panels_from(values, start, 0),
                 overwriting(sums, sums_step), count, seen, value_size);
        for (long row = 0; row < count; row++) {
            bf16 *output = from(task.output, first + row, 0).data;
            EACH_VECTOR(value_size)
                store(output + at, lanes, _mm512_load_ps(sums + row * sums_step + at) * (1 / totals[row]));
        }
    }
}

// `sinks` may be NULL.
void attention_forward(const Attention *call, const float *sinks, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long index = 0; index < call->sequence_count; index++)
        for (long head = 0; head < call->heads; head++)
            forward(call, task_for(call, call->sequences[index], head),
                    sinks ? sinks[head] * LOG2_E : -INFINITY);
}

typedef struct {
    Matrix of_output, of_query;
    // These two are [key, size], and this head's own.
    float *of_key, *of_value;
    // For each query, the mean of the gradients of its weights, under those weights.
    float *means;
} Gradients;

// One query's weights again, and the gradient of its products with the keys.
INLINE void softmax_backward(const Attention *call, const float *products, const float *of_weights,
                             bf16 *weights, bf16 *of_products, long width, long position,
                             float log_sum, float mean) {
    const float scale = call->scale, soft_cap = call->soft_cap;
    const long window = call->window;
    for (long at = 0; at < width; at += LANES) {
        floats values = _mm512_load_ps(products + at), slope = all(scale);
        if (soft_cap) {
            values = bounded(values, scale, soft_cap);
            slope *= 1 - values * values;
        }
        values = values * ((soft_cap ? soft_cap : scale) * LOG2_E) - log_sum;
        values = power_of_two(hidden(values, at, position, window));
        store(weights + at, 0xFFFF, values);
        store(of_products + at, 0xFFFF, (_mm512_load_ps(of_weights + at) - mean) * values * slope);
    }
}

INLINE float dot(const bf16 *left, const bf16 *right, long size) {
    floats sum = all(0);
    EACH_VECTOR(size) sum += load(left + at, lanes) * load(right + at, lanes);
    return sum_of(sum);
}

static void backward(const Attention *call, Task task, Gradients gradients) {
    enum { STEP = BACKWARD_KEYS + PANEL, TILE = BACKWARD_QUERIES * STEP };
    long keys = task.sequence.keys, queries = task.sequence.queries;
    long size = call->size, value_size = call->value_size, sums_step = padded(size);
    Panels key_columns = packed(&task, transposed(task.key), size, keys);
    Panels value_columns = packed(&task, transposed(task.value), value_size, keys);
    Panels key_rows = packed(&task, task.key, keys, size);
    float *products = reserve(&task, TILE * sizeof(float));
    float *of_weights = reserve(&task, TILE * sizeof(float));
    float *sums = reserve(&task, BACKWARD_QUERIES * sums_step * sizeof(float));
    Matrix weights = {reserve(&task, TILE * sizeof(bf16)), STEP, 1};
    Matrix of_products = {reserve(&task, TILE * sizeof(bf16)), STEP, 1};
    memset(gradients.of_key, 0, keys * size * sizeof(float));
    memset(gradients.of_value, 0, keys * value_size * sizeof(float));
    for (long first = 0; first < queries; first += BACKWARD_QUERIES) {
        long count = least(BACKWARD_QUERIES, queries - first), position = keys - queries + first;
        Matrix query = from(task.query, first, 0), of_output = from(gradients.of_output, first, 0);
        Task block = task;
        Panels query_rows = packed(&block, query, count, size);
        Panels of_output_rows = packed(&block, of_output, count, value_size);
        for (long row = 0; row < count; row++)
            gradients.means[first + row] =
                dot(from(of_output, row, 0).data, from(task.output, first + row, 0).data, value_size);
        memset(sums, 0, count * sums_step * sizeof(float));
        long end = position + count;
        for (long start = first_panel_seen(position, call->window); start < end; start += BACKWARD_KEYS) {
            long seen = least(BACKWARD_KEYS, end - start);
            multiply(query, panels_from(key_columns, 0, start), overwriting(products, STEP), count,
                     size, padded(seen));
            multiply(of_output, panels_from(value_columns, 0, start), overwriting(of_weights, STEP),
                     count, value_size, padded(seen));
            for (long row = 0; row < count; row++)
                softmax_backward(call, products + row * STEP, of_weights + row * STEP,
                                 from(weights, row, 0).data, from(of_products, row, 0).data,
                                 padded(seen), position + row - start, task.log_sums[first + row],
                                 gradients.means[first + row]);
            multiply(of_products, panels_from(key_rows, start, 0), adding_to(sums, sums_step), count,
                     seen, size);
            multiply(transposed(of_products), query_rows,
                     adding_to(gradients.of_key + start * size, size), seen, count, size);
            multiply(transposed(weights), of_output_rows,
                     adding_to(gradients.of_value + start * value_size, value_size), seen, count,
                     value_size);
        }
        for (long row = 0; row < count; row++) {
            bf16 *of_query = from(gradients.of_query, first + row, 0).data;
            EACH_VECTOR(size) store(of_query + at, lanes, _mm512_load_ps(sums + row * sums_step + at));
        }
    }
}

// `of_key` and `of_value` are [row, query head, key, size], and `means` is like `log_sums`.
void attention_backward(const Attention *call, Heads of_output, Heads of_query, float *of_key,
                        float *of_value, float *means, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long index = 0; index < call->sequence_count; index++)
        for (long head = 0; head < call->heads; head++) {
            Sequence sequence = call->sequences[index];
            Task task = task_for(call, sequence, head);
            long key = (sequence.row * call->heads + head) * call->keys + sequence.first_key;
            Gradients gradients = {
                head_of(of_output, sequence.first_query, sequence.row, head),
                head_of(of_query, sequence.first_query, sequence.row, head),
                of_key + key * call->size,
                of_value + key * call->value_size,
                means + (task.log_sums - call->log_sums),
            };
            backward(call, task, gradients);
        }
}
