// Functions of two elements, and Where, with broadcasting. The walk has each input's strides, and a thread
// takes one of its runs at a time. As in `unary.cu`, a switch picks the function.
#include "runs.cuh"
#include "walks.cuh"

// options[0], in the order of `elementwise.py`.
enum Function {
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    FLOOR_DIVIDE,
    REMAINDER,
    POWER,
    MAXIMUM,
    MINIMUM,
    EQUAL,
    NOT_EQUAL,
    LESS,
    LESS_EQUAL,
    GREATER,
    GREATER_EQUAL,
    LOGICAL_AND,
    LOGICAL_OR,
    BITWISE_AND,
    BITWISE_OR,
    BITWISE_XOR
};

// The functions that are written alike for floats and for integers.
template <class T>
DEVICE T compare(int function, T a, T b) {
    switch (function) {
    case MAXIMUM: return larger(a, b);
    case MINIMUM: return smaller(a, b);
    case EQUAL: return a == b;
    case NOT_EQUAL: return a != b;
    case LESS: return a < b;
    case LESS_EQUAL: return a <= b;
    case GREATER: return a > b;
    case GREATER_EQUAL: return a >= b;
    case LOGICAL_AND: return a != 0 && b != 0;
    default: return a != 0 || b != 0;
    }
}

// Whether a division that was cut towards zero, and left `rest`, ended above its floor.
template <class T>
DEVICE bool above_floor(T rest, T divisor) {
    return rest != 0 && (rest < 0) != (divisor < 0);
}

// The costly functions are calls, so that their code is there once rather than for each value of a run.
static __device__ __noinline__ float costly(int function, float a, float b) {
    if (function == POWER) return powf(a, b);
    const float rest = fmodf(a, b);
    if (function == REMAINDER) return above_floor(rest, b) ? rest + b : rest;
    return b == 0 ? a / b : rintf((a - rest) / b) - above_floor(rest, b);
}

static __device__ __noinline__ i64 costly(int function, i64 a, i64 b) {
    if (function == POWER) {
        u64 power = 1;
        for (u64 square = a; b > 0; b >>= 1, square *= square) power *= b & 1 ? square : 1;
        return power;
    }
    if (b == 0 || b == -1) return function == REMAINDER ? 0 : (u64)a * b;  // The lowest over -1 wraps around.
    const i64 quotient = a / b, rest = a - quotient * b;
    if (function == REMAINDER) return above_floor(rest, b) ? rest + b : rest;
    return quotient - above_floor(rest, b);
}

DEVICE float apply(int function, float a, float b) {
    switch (function) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    default: return function < MAXIMUM ? costly(function, a, b) : compare(function, a, b);
    }
}

DEVICE i64 apply(int function, i64 a, i64 b) {
    switch (function) {
    case ADD: return (u64)a + b;
    case SUBTRACT: return (u64)a - b;
    case MULTIPLY: return (u64)a * b;
    case BITWISE_AND: return a & b;
    case BITWISE_OR: return a | b;
    case BITWISE_XOR: return a ^ b;
    default: return function < MAXIMUM ? costly(function, a, b) : compare(function, a, b);
    }
}

DEVICE bool is_undefined(int function, int dtype, float a, float b) { return false; }

DEVICE bool is_undefined(int function, int dtype, i64 a, i64 b) {
    if (function == FLOOR_DIVIDE) return b == 0 || (b == -1 && a == lowest(dtype));
    return function == REMAINDER ? b == 0 : function == POWER && b < 0;
}

// With three inputs, the last is Where's condition.
template <class T, int inputs>
DEVICE void combine(const Step &step) {
    const Tensor out = operand(step, inputs),
                 tensors[3] = {operand(step, 0), operand(step, 1), operand(step, 2)};
    const Walk &walk = step.walk;
    for (i64 i = walk.run * thread_index(); i < out.size; i += walk.run * thread_count()) {
        const int count = (int)at_most(walk.run, out.size - i);
        i64 offsets[inputs];
        locate(walk, i, offsets, 0, walk.rank);
        const auto read = [&](int n, auto &run) {
            load_run(tensors[n], offsets[n], walk.strides[n][walk.rank - 1], count, run);
        };
        Four<T> a, b;
        read(0, a), read(1, b);
        if constexpr (inputs == 3) {
            Four<float> condition;
            read(2, condition);
#pragma unroll
            for (int n = 0; n < 4; n++) a.at[n] = condition.at[n] != 0 ? a.at[n] : b.at[n];
        } else {
#pragma unroll
            for (int n = 0; n < 4; n++)
                if (n < count) {
                    if (is_undefined((int)step.options[0], out.dtype, a.at[n], b.at[n]))
                        report_undefined(step);
                    a.at[n] = apply((int)step.options[0], a.at[n], b.at[n]);
                }
        }
        store_run(out, i, count, a);
    }
}

KERNEL(binary_floats, 256) { combine<float, 2>(step); }
KERNEL(binary_integers, 256) { combine<i64, 2>(step); }
KERNEL(where_floats, 256) { combine<float, 3>(step); }
KERNEL(where_integers, 256) { combine<i64, 3>(step); }
