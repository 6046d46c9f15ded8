// The elementary functions of one float, to a few units in the last place over the whole range.
//
// They call nothing and have no branches but choices between values, so the compiler vectorises a loop
// over them for each instruction set, and its scalar tail gives the same bits.
#pragma once

#include <float.h>

#include "../vector/vector.h"

#define FUNCTION static inline __attribute__((always_inline))

// The terms go from the highest power down.
#define POLYNOMIAL(x, ...) \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// The even and the odd powers are two chains, each half as long to wait for. It needs two terms or more.
FUNCTION float horner(float x, const float *terms, int count) {
    float chains[2] = {terms[0], terms[1]};
    _Pragma("GCC unroll 16") for (int i = 2; i < count; i++) chains[i % 2] =
        fused(chains[i % 2], x * x, terms[i]);
    return fused(chains[count % 2], x, chains[1 - count % 2]);
}

// A choice by bits. Given `?:`, the compiler copies all that follows into both branches.
FUNCTION float choose(bool condition, float a, float b) {
    const uint32_t mask = -(uint32_t)condition;
    return float_of((bits_of(a) & mask) | (bits_of(b) & ~mask));
}

// All of these keep a NaN in `x`.
FUNCTION float at_least(float x, float low) { return choose(x < low, low, x); }
FUNCTION float at_most(float x, float high) { return choose(x > high, high, x); }
FUNCTION float clamp(float x, float low, float high) { return at_most(at_least(x, low), high); }

// NaN if either is.
FUNCTION float larger(float a, float b) { return (a > b) | isnan(a) ? a : b; }
FUNCTION float smaller(float a, float b) { return (a < b) | isnan(a) ? a : b; }

// x = n ln 2 + r, with |r| <= ln(2) / 2.
typedef struct {
    int32_t n;
    float r;
} Octaves;

FUNCTION Octaves in_octaves(float x) {
    const float rounded = fused(x, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
    return (Octaves){(int32_t)(bits_of(rounded) - bits_of(ROUNDER)),
                     fused(n, 2.12194440e-4f, fused(n, -0.693359375f, x))};
}

FUNCTION float two_to_the(int32_t n) { return float_of(((uint32_t)n + 127) << 23); }

// e^r - 1.
FUNCTION float growth(float r) {
    return fused(r * r, POLYNOMIAL(r, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f), r);
}

// 2^n comes in two factors, so that the result overflows and fades to zero only where it should.
FUNCTION float from_octaves(Octaves x) {
    return (growth(x.r) + 1) * two_to_the(x.n >> 1) * two_to_the(x.n - (x.n >> 1));
}

FUNCTION float exponential(float x) { return from_octaves(in_octaves(clamp(x, -105, 90))); }

// e^x - 1, for x in [-87, 87].
FUNCTION float exponential_less_one(float x) {
    const Octaves parts = in_octaves(x);
    return fused(two_to_the(parts.n), growth(parts.r), two_to_the(parts.n) - 1);
}

FUNCTION float sigmoid_times(float x, float factor) { return factor / (1 + exponential(-x)); }

FUNCTION float hyperbolic_tangent(float x) {
    const float grown = exponential_less_one(at_most(2 * fabsf(x), 20));
    return copysignf(grown / (grown + 2), x);
}

// x = 2^exponent * fraction, with the fraction in [√½, √2). For a finite x above zero.
typedef struct {
    float exponent, fraction;
} Binade;

FUNCTION Binade binade_of(float x) {
    const bool subnormal = x < FLT_MIN;
    const uint32_t least = bits_of(0.70710678f), bits = bits_of(x * choose(subnormal, 0x1p23f, 1)) - least;
    return (Binade){(float)((int32_t)bits >> 23) - choose(subnormal, 23, 0),
                    float_of((bits & 0x7FFFFF) + least)};
}

// ln(1 + x) = 2 atanh(x / (2 + x)), for x in [-0.3, 1].
FUNCTION float log_of_one_plus(float x) {
    const float twice = x / fused(x, 0.5f, 1), square = twice * twice / 4;
    return fused(twice * square,
                 POLYNOMIAL(square, 1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7, 1.0f / 5, 1.0f / 3), twice);
}

FUNCTION float logarithm(float x) {
    const Binade parts = binade_of(x);
    const float result = fused(parts.exponent, 0.693147181f, log_of_one_plus(parts.fraction - 1));
    return choose(x > 0, choose(x < INFINITY, result, x), choose(x == 0, -INFINITY, NAN));
}

FUNCTION float softplus(float x) { return at_least(x, 0) + log_of_one_plus(exponential(-fabsf(x))); }

// For finite operands. Any error in b ln(a) is the result's relative error, so that is taken in doubles.
FUNCTION float finite_power(float a, float b) {
    const Binade parts = binade_of(fabsf(a));
    const double s = (parts.fraction - 1.0) / (parts.fraction + 1.0), q = s * s;
    const double atanh =
        s *
        (1 + q * (1.0 / 3 + q * (0.2 + q * POLYNOMIAL((float)q, 1.0f / 13, 1.0f / 11, 1.0f / 9, 1.0f / 7))));
    const double octaves = b * (parts.exponent + atanh * 2.8853900817779268);
    const float rounded = clamp((float)octaves, -160, 160) + ROUNDER;
    const float rest = clamp((float)(octaves - (rounded - ROUNDER)), -1, 1) * 0.693147181f;
    const float size = from_octaves((Octaves){(int32_t)(bits_of(rounded) - bits_of(ROUNDER)), rest});
    const float result = choose((a == 0) & (b != 0), choose(b > 0, 0, INFINITY), size);
    const bool whole = rintf(b) == b, odd = whole & (rintf(b / 2) != b / 2);
    return choose((a < 0) & !whole, NAN, copysignf(result, choose(odd, a, 1)));
}

// ln(erfc(z)) for z in [0, 6]. The polynomial is a minimax fit, weighted by its effect on erf.
FUNCTION float log_of_erfc(float z) {
    return z * POLYNOMIAL(z, -3.16199078e-07f, 8.17282853e-06f, -8.73181707e-05f, 0.000487784477f,
                          -0.00135652814f, -0.000178192146f, 0.0193405449f, -0.102825738f, -0.636614978f,
                          -1.12837923f);
}

FUNCTION float error_function(float x) {
    return copysignf(exponential_less_one(log_of_erfc(at_most(fabsf(x), 6))), x);
}

FUNCTION float gelu(float x) {
    const float z = fabsf(x) * 0.707106781f;
    const Octaves parts = in_octaves(log_of_erfc(z));
    const float tail = choose(z < 6, fused(growth(parts.r), 0.5f, 0.5f) * two_to_the(parts.n), 0);
    return x * choose(x < 0, tail, 1 - tail);
}

FUNCTION float tanh_gelu(float x) { return sigmoid_times(x * fused(x * x, 0.0713548163f, 1.59576912f), x); }

#define WIDEST_ANGLE 0x1p17f

// sin(x + phase π), for |x| up to WIDEST_ANGLE. Whole half turns come off in doubles, with π in two parts.
FUNCTION float wave(float x, float phase) {
    const float rounded = fused(x, 0.318309886f, phase) + ROUNDER;
    const double turns = rounded - ROUNDER - phase;
    const float r = (float)(x - turns * 0x1.921FB544p1 - turns * 0x1.0B4611A626331p-33), q = r * r;
    const float sine = r * POLYNOMIAL(q, 1.0f / 6227020800.0f, -1.0f / 39916800, 1.0f / 362880, -1.0f / 5040,
                                      1.0f / 120, -1.0f / 6, 1);
    return float_of(bits_of(clamp(sine, -1, 1)) ^ bits_of(rounded) << 31);
}

// Doubles give the floor of two floats' quotient, and what it leaves, exactly while it is below this.
#define WIDEST_QUOTIENT 0x1p28f

FUNCTION float floor_quotient(float a, float b) {
    const float quotient = (float)floor((double)a / b);
    return choose((fabsf(a) == INFINITY) & (b != 0), NAN,
                  choose((fabsf(b) == INFINITY) & (a * b < 0), -1, quotient));
}

FUNCTION float near_remainder(float a, float b) {
    return copysignf((float)(a - floor((double)a / b) * b), b);
}

static float any_remainder(float a, float b) {
    const float rest = fmodf(a, b);
    return rest == 0 ? copysignf(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
