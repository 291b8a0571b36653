// Causal attention, with any of a window, a soft cap and sinks.
#include <omp.h>
#include <string.h>

#include "panels.h"
#include "softmax.h"

enum { FORWARD_QUERIES = 4 * TILE_ROWS, BACKWARD_QUERIES = 8 * TILE_ROWS, BACKWARD_KEYS = 256 };

// [position, row, head, size]
typedef struct {
    number *data;
    long position_step, row_step, head_step;
} Heads;

// Its queries are its last positions.
typedef struct {
    long row, first_query, queries, first_key, keys;
} Sequence;

typedef struct {
    Heads query, key, value, output;
    // [row, head, query]: the logarithm of each softmax's denominator, in base 2.
    float *log_sums;
    const Sequence *sequences;
    long sequence_count, rows, heads, groups, parts, queries, keys, size, value_size;
    Scoring scoring;
    char *workspace;
    long bytes_for_a_thread;
} Attention;

// What a thread takes at once: one part of the queries that share a sequence's keys and values.
typedef struct {
    Sequence sequence;
    long group, part;
    Matrix key, value;
    char *workspace;
} Task;

// Neighbouring queries of one head. `first` counts in the row, and `position` in the sequence.
typedef struct {
    long head, first, count, position;
    Matrix query, output;
    float *log_sums;
} Block;

INLINE Matrix head_of(Heads heads, long position, long row, long head) {
    long start = position * heads.position_step + row * heads.row_step + head * heads.head_step;
    return (Matrix){heads.data + start, heads.position_step, 1};
}

static Task task_for(const Attention *call, long index) {
    long part = index % call->parts, group = index / call->parts % call->groups;
    Sequence sequence = call->sequences[index / call->parts / call->groups];
    return (Task){
        sequence, group, part,
        head_of(call->key, sequence.first_key, sequence.row, group),
        head_of(call->value, sequence.first_key, sequence.row, group),
        call->workspace + omp_get_thread_num() * call->bytes_for_a_thread,
    };
}

// Finds a task's block for one turn, if it has one. Later blocks see more keys, so they are dealt
// to the parts back and forth.
static bool deal(const Attention *call, const Task *task, long turn, long height, Block *block) {
    Sequence sequence = task->sequence;
    long heads_in_group = call->heads / call->groups;
    long index = turn * call->parts + (turn % 2 ? call->parts - 1 - task->part : task->part);
    long head = task->group * heads_in_group + index % heads_in_group;
    long before = index / heads_in_group * height, first = sequence.first_query + before;
    if (before >= sequence.queries) return false;
    *block = (Block){
        head, first, least(height, sequence.queries - before), sequence.keys - sequence.queries + before,
        head_of(call->query, first, sequence.row, head),
        head_of(call->output, first, sequence.row, head),
        call->log_sums + (sequence.row * call->heads + head) * call->queries + first,
    };
    return true;
}

INLINE long padded(long count) { return rounded_up(count, PANEL); }

// More than either pass takes with `reserve`.
long attention_bytes_for_a_thread(long keys, long size, long value_size) {
    long widest = padded(most(size, value_size)), row = padded(keys) + PANEL;
    long for_keys = row * (3 * widest * sizeof(number) + FORWARD_QUERIES * (sizeof(float) + sizeof(number)));
    return for_keys + BACKWARD_QUERIES * (BACKWARD_KEYS + PANEL + widest) * 2 * (sizeof(float) + sizeof(number));
}

static void *reserve(Task *task, long bytes) {
    task->workspace += bytes;
    return task->workspace - bytes;
}

static Panels packed(Task *task, Matrix right, long depth, long width) {
    return pack(reserve(task, padded(depth) * padded(width) * sizeof(number)), right, depth, width);
}

// The first key that a position sees, rounded down to the start of its panel.
INLINE long first_panel_seen(const Attention *call, long position) {
    return most(0, position + 1 - call->scoring.window) / PANEL * PANEL;
}

static void forward(const Attention *call, Task task, const float *sinks) {
    long keys = task.sequence.keys, size = call->size, value_size = call->value_size;
    // Rows a power of two apart would evict each other from the cache.
    long step = padded(keys) + PANEL, sums_step = padded(value_size);
    Panels key_columns = packed(&task, transposed(task.key), size, keys);
    Panels values = packed(&task, task.value, keys, value_size);
    float *products = reserve(&task, FORWARD_QUERIES * step * sizeof(float));
    float *sums = reserve(&task, FORWARD_QUERIES * sums_step * sizeof(float));
    number *weights = reserve(&task, FORWARD_QUERIES * step * sizeof(number));
    Block block;
    for (long turn = 0; deal(call, &task, turn, FORWARD_QUERIES, &block); turn++) {
        long count = block.count, position = block.position;
        long start = first_panel_seen(call, position), seen = position + count - start;
        float totals[FORWARD_QUERIES], sink = sinks ? sinks[block.head] * LOG2_E : -INFINITY;
        multiply(block.query, panels_from(key_columns, 0, start), overwriting(products, step), count,
                 size, padded(seen));
        for (long row = 0; row < count; row++)
            totals[row] = softmax(call->scoring, products + row * step, weights + row * step,
                                  padded(seen), position + row - start, sink, block.log_sums + row);
        multiply((Matrix){weights, step, 1}, panels_from(values, start, 0),
                 overwriting(sums, sums_step), count, seen, value_size);
        for (long row = 0; row < count; row++) {
            number *output = from(block.output, row, 0).data;
            EACH_VECTOR(value_size)
                store(output + at, lanes, load_aligned(sums + row * sums_step + at) * (1 / totals[row]));
        }
    }
}

// `sinks` may be NULL.
void attention_forward(const Attention *call, const float *sinks, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long index = 0; index < call->sequence_count * call->groups * call->parts; index++)
        forward(call, task_for(call, index), sinks);
}

typedef struct {
    Heads of_output, of_query, of_key, of_value;
    // [row, group, part, key, size]: each task's own terms of the last two.
    float *key_terms, *value_terms;
    // Like `log_sums`: the mean of the gradients of a query's weights, under those weights.
    float *means;
} Gradients;

INLINE float dot(const number *left, const number *right, long size) {
    floats sum = all(0);
    EACH_VECTOR(size) sum += load(left + at, lanes) * load(right + at, lanes);
    return sum_of(sum);
}

static void backward(const Attention *call, Task task, const Gradients *gradients) {
    enum { STEP = BACKWARD_KEYS + PANEL, TILE = BACKWARD_QUERIES * STEP };
    Sequence sequence = task.sequence;
    long keys = sequence.keys, size = call->size, value_size = call->value_size, sums_step = padded(size);
    Panels key_columns = packed(&task, transposed(task.key), size, keys);
    Panels value_columns = packed(&task, transposed(task.value), value_size, keys);
    Panels key_rows = packed(&task, task.key, keys, size);
    float *products = reserve(&task, TILE * sizeof(float));
    float *of_weights = reserve(&task, TILE * sizeof(float));
    float *sums = reserve(&task, BACKWARD_QUERIES * sums_step * sizeof(float));
    Matrix weights = {reserve(&task, TILE * sizeof(number)), STEP, 1};
    Matrix of_products = {reserve(&task, TILE * sizeof(number)), STEP, 1};
    long own_part = (sequence.row * call->groups + task.group) * call->parts + task.part;
    long first_key = own_part * call->keys + sequence.first_key;
    float *of_key = memset(gradients->key_terms + first_key * size, 0, keys * size * sizeof(float));
    float *of_value =
        memset(gradients->value_terms + first_key * value_size, 0, keys * value_size * sizeof(float));
    Block block;
    for (long turn = 0; deal(call, &task, turn, BACKWARD_QUERIES, &block); turn++) {
        long count = block.count, position = block.position, end = position + count;
        Matrix of_output = head_of(gradients->of_output, block.first, sequence.row, block.head);
        Matrix of_query = head_of(gradients->of_query, block.first, sequence.row, block.head);
        float *means = gradients->means + (block.log_sums - call->log_sums);
        Task for_this_turn = task;
        Panels query_rows = packed(&for_this_turn, block.query, count, size);
        Panels of_output_rows = packed(&for_this_turn, of_output, count, value_size);
        for (long row = 0; row < count; row++)
            means[row] = dot(from(of_output, row, 0).data, from(block.output, row, 0).data, value_size);
        memset(sums, 0, count * sums_step * sizeof(float));
        for (long start = first_panel_seen(call, position); start < end; start += BACKWARD_KEYS) {
            long seen = least(BACKWARD_KEYS, end - start);
            multiply(block.query, panels_from(key_columns, 0, start), overwriting(products, STEP),
                     count, size, padded(seen));
            multiply(of_output, panels_from(value_columns, 0, start), overwriting(of_weights, STEP),
                     count, value_size, padded(seen));
            for (long row = 0; row < count; row++)
                softmax_backward(call->scoring, products + row * STEP, of_weights + row * STEP,
                                 from(weights, row, 0).data, from(of_products, row, 0).data,
                                 padded(seen), position + row - start, block.log_sums[row], means[row]);
            multiply(of_products, panels_from(key_rows, start, 0), adding_to(sums, sums_step), count,
                     seen, size);
            multiply(transposed(of_products), query_rows, adding_to(of_key + start * size, size), seen,
                     count, size);
            multiply(transposed(weights), of_output_rows,
                     adding_to(of_value + start * value_size, value_size), seen, count, value_size);
        }
        for (long row = 0; row < count; row++)
            EACH_VECTOR(size)
                store(from(of_query, row, at).data, lanes, load_aligned(sums + row * sums_step + at));
    }
}

// The calling threads share the work.
static void sum_parts(const Attention *call, const float *terms, Heads totals, long size) {
#pragma omp for collapse(3) nowait
    for (long row = 0; row < call->rows; row++)
        for (long group = 0; group < call->groups; group++)
            for (long key = 0; key < call->keys; key++) {
                const float *first = terms + ((row * call->groups + group) * call->parts * call->keys + key) * size;
                EACH_VECTOR(size) {
                    floats sum = all(0);
                    for (long part = 0; part < call->parts; part++)
                        sum += load_floats(first + part * call->keys * size + at, lanes);
                    store(head_of(totals, key, row, group).data + at, lanes, sum);
                }
            }
}

void attention_backward(const Attention *call, const Gradients *gradients, int threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
        for (long index = 0; index < call->sequence_count * call->groups * call->parts; index++)
            backward(call, task_for(call, index), gradients);
        sum_parts(call, gradients->key_terms, gradients->of_key, call->size);
        sum_parts(call, gradients->value_terms, gradients->of_value, call->value_size);
    }
}
