// What the kernels that attend square by square share.
#pragma once

#include "squares.cuh"

// The left factor of the weighted sum.
struct Weights {
    const float (*square)[SIDE + 1];

    __device__ Share share() const { return {true}; }
    __device__ void fetch(i64 key, float (&to)[EACH]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) to[i] = square[share().line(i)][key];
    }
};

// While a query has seen no key, its scores are not shifted, and all its weights are zero.
DEVICE float shift_for(float largest) { return largest == -infinity() ? 0 : largest; }
DEVICE float weighted_mean(float sum, float total) { return sum / (total == 0 ? 1 : total); }
