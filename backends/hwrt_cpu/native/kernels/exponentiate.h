// The heart of a softmax, which attention shares.
#pragma once

#include "../vector/vector.h"

// It may overlook a NaN, which `exponentiate` then spreads.
static float largest_of(const float *x, int64_t count) {
    vf peak = vf_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) peak = vf_max(peak, vf_load_part(x + i, count - i, -INFINITY));
    return vf_largest(peak);
}

// Stores e^(x - shift) for a contiguous row, and returns their sum. `out` may be `x`.
static float exponentiate(const float *x, int64_t count, float shift, float *out) {
    vf sum = vf_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const vf weight = vf_exp(vf_sub(vf_load_part(x + i, count - i, -INFINITY), vf_splat(shift)));
        vf_store_part(out + i, count - i, weight);
        sum = vf_add(sum, weight);
    }
    return vf_sum(sum);
}
