// The operands of Linear, QkvProjection and GatedLinear, with the norm before and the residual after.
//
// The weights are (outputs, depth) in one dtype, and the depth is a multiple of 32.
#pragma once

#include "prelude.cuh"

enum { X, X_SCALES, NORM, RESIDUAL, WEIGHTS, OUTPUTS = WEIGHTS + 3 };  // operands
enum { GATED, MOST_ROWS };                                             // options

// The outputs of all the weights are cut into strips, and numbered through.
struct Strip {
    Tensor first, second;  // the weight twice, or the gate and the up weight
    Tensor out, residual;
    i64 column, width;  // where the strip starts, and the width of `out`
    bool gated;
};

// Past the last strip, `column` is at or beyond `width`.
DEVICE Strip find_strip(const Step &step, i64 index, int columns) {
    const bool gated = step.options[GATED];
    int which = 0;
    for (; !gated && which < 2 && step.operands[WEIGHTS + which + 1].dtype != ABSENT; which++) {
        const i64 strips = ceil_div(step.operands[WEIGHTS + which].shape[0], columns);
        if (index < strips) break;
        index -= strips;
    }
    const Tensor weight = operand(step, WEIGHTS + which);
    return {weight,
            operand(step, WEIGHTS + which + gated),
            operand(step, OUTPUTS + which),
            operand(step, RESIDUAL),
            index * columns,
            weight.rows,
            gated};
}

DEVICE void emit(const Strip &strip, i64 row, i64 column, float value) {
    if (column >= strip.width) return;
    const i64 at = row * strip.width + column;
    strip.out.floats()[at] = strip.residual.dtype == ABSENT ? value : value + strip.residual.floats()[at];
}
