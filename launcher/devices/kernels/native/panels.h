// The core of a matmul, which each build's panels.c implements. The right factor is first packed
// into panels of PANEL columns, each in the order of the summed dimension (the depth).
#pragma once

#include "vectors.h"

enum { PANEL = 2 * LANES };

// One of the two steps is 1.
typedef struct {
    number *data;
    long row_step, column_step;
} Matrix;

typedef struct {
    number *data;
    long panel_step;
} Panels;

// Receives the product plus any addend, in fp32 or else as numbers.
typedef struct {
    float *wide;
    number *narrow;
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

INLINE Target target_from(Target target, long row, long column) {
    if (target.wide) target.wide += row * target.row_step + column;
    else target.narrow += row * target.row_step + column;
    if (target.addend) target.addend += row * target.addend_row_step + column;
    return target;
}

// `space` needs room for the depth (in bf16, rounded up to 2), times the width rounded up to PANEL.
Panels pack(number *space, Matrix right, long depth, long width);
void multiply(Matrix left, Panels right, Target target, long height, long depth, long width);

// The most depth that `multiply` takes when the left factor's column_step is not 1.
enum { MOST_DEPTH = 1024 };
