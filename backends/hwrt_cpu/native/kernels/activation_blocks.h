// Activations rounded to int8 in blocks of 32, to meet weights in a block format.
#pragma once

#include "panel_blocks.h"

typedef struct {
    union {
        Activation values[BLOCK];  // against Q8_0
        int8_t bytes[BLOCK];       // against the others
    };
    float scales[2];    // the second is for `has_half_scales`
    float total;        // of the rounded values, which the weights' offset multiplies
    int32_t starts[2];  // of each group's dot product: they take the weights' bias out of it
    float correction;   // which does that with `has_half_scales`, and saves an addition for each group
} ActivationBlock;

// The narrow sum of `-bias` times each of these whole numbers.
INLINE int32_t narrow_start(vf integers, int bias) {
    static const float fronts[LANES] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    const int32_t all = (int32_t)vf_sum(integers), front = (int32_t)vf_sum(vf_mul(integers, vf_load(fronts)));
    return narrow_sum(-bias * front, -bias * (all - front));
}

INLINE vf magnitudes(vf x) { return vf_max(x, vf_sub(vf_splat(0), x)); }

// Rounds one half of a block, in steps of which no value has over 127 and no pair's sum over 128. Rounding
// keeps both limits, since it sends ties to the even side. The bound is held halved, as a sum may overflow.
INLINE void round_half(const float *x, int half, ActivationBlock *to) {
    const vf values = vf_load(x + half * LANES), halved = vf_mul(values, vf_splat(0.5f)),
             rounder = vf_splat(ROUNDER);
    const vf pairs = vf_mul(vf_pair_sums(halved), vf_splat(127.0f / 128));
    const float bound = vf_largest(vf_max(magnitudes(halved), magnitudes(pairs)));
    const vf steps =
        vf_sub(vf_add(vf_mul(values, vf_splat(bound > 1e-36f ? 63.5f / bound : 0)), rounder), rounder);
    const float sum = vf_sum(steps);
    const bool is_finite = fabsf(sum) <= 127 * LANES && !isnan(bound);
    vf_store_activations(to->values + half * LANES, is_finite ? steps : vf_splat(0));
    to->scales[half] = is_finite ? bound / 63.5f : NAN;  // A NaN or an infinity must show in the output.
    to->correction = (half ? to->correction : 0) - (float)VQ_BIAS * sum * to->scales[half];
}

// `dtype` is that of the weights.
INLINE void round_block(DType dtype, const float *x, ActivationBlock *to) {
    if (has_half_scales(dtype)) {
    UNROLL for (int half = 0; half < 2; half++) round_half(x, half, to);
        return;
    }
    const vf rounder = vf_splat(ROUNDER);
    vf halves[2] = {vf_load(x), vf_load(x + LANES)};
    const float largest =
        vf_largest(vf_max(vf_max(halves[0], halves[1]), vf_sub(vf_splat(0), vf_min(halves[0], halves[1]))));
    const vf inverse = vf_splat(largest > 1e-36f ? 127 / largest : 0);
    UNROLL for (int half = 0; half < 2; half++)
        halves[half] = vf_sub(vf_add(vf_mul(halves[half], inverse), rounder), rounder);
    const vf both = vf_add(halves[0], halves[1]);
    const float sum = vf_sum(both);
    if (!(fabsf(sum) <= 127 * BLOCK) || isnan(largest)) {
        *to = (ActivationBlock){.scales = {NAN}};  // A NaN or an infinity must show in the output.
        return;
    }
    to->scales[0] = largest / 127, to->total = sum * to->scales[0];
    if (dtype == Q8_0) {
        UNROLL for (int half = 0; half < 2; half++) vf_store_activations(to->values + half * LANES, halves[half]);
        to->starts[0] = -VQ_BIAS * (int32_t)sum;
        return;
    }
    UNROLL for (int half = 0; half < 2; half++) vf_store_bytes(to->bytes + half * LANES, halves[half]);
    if (groups_of(dtype) == 2)
        UNROLL for (int half = 0; half < 2; half++) to->starts[half] = narrow_start(halves[half], bias_of(dtype));
    else if (bias_of(dtype))
        to->starts[0] = narrow_start(both, bias_of(dtype));
}

static void round_blocks(DType dtype, const float *x, int64_t count, ActivationBlock *to) {
    for (int64_t block = 0; block < count; block++) round_block(dtype, x + block * BLOCK, to + block);
}
