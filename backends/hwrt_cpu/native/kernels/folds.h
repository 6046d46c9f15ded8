// One float from a contiguous row. The order of a sum depends on the row's length alone.
//
// Each keeps two vectors of partial results, since one would wait for its own last step.
#pragma once

#include "../vector/vector.h"

static float sum_of(const float *x, int64_t count) {
    vf even = vf_splat(0), odd = even;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        even = vf_add(even, vf_load(x + i)), odd = vf_add(odd, vf_load(x + i + LANES));
    for (; i < count; i += LANES) even = vf_add(even, vf_load_part(x + i, count - i, 0));
    return vf_sum(vf_add(even, odd));
}

static float dot_of(const float *a, const float *b, int64_t count) {
    vf even = vf_splat(0), odd = even;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = vf_fma(vf_load(a + i), vf_load(b + i), even);
        odd = vf_fma(vf_load(a + i + LANES), vf_load(b + i + LANES), odd);
    }
    for (; i < count; i += LANES)
        even = vf_fma(vf_load_part(a + i, count - i, 0), vf_load_part(b + i, count - i, 0), even);
    return vf_sum(vf_add(even, odd));
}

// The largest value for a `sign` of 1 and the smallest for -1, or NaN if there is one.
static float extreme_of(const float *x, int64_t count, float sign) {
    const vf signs = vf_splat(sign);
    vf even = vf_splat(-INFINITY), odd = even;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = vf_max_or_nan(even, vf_mul(signs, vf_load(x + i)));
        odd = vf_max_or_nan(odd, vf_mul(signs, vf_load(x + i + LANES)));
    }
    for (; i < count; i += LANES)
        even = vf_max_or_nan(even, vf_mul(signs, vf_load_part(x + i, count - i, -sign * INFINITY)));
    const vf peak = vf_max_or_nan(even, odd);
    // Clamping to zero leaves nothing but a NaN.
    return isnan(vf_sum(vf_min(vf_splat(0), vf_max(vf_splat(0), peak)))) ? NAN : sign * vf_largest(peak);
}
