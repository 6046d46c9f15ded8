// The operands of Linear, QkvProjection and GatedLinear, with the norm before and the residual after.
//
// The weights are (outputs, depth) in one dtype, and the depth is a multiple of 32.
//
// The experts' products are the same, with a stack of weights and a row of output for each route, which is
// one slot of one row. Few rows come with the EXPERTS of their routes, and many with BANDS.
#pragma once

#include "functions.cuh"

enum { X, X_SCALES, NORM, RESIDUAL, WEIGHTS, OUTPUTS = WEIGHTS + 3, BIASES = OUTPUTS + 3 };  // operands
enum { EXPERTS = BIASES + 3, GATES, BANDS };
enum { GATED, MOST_ROWS, ROUTES_A_ROW };  // options; the last is how many routes share a row of X
enum { NORM_EPS, GATE_LIMIT };            // parameters
enum { UNGATED, SILU_GATE, GELU_GATE, GELU_TANH_GATE, SWIGLU_OAI };  // what GATED may be

// The output of a gated product, from its two sums.
DEVICE float gated_output(const Step &step, float gate, float up) {
    const int activation = (int)step.options[GATED];
    if (activation == SILU_GATE) return sigmoid_weighted(gate) * up;
    if (activation == GELU_GATE) return of_float(GELU, gate, 0, 0) * up;
    if (activation == GELU_TANH_GATE) return of_float(GELU_TANH, gate, 0, 0) * up;
    const float limit = (float)step.parameters[GATE_LIMIT], clipped = smaller(gate, limit);
    return clipped / (1 + expf(-1.702f * clipped)) * (of_float(CLIP, up, -limit, limit) + 1);
}

// X_SCALES has a row of scales. For weights with minima, a second row has the sum of each block's values.
DEVICE float *block_sums(const Tensor &scales) { return scales.floats() + scales.last(); }

// Routes that chose one expert, or none. A band may be empty.
enum { BAND_ROWS = 64 };
struct Band {
    int expert, count;
    u32 routes[BAND_ROWS];
};

// An id out of range is the program's fault, and counts as none.
DEVICE i64 expert_of(const Step &step, const Tensor &experts, i64 route, i64 count) {
    const i64 expert = load_integer(experts, route);
    return expert != NO_EXPERT && in_range(step, expert, count) ? expert : (i64)NO_EXPERT;
}

// The outputs of all the weights are cut into strips, and numbered through.
struct Strip {
    Tensor first, second;  // the weight twice, or the gate and the up weight
    Tensor out, residual;
    i64 column, width;  // where the strip starts, and the width of `out`
    int which;          // the number of the first weight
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
            weight.dim(weight.rank - 2),
            which,
            gated};
}

// The bias of one column of the strip's weight, or with `up` of its up weight. It may be absent, and so zero.
DEVICE float bias_of(const Step &step, const Strip &strip, bool up, i64 expert, i64 column) {
    if (step.operands[BIASES].dtype == ABSENT || expert == NO_EXPERT || column >= strip.width) return 0;
    const Tensor bias = operand(step, BIASES + strip.which + up);
    const i64 at = expert * strip.width + column;
    // A bias is never in blocks, and the call that `load` has for those would cost the products registers.
    return bias.dtype == F32 ? bias.floats()[at] : widen(bias.dtype, ((const u16 *)bias.data)[at]);
}

DEVICE void emit(const Strip &strip, i64 row, i64 column, float value) {
    if (column >= strip.width) return;
    const i64 at = row * strip.width + column;
    strip.out.floats()[at] = strip.residual.dtype == ABSENT ? value : value + strip.residual.floats()[at];
}
