// The product of an activated gate and an up projection, for dense layers and experts.
#pragma once

#include "functions.h"
#include "projection.h"

// `lowering.py` has the same order.
typedef enum { SILU_GATE, GELU_GATE, TANH_GELU_GATE, CLIPPED_SWIGLU_GATE } GateKind;

typedef struct {
    GateKind kind;
    float limit;
} Gating;

// The node's integer is the activation, and its real the limit.
static Gating gating_of(const Options *options) {
    return (Gating){(GateKind)options->integers[0], (float)options->reals[0]};
}

// `count` is in whole vectors.
static void gate_row(Gating gating, float *restrict gates, const float *restrict ups, int64_t count) {
    switch (gating.kind) {
    case SILU_GATE:
        for (int64_t n = 0; n < count; n += LANES)
            vf_store(gates + n, vf_mul(vf_silu(vf_load(gates + n)), vf_load(ups + n)));
        break;
    case GELU_GATE:
        for (int64_t n = 0; n < count; n++) gates[n] = gelu(gates[n]) * ups[n];
        break;
    case TANH_GELU_GATE:
        for (int64_t n = 0; n < count; n++) gates[n] = tanh_gelu(gates[n]) * ups[n];
        break;
    case CLIPPED_SWIGLU_GATE:
        for (int64_t n = 0; n < count; n++) {
            const float gate = at_most(gates[n], gating.limit);
            gates[n] = sigmoid_times(1.702f * gate, gate) * (clamp(ups[n], -gating.limit, gating.limit) + 1);
        }
    }
}

// Like `project_strip`, for a projection whose weights are the gate and then the up projection.
static void project_gated_strip(const Projection *job, Gating gating, const Band *band, int64_t first,
                                int64_t columns, int thread, Products *to) {
    Products up;
    project_strip(job, 0, band, first, columns, thread, to);
    project_strip(job, 1, band, first, columns, thread, &up);
    for (int64_t r = 0; r < band->rows; r++)
        gate_row(gating, to->values[r], up.values[r], round_up(columns, LANES));
}
