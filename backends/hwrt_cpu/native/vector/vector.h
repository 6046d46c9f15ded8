// Vectors of 16 lanes. Kernels are written once over these, and compiled once for each instruction set.
//
// Each set's header supplies the same few primitives. plain.h says what each one means.
#pragma once

#include <math.h>
#include <string.h>

#include "../panels.h"

// A tile stays in registers only if it is inlined and unrolled. The plain form has too few registers
// for that, and would take a minute to compile.
#ifdef HWRT_PLAIN
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

// How many panels a tile of one row spans. Memory is read faster in several streams than in one.
enum { STREAMS = 4 };

// Adding this to a float below 2^22 rounds it to an integer, which then stands in the low bits.
#define ROUNDER 12582912.0f

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

#if defined(HWRT_PLAIN)
#include "plain.h"
#elif defined(__aarch64__)
#include "neon.h"
#elif defined(__AVX512BW__)
#include "avx512.h"
#else
#include "avx2.h"
#endif

// Whether `vi_dot` needs each pair of neighbouring activations to sum to within ±128.
#ifdef BOUNDS_PAIRS
enum { HAS_PAIR_LIMIT = 1 };
#else
enum { HAS_PAIR_LIMIT = 0 };
INLINE vf vf_pair_sums(vf x) { return x; }
#endif

// Whether `vi_dot_bytes` is exact only for weights that `vi_has_large_pairs` denies.
#ifdef SATURATES_PAIRS
enum { MAY_SATURATE = 1 };
#else
enum { MAY_SATURATE = 0 };
INLINE bool vi_has_large_pairs(vi w) { return false; }
#endif

// Loads the first `count` lanes, and gives the others `fill`. It touches no memory beyond them.
INLINE vf vf_load_part(const float *from, int64_t count, float fill) {
    return count >= LANES ? vf_load(from) : vf_load_few(from, (int)count, fill);
}

INLINE void vf_store_part(float *to, int64_t count, vf x) {
    if (count >= LANES)
        vf_store(to, x);
    else
        vf_store_few(to, (int)count, x);
}

INLINE vf vf_load_as(DType dtype, const char *from) {
    if (dtype == F32) return vf_load((const float *)from);
    return dtype == F16 ? vf_load_f16((const uint16_t *)from) : vf_load_bf16((const uint16_t *)from);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series, to 2e-7. NaN stays NaN.
// The clamps give n = -127 and n = 128, whose powers of two are encoded as zero and infinity.
INLINE vf vf_exp(vf x) {
    x = vf_min(vf_splat(89.0f), vf_max(vf_splat(-88.0f), x));
    const vf rounded = vf_fma(x, vf_splat(1.44269504f), vf_splat(ROUNDER));
    const vf n = vf_sub(rounded, vf_splat(ROUNDER));
    const vf r =
        vf_fma(n, vf_splat(2.12194440e-4f), vf_fma(n, vf_splat(-0.693359375f), x));  // ln 2, in two parts
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vf sum = vf_splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) sum = vf_fma(sum, r, vf_splat(terms[i]));
    return vf_mul(sum, vf_power_of_two(rounded));
}

INLINE vf vf_silu(vf x) { return vf_div(x, vf_add(vf_splat(1), vf_exp(vf_sub(vf_splat(0), x)))); }

// How a quantised product of one row, which waits for memory, asks for its weights: how many times as far ahead as
// other tiles, and in how many streams of Q8_0. With AVX-512 a block is done too soon for a short lead, and the
// second-level cache can have more requests in flight than the first.
#ifdef __AVX512BW__
enum { ROW_LEAD = 3, Q8_ROW_STREAMS = 1 };

INLINE void prefetch_for_row(const void *at, int64_t bytes) {
    __asm__ volatile("prefetcht1 %a0" : : "p"((uintptr_t)at + (uintptr_t)bytes));
}

// How many bytes ahead a float product of one row prefetches. On Zen 4, a long lead in four streams costs a third
// of the memory bandwidth.
INLINE int64_t float_row_lead(void) { return __builtin_cpu_is("amd") ? 256 : 1536; }
#else
enum { ROW_LEAD = 1, Q8_ROW_STREAMS = STREAMS };

INLINE void prefetch_for_row(const void *at, int64_t bytes) { prefetch(at, bytes); }
INLINE int64_t float_row_lead(void) { return 512; }
#endif
