// What one step of a recurrent layer makes of its sums.
#pragma once

#include "../kernel.h"
#include "functions.h"

// In the order of `hwrt.bricks.RNN_ACTIVATIONS`.
typedef enum {
    GATE_SIGMOID,
    GATE_TANH,
    GATE_RELU,
    GATE_SOFTSIGN,
    GATE_SOFTPLUS,
    GATE_AFFINE,
    GATE_LEAKY_RELU,
    GATE_THRESHOLDED_RELU,
    GATE_SCALED_TANH,
    GATE_HARD_SIGMOID,
    GATE_ELU,
} GateFunctionKind;

typedef struct {
    GateFunctionKind kind;
    float alpha, beta;
} GateFunction;

// From the three integers that `activation_codes` gives for it.
static inline GateFunction gate_function(const int64_t *code) {
    return (GateFunction){(GateFunctionKind)code[0], float_of((uint32_t)code[1]),
                          float_of((uint32_t)code[2])};
}

#define MAP_UNITS(value)              \
    for (int i = 0; i < LANES; i++) { \
        const float x = values[i];    \
        values[i] = (value);          \
    }                                 \
    break

static void apply_rare_function(GateFunction function, float *values) {
    const float alpha = function.alpha, beta = function.beta;
    switch (function.kind) {
    case GATE_RELU: MAP_UNITS(at_least(x, 0));
    case GATE_AFFINE: MAP_UNITS(x * alpha + beta);
    case GATE_LEAKY_RELU: MAP_UNITS(choose(x > 0, x, x * alpha));
    case GATE_THRESHOLDED_RELU: MAP_UNITS(choose(x > alpha, x, 0));
    case GATE_SCALED_TANH: MAP_UNITS(alpha * hyperbolic_tangent(x * beta));
    case GATE_HARD_SIGMOID: MAP_UNITS(clamp(x * alpha + beta, 0, 1));
    case GATE_ELU: MAP_UNITS(choose(x > 0, x, alpha * exponential_less_one(clamp(x, -87, 0))));
    case GATE_SOFTSIGN: MAP_UNITS(x / (1 + fabsf(x)));
    default: MAP_UNITS(softplus(x));
    }
}

// e^x - 1, for x cut to [-88, 87]. NaN stays NaN.
INLINE vf vf_exp_less_one(vf x) {
    x = vf_min(vf_splat(87.0f), vf_max(vf_splat(-88.0f), x));
    const vf rounded = vf_fma(x, vf_splat(1.44269504f), vf_splat(ROUNDER));
    const vf n = vf_sub(rounded, vf_splat(ROUNDER)), power = vf_power_of_two(rounded);
    const vf r = vf_fma(n, vf_splat(2.12194440e-4f), vf_fma(n, vf_splat(-0.693359375f), x));
    const vf square = vf_mul(r, r);
    const vf low = vf_fma(r, vf_splat(1.0f / 6), vf_splat(0.5f));
    const vf middle = vf_fma(r, vf_splat(1.0f / 120), vf_splat(1.0f / 24));
    const vf high = vf_fma(r, vf_splat(1.0f / 5040), vf_splat(1.0f / 720));
    const vf grown = vf_fma(square, vf_fma(square, vf_fma(square, high, middle), low), r);
    return vf_fma(power, grown, vf_sub(power, vf_splat(1)));
}

// The usual functions stay in registers, so that the gates of a step overlap.
INLINE vf activated(GateFunction function, float clip, vf x) {
    if (clip) x = vf_min(vf_splat(clip), vf_max(vf_splat(-clip), x));
    if (function.kind == GATE_SIGMOID)
        return vf_div(vf_splat(1), vf_add(vf_splat(2), vf_exp_less_one(vf_sub(vf_splat(0), x))));
    if (function.kind == GATE_TANH) {
        const vf grown = vf_exp_less_one(vf_add(x, x));
        return vf_div(grown, vf_add(grown, vf_splat(2)));
    }
    float values[LANES];
    vf_store(values, x);
    apply_rare_function(function, values);
    return vf_load(values);
}

// One sequence's units from `first` up to `end`, in one step.
typedef struct {
    int64_t first, end, hidden;
    const float *given, *sums;  // the products with the weight and with the recurrence
    const float *h;
    float *next_h, *c, *kept, *out;
} Units;

// The states' rows are whole vectors, and each share starts at one. A gate may end within a vector.
INLINE vf gate_at(const Units *units, const float *row, int gate, int64_t unit) {
    return vf_load_part(row + gate * units->hidden + unit, units->end - unit, 0);
}

INLINE vf total_at(const Units *units, int gate, int64_t unit) {
    return vf_add(gate_at(units, units->given, gate, unit), gate_at(units, units->sums, gate, unit));
}

INLINE void store_output(const Units *units, int64_t unit, vf h) {
    vf_store(units->next_h + unit, h);
    vf_store_part(units->out + unit, units->end - unit, h);
}

// Two passes, since the chain of both would be too long for the next vector to start meanwhile.
INLINE void lstm_units(const Units *units, const GateFunction *functions, float clip, const float *peepholes,
                       bool input_forget) {
    for (int64_t unit = units->first; unit < units->end; unit += LANES) {
        const vf c = vf_load(units->c + unit);
        vf taken = total_at(units, 0, unit), kept = total_at(units, 2, unit);
        if (peepholes) {
            taken = vf_fma(gate_at(units, peepholes, 0, unit), c, taken);
            kept = vf_fma(gate_at(units, peepholes, 2, unit), c, kept);
        }
        taken = activated(functions[0], clip, taken);
        kept = input_forget ? vf_sub(vf_splat(1), taken) : activated(functions[0], clip, kept);
        const vf new = activated(functions[1], clip, total_at(units, 3, unit));
        vf_store(units->c + unit, vf_fma(taken, new, vf_mul(kept, c)));
    }
    for (int64_t unit = units->first; unit < units->end; unit += LANES) {
        const vf c = vf_load(units->c + unit);
        vf shown = total_at(units, 1, unit);
        if (peepholes) shown = vf_fma(gate_at(units, peepholes, 1, unit), c, shown);
        store_output(units, unit,
                     vf_mul(activated(functions[0], clip, shown), activated(functions[2], 0, c)));
    }
}

// The first pass leaves in `c` what the reset gate lets through. `bias` is the recurrence's, or NULL.
INLINE void gru_units(const Units *units, const GateFunction *functions, float clip, const float *bias,
                      bool resets_first, bool is_second_half) {
    for (int64_t unit = units->first; !is_second_half && unit < units->end; unit += LANES) {
        vf past = resets_first ? vf_load(units->h + unit) : gate_at(units, units->sums, 2, unit);
        if (bias && !resets_first) past = vf_add(past, gate_at(units, bias, 2, unit));
        vf_store(units->c + unit, vf_mul(past, activated(functions[0], clip, total_at(units, 1, unit))));
        vf_store(units->kept + unit, activated(functions[0], clip, total_at(units, 0, unit)));
    }
    for (int64_t unit = units->first; is_second_half == resets_first && unit < units->end; unit += LANES) {
        const vf past = resets_first ? gate_at(units, units->sums, 2, unit) : vf_load(units->c + unit);
        const vf new = activated(functions[1], clip, vf_add(gate_at(units, units->given, 2, unit), past));
        const vf kept = vf_load(units->kept + unit);
        store_output(units, unit,
                     vf_fma(vf_sub(vf_splat(1), kept), new, vf_mul(kept, vf_load(units->h + unit))));
    }
}
