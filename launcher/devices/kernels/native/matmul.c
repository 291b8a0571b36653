// Matmuls, plain or in groups. The order of each sum depends on the depth alone, not on threads.
#include "panels.h"

// So that a block's packed right factor stays in the second-level cache.
enum { BLOCK_HEIGHT = 512, BLOCK_DEPTH = 1536 / sizeof(number), BLOCK_WIDTH = 256 };
// Totals come from main memory, which serves whole rows faster than pieces of them.
enum { TOTALS_HEIGHT = 2048, TOTALS_DEPTH = 1024 / sizeof(number), TOTALS_WIDTH = 1536 };
// With fewer rows for a thread than this, packing the right factor takes too much of its time.
enum { ROWS_FOR_A_THREAD = 256 };

// The size of the fewest equal parts that are at most `limit`, in multiples of PANEL.
INLINE long even_part(long size, long limit) {
    return rounded_up(divided_up(size, divided_up(size, limit)), PANEL);
}

// `depth` is not 0.
static void multiply_block(Matrix left, Matrix right, number *output, long row_step, long height,
                           long depth, long width) {
    static _Thread_local _Alignas(64) number space[BLOCK_DEPTH * BLOCK_WIDTH];
    static _Thread_local _Alignas(64) float sums[BLOCK_HEIGHT * BLOCK_WIDTH];
    long part = even_part(depth, BLOCK_DEPTH), sums_step = rounded_up(width, PANEL);
    for (long done = 0; done < depth; done += part) {
        long count = least(part, depth - done);
        Target target = {sums, NULL, sums_step, done ? sums : NULL, sums_step};
        if (done + count == depth) target = (Target){NULL, output, row_step, target.addend, sums_step};
        Panels panels = pack(space, from(right, done, 0), count, width);
        multiply(from(left, 0, done), panels, target, height, count, width);
    }
}

// `depth` is not 0.
static void add_block(Matrix left, Matrix right, Target totals, long height, long depth, long width) {
    static _Thread_local _Alignas(64) number space[TOTALS_DEPTH * TOTALS_WIDTH];
    long part = even_part(depth, TOTALS_DEPTH);
    for (long done = 0; done < depth; done += part) {
        long count = least(part, depth - done);
        Panels panels = pack(space, from(right, done, 0), count, width);
        multiply(from(left, 0, done), panels, totals, height, count, width);
    }
}

// Into how many parts of at most `limit` to cut the rows, so that the threads get equal shares.
static long row_parts(long height, long limit, long other_tasks, int threads) {
    long parts = most(1, divided_up(height, limit));
    while (parts * other_tasks % threads && parts * other_tasks < 8 * threads && height / parts > PANEL)
        parts++;
    return parts;
}

// output[a group's rows] = left[its rows] @ right[group]
void grouped_matmul(Matrix left, Matrix right, long matrix_step, number *output, long row_step,
                    const int32_t *ends, long groups, long depth, long width, int threads) {
    long block_width = even_part(width, BLOCK_WIDTH), blocks = divided_up(width, block_width);
    long parts = row_parts(ends[groups - 1] / groups, BLOCK_HEIGHT, groups * blocks, threads);
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (long group = 0; group < groups; group++)
        for (long block = 0; block < blocks; block++)
            for (long part = 0; part < parts; part++) {
                long start = group ? ends[group - 1] : 0, column = block * block_width;
                long share = rounded_up(divided_up(ends[group] - start, parts), TILE_ROWS);
                long end = least(ends[group], start + (part + 1) * share);
                Matrix columns = from(right, 0, column);
                columns.data += group * matrix_step;
                for (long row = start + part * share; row < end; row += BLOCK_HEIGHT)
                    multiply_block(from(left, row, 0), columns, output + row * row_step + column, row_step,
                                   least(BLOCK_HEIGHT, end - row), depth, least(block_width, width - column));
            }
}

// totals[group] += left[:, its depths] @ right[its depths]
void add_grouped_matmul(float *totals, Matrix left, Matrix right, const int32_t *ends, long groups,
                        long height, long width, int threads) {
    long width_for_a_thread = width * groups * height / (threads * ROWS_FOR_A_THREAD);
    long block_width = even_part(width, least(TOTALS_WIDTH, most(BLOCK_WIDTH, width_for_a_thread)));
    long blocks = divided_up(width, block_width);
    long parts = row_parts(height, TOTALS_HEIGHT, groups * blocks, threads);
    long share = rounded_up(divided_up(height, parts), PANEL);
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads)
    for (long group = 0; group < groups; group++)
        for (long part = 0; part < parts; part++)
            for (long block = 0; block < blocks; block++) {
                long start = group ? ends[group - 1] : 0;
                long row = part * share, column = block * block_width;
                if (start < ends[group] && row < height)
                    add_block(from(left, row, start), from(right, start, column),
                              adding_to(totals + (group * height + row) * width + column, width),
                              least(share, height - row), ends[group] - start,
                              least(block_width, width - column));
            }
}
