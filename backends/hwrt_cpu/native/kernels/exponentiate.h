// The heart of a softmax, which attention shares.
#pragma once

#include "../vector/vector.h"

// Stores e^(x - largest) for a contiguous row, and returns their sum. `out` may be `x`.
static float exponentiate(const float *x, int64_t count, float *out, float *largest) {
    vf peak = vf_splat(-INFINITY), sum = vf_splat(0);
    for (int64_t i = 0; i < count; i += LANES) peak = vf_max(peak, vf_load_part(x + i, count - i, -INFINITY));
    peak = vf_splat(*largest = vf_largest(peak));
    for (int64_t i = 0; i < count; i += LANES) {
        const vf weight = vf_exp(vf_sub(vf_load_part(x + i, count - i, -INFINITY), peak));
        vf_store_part(out + i, count - i, weight);
        sum = vf_add(sum, weight);
    }
    return vf_sum(sum);
}
