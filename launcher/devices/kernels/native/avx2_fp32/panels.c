// A panel is [depth][PANEL columns].
#include "../panels.h"

enum { FLOATS_IN_CACHE_LINE = 16 };

// Into the second-level cache. The address need not be valid.
INLINE void fetch_for_later(const float *values) { __builtin_prefetch(values, 0, 2); }

// Along the rows, which the processor's prefetcher can follow.
static void pack_rows(Panels panels, Matrix right, long depth, long width) {
    for (long row = 0; row < depth; row++) {
        const float *values = from(right, row, 0).data;
        for (long column = 0; column < width; column += PANEL) {
            uint32_t lanes = first_lanes(width - column);
            __builtin_prefetch(values + column + 8 * right.row_step);
            store_two(panels_from(panels, row, column).data, load(values + column, lanes),
                      load(values + column + LANES, lanes >> LANES));
        }
    }
}

// Two perfect shuffles transpose each 4 x 4 quarter, and then two quarters trade places.
INLINE void transpose(floats rows[LANES]) {
    floats once[LANES], twice[LANES];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        once[2 * i] = _mm256_unpacklo_ps(rows[first], rows[first + 2]);
        once[2 * i + 1] = _mm256_unpackhi_ps(rows[first], rows[first + 2]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        twice[2 * i] = _mm256_unpacklo_ps(once[first], once[first + 2]);
        twice[2 * i + 1] = _mm256_unpackhi_ps(once[first], once[first + 2]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(twice[i], twice[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(twice[i], twice[i + 4], 0x31);
    }
}

// Of the square, `columns` exist, and `rows`.
INLINE void pack_square(float *to, Matrix right, long rows, long columns) {
    floats square[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++) {
        const float *values = from(right, 0, i).data;
        fetch_for_later(values + LANES * right.column_step);
        square[i] = i < columns ? load(values, first_lanes(rows)) : all(0);
    }
    transpose(square);
#pragma GCC unroll 8
    for (int i = 0; i < LANES; i++)
        if (i < rows) _mm256_storeu_ps(to + i * PANEL, square[i]);
}

static void pack_columns(Panels panels, Matrix right, long depth, long width) {
    for (long column = 0; column < rounded_up(width, PANEL); column += LANES)
        for (long row = 0; row < depth; row += LANES) {
            float *to = panels_from(panels, row, column).data + column % PANEL;
            // A whole square needs no masks and no bounds.
            if (depth - row >= LANES && width - column >= LANES)
                pack_square(to, from(right, row, column), LANES, LANES);
            else
                pack_square(to, from(right, row, column), depth - row, width - column);
        }
}

Panels pack(number *space, Matrix right, long depth, long width) {
    Panels panels = {space, depth * PANEL};
    (right.column_step == 1 ? pack_rows : pack_columns)(panels, right, depth, width);
    return panels;
}

// A tile of `rows` (a constant) by PANEL sums, held in registers. `height` of the rows exist.
INLINE void tile(int rows, Matrix left, const float *right, Target to, long height, long depth,
                 uint32_t columns) {
    floats sums[TILE_ROWS][2];
    const float *starts[TILE_ROWS];
    float *output = to.wide ? to.wide : to.narrow;
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = all(0);
        starts[row] = left.data + least(row, height - 1) * left.row_step;
        __builtin_prefetch(output + row * to.row_step + PANEL - 1);
        if (to.addend) __builtin_prefetch(to.addend + row * to.addend_row_step + PANEL - 1);
    }
#pragma GCC unroll 4
    for (long at = 0; at < depth * left.column_step; at += left.column_step, right += PANEL) {
        floats first = _mm256_loadu_ps(right), second = _mm256_loadu_ps(right + LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            floats spread = all(starts[row][at]);
            sums[row][0] = _mm256_fmadd_ps(spread, first, sums[row][0]);
            sums[row][1] = _mm256_fmadd_ps(spread, second, sums[row][1]);
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++, output += to.row_step) {
        if (row >= height) break;
        floats first = sums[row][0], second = sums[row][1];
        if (to.addend) {
            first += load(to.addend, columns);
            second += load(to.addend + LANES, columns >> LANES);
            to.addend += to.addend_row_step;
        }
        store(output, columns, first);
        store(output + LANES, columns >> LANES, second);
    }
}

// At most TILE_ROWS rows, times all panels.
INLINE void multiply_strip(Matrix left, Panels right, Target target, long height, long depth, long width) {
    // Each tile fetches a share of the next strip.
    long fetched = 0, share = left.column_step == 1 ? divided_up(depth, divided_up(width, PANEL)) : 0;
    for (long column = 0; column < width; column += PANEL, right.data += right.panel_step) {
        for (long end = least(depth, fetched + share); fetched < end; fetched += FLOATS_IN_CACHE_LINE)
            for (int row = TILE_ROWS; row < 2 * TILE_ROWS; row++) fetch_for_later(from(left, row, fetched).data);
        Target to = target_from(target, 0, column);
        uint32_t columns = first_lanes(width - column);
        // A whole tile needs no masks and no bounds.
        if (height == TILE_ROWS && width - column >= PANEL)
            tile(TILE_ROWS, left, right.data, to, TILE_ROWS, depth, ~0u);
        else if (height > 4) tile(TILE_ROWS, left, right.data, to, height, depth, columns);
        else if (height > 2) tile(4, left, right.data, to, height, depth, columns);
        else tile(2, left, right.data, to, height, depth, columns);
    }
}

void multiply(Matrix left, Panels right, Target target, long height, long depth, long width) {
    if (!width) return;
    // A strip of columns is copied, because in place its values would evict each other from the cache.
    _Alignas(64) float strip[MOST_DEPTH * LANES];
    for (long row = 0; row < height; row += TILE_ROWS) {
        long count = least(TILE_ROWS, height - row);
        Matrix rows = from(left, row, 0);
        Target to = target_from(target, row, 0);
        if (left.column_step == 1) {
            multiply_strip((Matrix){rows.data, rows.row_step, 1}, right, to, count, depth, width);
            continue;
        }
        mask lanes = first_lanes(height - row);
        for (long at = 0; at < depth; at++) {
            fetch_for_later(from(rows, FLOATS_IN_CACHE_LINE + TILE_ROWS, at).data);
            store_aligned(strip + at * LANES, load(from(rows, 0, at).data, lanes));
        }
        multiply_strip((Matrix){strip, 1, LANES}, right, to, count, depth, width);
    }
}
