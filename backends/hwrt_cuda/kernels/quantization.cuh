// The rounding of floats to quantised integers.
#pragma once

#include "prelude.cuh"

// Ties go to even, and NaN gives the lower limit.
DEVICE float saturated(float steps, float zero, float low, float high) {
    return fminf(fmaxf(rintf(steps) + zero, low), high);
}

// The scale and the zero point that spread a range, which holds 0, over the steps of uint8.
struct ByteScale {
    float scale, zero;

    __device__ float rounded(float x) const { return (saturated(x / scale, zero, 0, 255) - zero) * scale; }
};

// Takes each thread's share of the range. The whole block must call it.
DEVICE ByteScale byte_scale(float low, float high) {
    low = -block_reduce<MaxOrNan>(-low), high = block_reduce<MaxOrNan>(high);
    const float scale = low == high ? 1 : (high - low) / 255;
    return {scale, saturated(-low / scale, 0, 0, 255)};
}
