// Functions of one element, and Cast. A thread takes four neighbours at a time.
//
// Memory bounds all of these, and every thread takes the same branch. So one kernel with a switch is as
// fast as a kernel for each function, and far quicker to compile.
#include "runs.cuh"

enum { FUNCTION, LOW, HIGH };  // options; the limits are those of an integer Clip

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

DEVICE i64 of_integer(const Step &step, i64 x) {
    switch (step.options[FUNCTION]) {
    case NEGATIVE: return 0 - (u64)x;
    case ABS: return x < 0 ? 0 - (u64)x : x;
    case SIGN: return (x > 0) - (x < 0);
    case SQUARE: return (u64)x * x;
    case RELU: return larger(x, 0ll);
    case CLIP: return smaller(larger(x, step.options[LOW]), step.options[HIGH]);
    case INVERT: return step.operands[0].dtype == BOOL ? !x : ~x;
    case LOGICAL_NOT: return !x;
    default: return x;
    }
}

template <class From, class Apply>
DEVICE void map(const Step &step, Apply apply) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    for (i64 i = 4 * thread_index(); i < x.size; i += 4 * thread_count()) {
        const int count = (int)at_most(4, x.size - i);
        Four<From> run;
        load_run(x, i, 1, count, run);
        store_run(out, i, count,
                  Four<decltype(apply(From()))>{
                      {apply(run.at[0]), apply(run.at[1]), apply(run.at[2]), apply(run.at[3])}});
    }
}

KERNEL(unary_floats, 256) {
    const float first = (float)step.parameters[0], second = (float)step.parameters[1];
    map<float>(step, [&](float x) { return of_float((int)step.options[FUNCTION], x, first, second); });
}

KERNEL(unary_integers, 256) {
    map<i64>(step, [&](i64 x) { return of_integer(step, x); });
}

KERNEL(floats_to_integers, 256) {
    const i64 low = lowest(step.operands[1].dtype), high = highest(step.operands[1].dtype);
    map<float>(step, [&](float x) {
        return x != x ? 0 : x >= (float)high ? high : x <= (float)low ? low : (i64)x;
    });
}
