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

DEVICE bool is_finite(float x) { return fabsf(x) < infinity(); }

// What remains of the weights so far when the largest score rises from `before` to `peak`.
DEVICE float fading(float before, float peak) { return before == peak ? 1 : expf(before - peak); }

// The values as the right factor. Zero times a NaN is NaN, so the safe softmax withholds those that are not
// finite from the product, and then adds them for the queries that see them.
struct Values {
    Lines<float> lines;
    bool withholds;
    bool &has_withheld;

    __device__ Share share() const { return lines.share(); }
    __device__ void fetch(i64 key, float (&to)[EACH]) const {
        lines.fetch(key, to);
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (withholds && !is_finite(to[i])) to[i] = 0, has_withheld = true;
    }
};

// A weight as `add_withheld` takes it: that of a hidden key is -0, and a NaN is left to the total.
DEVICE float marked(float weight, float score) { return score == -infinity() ? -0.0f : fmaxf(weight, 0); }

DEVICE void add_withheld(const Lines<float> &values, const float (*weights)[SIDE + 1], i64 count,
                         float (&sums)[EACH][EACH]) {
#pragma unroll 1
    for (int key = 0; key < count; key++)
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            if (own_column() + j >= values.count) continue;
            const float value =
                load(values.tensor, values.start + key * values.depth_stride + own_column() + j);
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const float weight = weights[own_row() + i][key];
                if (!is_finite(value) && !(__float_as_uint(weight) >> 31)) sums[i][j] += weight * value;
            }
        }
}
