// What each elementwise brick computes. `x`, or `a` and `b`, are one element of its inputs, and `first` and
// `second` are its parameters. The kernel of the brick `Exp` is `run_Exp`.
#include <stdatomic.h>

#include "elementwise.h"
#include "functions.h"

// Integers wrap around, which C promises of unsigned ones only.
#define WRAP(x) ((uint64_t)(x))

static int64_t integer_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)(WRAP(a) * WRAP(b));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t integer_power(int64_t a, int64_t b) {
    uint64_t result = 1;
    for (uint64_t square = WRAP(a); b > 0; b >>= 1, square *= square) result *= b & 1 ? square : 1;
    return (int64_t)result;
}

// The options of an operation that has no result for some integers, with room for its loops to say so.
typedef struct {
    Options options;
    int64_t lowest;  // of the result's dtype
    atomic_bool *undefined;
} Partial;

static void partial(Context *context, const Tensor *operands, const Options *options,
                    const Operation *operation) {
    const DType dtype = operands[2].dtype;
    atomic_bool undefined = false;
    const Partial with = {*options,
                          dtype == I8    ? INT8_MIN
                          : dtype == I32 ? INT32_MIN
                                         : INT64_MIN,
                          &undefined};
    elementwise(context, operands, &with.options, operation);
    if (undefined) context->fault = (Fault){.kind = UNDEFINED_RESULT};
}

// clang-format off
#define UNUSED __attribute__((unused))
#define PARAMETER(Type, n) (Type)_Generic((Type)0, float: options->reals[n], default: options->integers[n])

#define EACH(In, statement)                                                          \
    for (int64_t i = 0; i < count; i++) {                                            \
        const In x UNUSED = lefts[i], a UNUSED = x, b UNUSED = rights[i];            \
        statement;                                                                   \
    }

#define LOOP_OF(name, In, statements)                                                                   \
    static void name(const void *const *inputs, void *restrict out, int64_t count, const Options *options) { \
        const In *lefts = inputs[0], *rights = inputs[options->inputs - 1];                             \
        const In first UNUSED = PARAMETER(In, 0), second UNUSED = PARAMETER(In, 1);                     \
        statements                                                                                      \
    }

#define LOOP(name, In, Out, value) LOOP_OF(name, In, EACH(In, ((Out *)out)[i] = (Out)(value)))

// `quick` is right for the elements that are `usual`. The others are done again, one by one.
#define MENDED_LOOP(name, usual, quick, thorough)                                    \
    LOOP_OF(name, float,                                                             \
        int32_t unusual = 0;                                                         \
        EACH(float, ((float *)out)[i] = (quick); unusual |= !(usual))                \
        if (unusual) EACH(float, if (!(usual)) ((float *)out)[i] = (thorough)))

#define KERNEL(brick, ...)                                                                      \
    static void run_##brick(Context *context, const Tensor *operands, const Options *options) { \
        elementwise(context, operands, options, &(const Operation){__VA_ARGS__});               \
    }

#define PARTIAL(brick, floats, value, is_undefined)                                             \
    LOOP_OF(brick##_integers, int64_t,                                                          \
        const Partial *with = (const Partial *)options;                                         \
        bool undefined = false;                                                                 \
        EACH(int64_t, ((int64_t *)out)[i] = (int64_t)(value); undefined |= (is_undefined))      \
        if (undefined) *with->undefined = true;)                                                \
    static void run_##brick(Context *context, const Tensor *operands, const Options *options) { \
        partial(context, operands, options, &(const Operation){floats, brick##_integers, .costly = true}); \
    }

#define IN_FLOATS(brick, is_costly, value)                                           \
    LOOP(brick##_floats, float, float, value)                                        \
    KERNEL(brick, brick##_floats, .costly = is_costly)

#define IN_NUMBERS(brick, of_floats, of_integers, ...)                               \
    LOOP(brick##_floats, float, float, of_floats)                                    \
    LOOP(brick##_integers, int64_t, int64_t, of_integers)                            \
    LOOP(brick##_int32s, int32_t, int32_t, of_integers)                              \
    KERNEL(brick, brick##_floats, brick##_integers, .int32s = brick##_int32s, __VA_ARGS__)

#define BY_ONE_FLOAT(name, operator)                                                 \
    LOOP_OF(name, float, for (int64_t i = 0; i < count; i++) ((float *)out)[i] = lefts[i] operator *rights;)

#define ARITHMETIC(brick, operator)                                                  \
    BY_ONE_FLOAT(brick##_by_one, operator)                                           \
    IN_NUMBERS(brick, a operator b, WRAP(a) operator WRAP(b), .by_one_float = brick##_by_one)

#define COMPARISON(brick, value)                                                     \
    LOOP(brick##_floats, float, uint8_t, value)                                      \
    LOOP(brick##_integers, int64_t, uint8_t, value)                                  \
    LOOP(brick##_int32s, int32_t, uint8_t, value)                                    \
    KERNEL(brick, brick##_floats, brick##_integers, .int32s = brick##_int32s, .tests = true)

#define IN_TRUTHS(brick, value)                                                      \
    LOOP(brick##_truths, uint8_t, uint8_t, value)                                    \
    KERNEL(brick, .truths = brick##_truths)

#define IN_BITS(brick, of_integers, of_truths)                                       \
    LOOP(brick##_integers, int64_t, int64_t, of_integers)                            \
    KERNEL(brick, .integers = brick##_integers, .truths = of_truths)

#define CHOICE(name, Type)                                                                              \
    static void name(const void *const *inputs, void *restrict out, int64_t count, const Options *options) { \
        const uint8_t *conditions = inputs[0];                                                          \
        const Type *lefts = inputs[1], *rights = inputs[2];                                             \
        EACH(Type, ((Type *)out)[i] = b ^ ((a ^ b) & -(Type)(conditions[i] != 0)))                      \
    }

enum { CHEAP, COSTLY };

ARITHMETIC(Add, +)
ARITHMETIC(Subtract, -)
ARITHMETIC(Multiply, *)

LOOP(quotients, float, float, a / b)
BY_ONE_FLOAT(quotients_by_one, /)
KERNEL(Divide, quotients, .by_one_float = quotients_by_one)

IN_NUMBERS(Maximum,  larger(a, b),  max(a, b))
IN_NUMBERS(Minimum,  smaller(a, b), min(a, b))
IN_NUMBERS(Negative, -x,            -WRAP(x))
IN_NUMBERS(Abs,      fabsf(x),      x < 0 ? -WRAP(x) : WRAP(x))
IN_NUMBERS(Square,   x * x,         WRAP(x) * WRAP(x))
IN_NUMBERS(Floor,    floorf(x),     x)
IN_NUMBERS(Ceil,     ceilf(x),      x)
IN_NUMBERS(Round,    rintf(x),      x)
IN_NUMBERS(Relu,     at_least(x, 0), max(x, 0))
IN_NUMBERS(Clip,     clamp(x, first, second), min(max(x, first), second))
IN_NUMBERS(Sign,     choose(fabsf(x) > 0, copysignf(1, x), fabsf(x)), (x > 0) - (x < 0))

IN_FLOATS(Reciprocal,  CHEAP,  1 / x)
IN_FLOATS(LeakyRelu,   CHEAP,  choose(x > 0, x, x * first))
IN_FLOATS(Hardsigmoid, CHEAP,  clamp(x + 3, 0, 6) / 6)
IN_FLOATS(Hardswish,   CHEAP,  x * (clamp(x + 3, 0, 6) / 6))
IN_FLOATS(Sqrt,        CHEAP,  sqrtf(x))
IN_FLOATS(Rsqrt,       CHEAP,  1 / sqrtf(x))
IN_FLOATS(Exp,         COSTLY, exponential(x))
IN_FLOATS(Log,         COSTLY, logarithm(x))
IN_FLOATS(Tanh,        COSTLY, hyperbolic_tangent(x))
IN_FLOATS(Erf,         COSTLY, error_function(x))
IN_FLOATS(Sigmoid,     COSTLY, sigmoid_times(x, 1))
IN_FLOATS(Silu,        COSTLY, sigmoid_times(x, x))
IN_FLOATS(Softplus,    COSTLY, softplus(x))
IN_FLOATS(Elu,         COSTLY, choose(x > 0, x, first * exponential_less_one(clamp(x, -20, 0))))

LOOP(exact_gelus, float, float, gelu(x))
LOOP(tanh_gelus, float, float, tanh_gelu(x))
KERNEL(Gelu, options->integers[0] ? tanh_gelus : exact_gelus, .costly = true)

MENDED_LOOP(sines, fabsf(x) <= WIDEST_ANGLE, wave(x, 0), sinf(x))
KERNEL(Sin, sines, .costly = true)

MENDED_LOOP(cosines, fabsf(x) <= WIDEST_ANGLE, wave(x, 0.5f), cosf(x))
KERNEL(Cos, cosines, .costly = true)

MENDED_LOOP(float_powers, fabsf(a) + fabsf(b) < INFINITY, finite_power(a, b), powf(a, b))
PARTIAL(Power, float_powers, integer_power(a, b), b < 0)

LOOP(floor_quotients, float, float, floor_quotient(a, b))
PARTIAL(FloorDivide, floor_quotients, integer_quotient(a, b), b == 0 || (b == -1 && a == with->lowest))

MENDED_LOOP(float_remainders, (fabsf(a) < WIDEST_QUOTIENT * fabsf(b)) & (fabsf(b) < INFINITY),
            near_remainder(a, b), any_remainder(a, b))
PARTIAL(Remainder, float_remainders, WRAP(a) - WRAP(integer_quotient(a, b)) * WRAP(b), b == 0)

COMPARISON(Equal,        a == b)
COMPARISON(NotEqual,     a != b)
COMPARISON(Less,         a < b)
COMPARISON(LessEqual,    a <= b)
COMPARISON(Greater,      a > b)
COMPARISON(GreaterEqual, a >= b)

IN_TRUTHS(LogicalAnd, (a != 0) & (b != 0))
IN_TRUTHS(LogicalOr,  (a | b) != 0)
IN_TRUTHS(LogicalNot, x == 0)

IN_BITS(BitwiseAnd, a & b, LogicalAnd_truths)
IN_BITS(BitwiseOr,  a | b, LogicalOr_truths)
IN_BITS(BitwiseXor, a ^ b, NULL)
IN_BITS(Invert,     ~x,    LogicalNot_truths)

CHOICE(narrow_choices, uint32_t)
CHOICE(wide_choices, uint64_t)
KERNEL(Where, narrow_choices, wide_choices, .int32s = narrow_choices, .chooses = true)
// clang-format on
