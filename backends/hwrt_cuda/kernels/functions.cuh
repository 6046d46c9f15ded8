// The functions of one float, for `unary.cu`, `chain.cu` and the gates of projections.
#pragma once

#include "prelude.cuh"

// In the order of `elementwise.py`.
enum Function {
    CAST,
    NEGATIVE,
    ABS,
    SIGN,
    SQUARE,
    FLOOR,
    CEIL,
    ROUND,
    RELU,
    CLIP,
    INVERT,
    LOGICAL_NOT,
    RECIPROCAL,
    SQRT,
    RSQRT,
    EXP,
    LOG,
    TANH,
    ERF,
    SIN,
    COS,
    LEAKY_RELU,
    SIGMOID,
    SILU,
    SOFTPLUS,
    ELU,
    HARDSIGMOID,
    HARDSWISH,
    GELU,
    GELU_TANH
};

DEVICE float hard_gate(float x) { return smaller(larger(x + 3, 0.0f), 6.0f) / 6; }

// The parameters are Clip's limits, LeakyRelu's slope or Elu's alpha.
DEVICE float of_float(int function, float x, float first, float second) {
    switch (function) {
    case NEGATIVE: return -x;
    case ABS: return fabsf(x);
    case SIGN: return x > 0 ? 1 : x < 0 ? -1 : x;
    case SQUARE: return x * x;
    case FLOOR: return floorf(x);
    case CEIL: return ceilf(x);
    case ROUND: return rintf(x);
    case RELU: return larger(x, 0.0f);
    case CLIP: return smaller(larger(x, first), second);
    case LOGICAL_NOT: return x == 0;
    case RECIPROCAL: return 1 / x;
    case SQRT: return sqrtf(x);
    case RSQRT: return 1 / sqrtf(x);
    case EXP: return expf(x);
    case LOG: return logf(x);
    case TANH: return tanhf(x);
    case ERF: return erff(x);
    case SIN: return sinf(x);
    case COS: return cosf(x);
    case LEAKY_RELU: return x > 0 ? x : x * first;
    case SIGMOID: return 1 / (1 + expf(-x));
    case SILU: return sigmoid_weighted(x);
    case SOFTPLUS: return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    case ELU: return x > 0 ? x : first * expm1f(x);
    case HARDSIGMOID: return hard_gate(x);
    case HARDSWISH: return x * hard_gate(x);
    case GELU: return x * (erfcf(x * -0.70710678f) / 2);
    case GELU_TANH: return x / (1 + expf(-1.5957691f * (x + 0.044715f * x * x * x)));
    default: return x;
    }
}
