// The part of CUDA C++ that the kernels use, for g++. Blocks run one after another, so that a static
// variable can stand for shared memory.
#pragma once

#include <math.h>
#include <string.h>
#include <time.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ alignas(16) static
#define __align__(bytes)

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};

#pragma GCC visibility push(hidden)
struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
// Gives `value` to the warp, waits for all of its lanes, and takes the one that `lane` gave.
unsigned exchange_in_warp(unsigned value, int lane);
#pragma GCC visibility pop

extern unsigned long long gpu_clock;
#define clock_gettime(clock, now) \
    (*(now) = {(time_t)(gpu_clock / 1000000000), (long)(gpu_clock % 1000000000)})

inline void __syncwarp() { exchange_in_warp(0, 0); }
inline unsigned __float_as_uint(float x) {
    unsigned bits;
    memcpy(&bits, &x, 4);
    return bits;
}
inline float __uint_as_float(unsigned bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}
inline int __float2int_rn(float x) { return x != x ? 0 : (int)nearbyintf(fminf(fmaxf(x, -2e9f), 2e9f)); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int min(int a, int b) { return a < b ? a : b; }

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return exchange_in_warp(value, lane); }

inline float __shfl_xor_sync(unsigned, float value, int lanes) {
    return __uint_as_float(exchange_in_warp(__float_as_uint(value), threadIdx.x % 32 ^ lanes));
}

inline unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int lanes) {
    const unsigned long long high = exchange_in_warp(value >> 32, threadIdx.x % 32 ^ lanes);
    return high << 32 | exchange_in_warp((unsigned)value, threadIdx.x % 32 ^ lanes);
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

inline unsigned long long atomicCAS(unsigned long long *at, unsigned long long expected,
                                    unsigned long long value) {
    const unsigned long long old = *at;
    if (old == expected) *at = value;
    return old;
}

// A fiber is never interrupted, so these need no lock.
inline void __threadfence() {}

inline unsigned atomicAdd(unsigned *at, unsigned value) { return (*at += value) - value; }

inline unsigned atomicOr(unsigned *at, unsigned value) {
    const unsigned old = *at;
    *at |= value;
    return old;
}
