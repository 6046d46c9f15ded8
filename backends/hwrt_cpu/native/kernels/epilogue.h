// What a fused product does to its sums while they are in the cache: bias, residual, then activation.
#pragma once

#include "convert.h"
#include "functions.h"

// `lowering.py` has the same order. Relu is a clamp.
typedef enum {
    NO_ACTIVATION,
    CLAMP,
    LEAKY_RELU,
    GELU,
    TANH_GELU,
    SILU,
    TANH,
    SIGMOID,
    HARD_SIGMOID,
    HARD_SWISH,
} ActivationKind;

typedef struct {
    const float *bias, *residual;  // either may be NULL
    float *out;
    ActivationKind activation;
    float first, second;  // its parameters
} Epilogue;

// For the inputs x, weight, bias and residual. The reals are the activation's parameters.
static Epilogue epilogue_of(Context *context, const Tensor *operands, const Options *options,
                            int64_t activation) {
    const float *bias = optional_floats(context, operands, options, 2);
    const float *residual = optional_floats(context, operands, options, 3);
    return (Epilogue){bias,
                      residual,
                      (float *)operands[options->inputs].data,
                      (ActivationKind)activation,
                      (float)options->reals[0],
                      (float)options->reals[1]};
}

// Sums, and the part of the output that they make. They may lie there already.
typedef struct {
    const float *values;
    int64_t pitch, rows, columns;
    int64_t at, out_pitch;
    int64_t first_bias;
    enum { BY_COLUMN, BY_ROW, BIASED } bias;
} Sums;

#define EACH_OUTPUT(value)                      \
    for (; rows--; out += pitch)                \
        for (int64_t n = 0; n < columns; n++) { \
            const float x = out[n];             \
            out[n] = (value);                   \
        }                                       \
    break

static void activate(const Epilogue *epilogue, float *out, int64_t pitch, int64_t rows, int64_t columns) {
    const float slope = epilogue->first;
    if (pitch == columns) columns *= rows, rows = 1;
    switch (epilogue->activation) {
    case LEAKY_RELU: EACH_OUTPUT(choose(x > 0, x, x * slope));
    case GELU: EACH_OUTPUT(gelu(x));
    case TANH_GELU: EACH_OUTPUT(tanh_gelu(x));
    case SILU: EACH_OUTPUT(sigmoid_times(x, x));
    case TANH: EACH_OUTPUT(hyperbolic_tangent(x));
    case SIGMOID: EACH_OUTPUT(sigmoid_times(x, 1));
    case HARD_SIGMOID: EACH_OUTPUT(clamp(x + 3, 0, 6) / 6);
    case HARD_SWISH: EACH_OUTPUT(x * (clamp(x + 3, 0, 6) / 6));
    default: break;
    }
}

static void finish_sums(const Epilogue *epilogue, Sums sums) {
    const bool clamps = epilogue->activation == CLAMP;
    const vf low = vf_splat(clamps ? epilogue->first : -INFINITY),
             high = vf_splat(clamps ? epilogue->second : INFINITY);
    const float *bias = epilogue->bias && sums.bias != BIASED ? epilogue->bias + sums.first_bias : NULL;
    const float *by_column = sums.bias == BY_COLUMN ? bias : NULL, *residual = epilogue->residual;
    float *out = epilogue->out;
    for (int64_t r = 0; r < sums.rows; r++) {
        const vf of_row = vf_splat(bias && !by_column ? bias[r] : -0.0f);  // Adding -0 changes no bit.
        const int64_t at = sums.at + r * sums.out_pitch;
        for (int64_t n = 0; n < sums.columns; n += LANES) {
            const int64_t left = sums.columns - n;
            vf x = vf_add(vf_load_part(sums.values + r * sums.pitch + n, left, 0),
                          by_column ? vf_load_part(by_column + n, left, 0) : of_row);
            if (residual) x = vf_add(x, vf_load_part(residual + at + n, left, 0));
            vf_store_part(out + at + n, left, vf_min(high, vf_max(low, x)));
        }
    }
    if (epilogue->activation > CLAMP)
        activate(epilogue, out + sums.at, sums.out_pitch, sums.rows, sums.columns);
}
