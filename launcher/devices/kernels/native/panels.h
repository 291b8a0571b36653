// The core of a matmul. The processor multiplies pairs of neighbours along the summed dimension
// (the depth), so a factor is first packed into panels: [pair of depths][PANEL columns][2].
#pragma once

#include "vectors.h"

enum { PANEL = 32, TILE_ROWS = 8 };

// One of the two steps is 1.
typedef struct {
    bf16 *data;
    long row_step, column_step;
} Matrix;

// A left factor, packed or not: where its pairs lie.
typedef struct {
    const bf16 *data;
    long row_step, pair_step;
} Pairs;

typedef struct {
    bf16 *data;
    long panel_step;
} Panels;

// Receives the product plus any addend, in fp32 or else in bf16.
typedef struct {
    float *wide;
    bf16 *narrow;
    long row_step;
    const float *addend;
    long addend_row_step;
} Target;

INLINE Matrix from(Matrix matrix, long row, long column) {
    matrix.data += row * matrix.row_step + column * matrix.column_step;
    return matrix;
}

INLINE Matrix transposed(Matrix matrix) {
    return (Matrix){matrix.data, matrix.column_step, matrix.row_step};
}

// `depth` must be even and `column` a multiple of PANEL.
INLINE Panels panels_from(Panels panels, long depth, long column) {
    panels.data += depth * PANEL + column / PANEL * panels.panel_step;
    return panels;
}

INLINE Target overwriting(float *values, long row_step) {
    return (Target){.wide = values, .row_step = row_step};
}

INLINE Target adding_to(float *values, long row_step) {
    return (Target){values, NULL, row_step, values, row_step};
}

// `space` needs room for the depth rounded up to 2, times the width rounded up to PANEL.
Panels pack(bf16 *space, Matrix right, long depth, long width);
void multiply(Matrix left, Panels right, Target target, long height, long depth, long width);

// The most depth that `multiply` takes when the left factor's column_step is not 1.
enum { MOST_DEPTH = 1024 };
