// The processor multiplies pairs of neighbours along the depth, so a panel is
// [pair of depths][PANEL columns][2].
#include "../panels.h"

// A left factor, packed or not: where its pairs lie.
typedef struct {
    const number *data;
    long row_step, pair_step;
} Pairs;

// Lanes 0, 16, 1, 17, ... of two vectors of 32-bit values, from `first` on.
INLINE __m512i alternating_32(int first) {
    __m512i lanes = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_add_epi32(lanes, _mm512_set1_epi32(first));
}

// Lanes 0, 32, 1, 33, ... of two vectors of 16-bit values, from `first` on.
INLINE __m512i alternating_16(int first) {
    __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    lanes = _mm512_add_epi32(lanes, _mm512_set1_epi32(first));
    return _mm512_or_si512(lanes, _mm512_slli_epi32(_mm512_add_epi32(lanes, _mm512_set1_epi32(32)), 16));
}

// Along the rows, which the processor's prefetcher can follow.
static void pack_rows(Panels panels, Matrix right, long depth, long width) {
    for (long row = 0; row < depth; row += 2) {
        for (long column = 0; column < width; column += PANEL) {
            const number *values = from(right, row, column).data;
            number *pairs = panels_from(panels, row, column).data;
            uint32_t lanes = first_lanes(width - column);
            __builtin_prefetch(values + 16 * right.row_step);
            __builtin_prefetch(values + 17 * right.row_step);
            __m512i even = _mm512_maskz_loadu_epi16(lanes, values);
            __m512i odd = _mm512_maskz_loadu_epi16(row + 1 < depth ? lanes : 0, values + right.row_step);
            _mm512_storeu_si512(pairs, _mm512_permutex2var_epi16(even, alternating_16(0), odd));
            _mm512_storeu_si512(pairs + 32, _mm512_permutex2var_epi16(even, alternating_16(16), odd));
        }
    }
}

// Four perfect shuffles transpose 16 x 16 pairs.
INLINE void transpose(__m512i rows[LANES]) {
#pragma GCC unroll 4
    for (int shuffle = 0; shuffle < 4; shuffle++) {
        __m512i shuffled[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            shuffled[2 * i] = _mm512_permutex2var_epi32(rows[i], alternating_32(0), rows[i + 8]);
            shuffled[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], alternating_32(8), rows[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) rows[i] = shuffled[i];
    }
}

static void pack_columns(Panels panels, Matrix right, long depth, long width) {
    for (long column = 0; column < rounded_up(width, PANEL); column += LANES) {
        for (long row = 0; row < depth; row += 2 * LANES) {
            __m512i square[LANES];
            uint32_t lanes = first_lanes(depth - row);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) {
                const number *values = from(right, row, column + i).data;
                __builtin_prefetch(values + LANES * right.column_step, 0, 2);
                square[i] = _mm512_maskz_loadu_epi16(column + i < width ? lanes : 0, values);
            }
            transpose(square);
            number *pairs = panels_from(panels, row, column).data + 2 * (column % PANEL);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                if (row + 2 * i < depth) _mm512_storeu_si512(pairs + i * 2 * PANEL, square[i]);
        }
    }
}

Panels pack(number *space, Matrix right, long depth, long width) {
    Panels panels = {space, rounded_up(depth, 2) * PANEL};
    (right.column_step == 1 ? pack_rows : pack_columns)(panels, right, depth, width);
    return panels;
}

typedef uint32_t __attribute__((may_alias, aligned(2))) Pair;

INLINE void add_products(floats sums[2], uint32_t left, const number *right) {
    __m512bh spread = (__m512bh)_mm512_set1_epi32(left);
    sums[0] = _mm512_dpbf16_ps(sums[0], (__m512bh)_mm512_loadu_si512(right), spread);
    sums[1] = _mm512_dpbf16_ps(sums[1], (__m512bh)_mm512_loadu_si512(right + 32), spread);
}

// A tile of `rows` (a constant) by PANEL sums, held in registers. `height` of the rows exist.
INLINE void tile(int rows, Pairs left, const number *right, Target to, long height, long depth,
                 uint32_t columns) {
    floats sums[TILE_ROWS][2];
    const number *starts[TILE_ROWS];
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = all(0);
        starts[row] = left.data + least(row, height - 1) * left.row_step;
        if (to.addend) {
            __builtin_prefetch(to.addend + row * to.addend_row_step);
            __builtin_prefetch(to.addend + row * to.addend_row_step + LANES);
        }
    }
    long at = 0;
    for (long pair = 0; pair < depth / 2; pair++, at += left.pair_step, right += 2 * PANEL) {
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++)
            add_products(sums[row], *(const Pair *)(starts[row] + at), right);
    }
    if (depth % 2) {
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) add_products(sums[row], starts[row][at], right);
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
        if (row >= height) break;
        floats first = sums[row][0], second = sums[row][1];
        if (to.addend) {
            first += _mm512_maskz_loadu_ps(columns, to.addend);
            second += _mm512_maskz_loadu_ps(columns >> LANES, to.addend + LANES);
            to.addend += to.addend_row_step;
        }
        if (to.wide) {
            _mm512_mask_storeu_ps(to.wide, columns, first);
            _mm512_mask_storeu_ps(to.wide + LANES, columns >> LANES, second);
            to.wide += to.row_step;
        } else {
            _mm512_mask_storeu_epi16(to.narrow, columns, (__m512i)_mm512_cvtne2ps_pbh(second, first));
            to.narrow += to.row_step;
        }
    }
}

static void multiply_pairs(Pairs left, Panels right, const Target *target, long first_row,
                           long height, long depth, long width) {
    for (long row = 0; row < height; row += TILE_ROWS, left.data += TILE_ROWS * left.row_step) {
        const number *panel = right.data;
        for (long column = 0; column < width; column += PANEL, panel += right.panel_step) {
            Target to = target_from(*target, first_row + row, column);
            long rows = height - row;
            // A whole tile needs no masks and no bounds.
            if (rows >= TILE_ROWS && width - column >= PANEL)
                tile(TILE_ROWS, left, panel, to, TILE_ROWS, depth, ~0u);
            else if (rows > TILE_ROWS / 2)
                tile(TILE_ROWS, left, panel, to, rows, depth, first_lanes(width - column));
            else
                tile(TILE_ROWS / 2, left, panel, to, rows, depth, first_lanes(width - column));
        }
    }
}

void multiply(Matrix left, Panels right, Target target, long height, long depth, long width) {
    if (left.column_step == 1) {
        multiply_pairs((Pairs){left.data, left.row_step, 2}, right, &target, 0, height, depth, width);
        return;
    }
    enum { ROWS_AT_ONCE = 4 * PANEL };
    static _Thread_local _Alignas(64) number space[MOST_DEPTH * ROWS_AT_ONCE];
    for (long first = 0; first < height; first += ROWS_AT_ONCE) {
        long count = least(ROWS_AT_ONCE, height - first);
        Panels packed = pack(space, transposed(from(left, first, 0)), depth, count);
        for (long row = 0; row < count; row += PANEL) {
            Pairs pairs = {panels_from(packed, 0, row).data, 2, 2 * PANEL};
            multiply_pairs(pairs, right, &target, first + row, least(PANEL, count - row), depth, width);
        }
    }
}
