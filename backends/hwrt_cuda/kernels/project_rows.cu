// Projections of a few rows, which are bound by reading the weights once.
//
// A warp streams two rows of weights in 16-byte loads: neighbours, or a gate's and its up weight's.
// Blocks that differ only in their row of activations are neighbours, so they share weights in L2.
#include "projection.cuh"

enum { WARPS = 4 };

struct Work {
    Strip strip;
    i64 row, depth, first, second;  // the last two are where its rows of weights start
    bool idle;
};

DEVICE Work find_work(const Step &step, const Tensor &x) {
    const u32 most_rows = (u32)step.options[MOST_ROWS];
    const Strip strip = find_strip(step, (i64)(blockIdx.x / most_rows) * WARPS + threadIdx.x / WARP,
                                   step.options[GATED] ? 1 : 2);
    const i64 row = blockIdx.x % most_rows, depth = x.last();
    const i64 second = strip.column + (!strip.gated && strip.column + 1 < strip.width);
    return {strip,          row,
            depth,          strip.column * depth,
            second * depth, row * depth >= x.size || strip.column >= strip.width};
}

DEVICE void finish(const Work &work, float first, float second, float scale) {
    first = warp_reduce<Sum>(first) * scale, second = warp_reduce<Sum>(second) * scale;
    if (lane_index()) return;
    emit(work.strip, work.row, work.strip.column,
         work.strip.gated ? sigmoid_weighted(first) * second : first);
    if (!work.strip.gated) emit(work.strip, work.row, work.strip.column + 1, second);
}

// The norm's scale is one factor for the whole row, so it is found on the way and applied at the end.
template <int dtype, bool normed>
DEVICE void project_floats(const Step &step) {
    const Tensor x = operand(step, X), norm = operand(step, NORM);
    const Work work = find_work(step, x);
    if (work.idle) return;
    float first = 0, second = 0, squares = 0;
#pragma unroll 4
    for (i64 k = 8 * lane_index(); k < work.depth; k += 8 * WARP) {
        float a[8], b[8], values[8], weights[8];
        load_eight<dtype>(work.strip.first.data, work.first + k, a);
        load_eight<dtype>(work.strip.second.data, work.second + k, b);
        load_eight<F32>(x.data, work.row * work.depth + k, values);
        if (normed) load_eight<F32>(norm.data, k, weights);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (normed) squares += values[i] * values[i], values[i] *= weights[i];
            first += a[i] * values[i], second += b[i] * values[i];
        }
    }
    finish(work, first, second,
           normed ? 1 / sqrtf(warp_reduce<Sum>(squares) / work.depth + (float)step.parameters[0]) : 1);
}

template <int dtype>
DEVICE void project(const Step &step) {
    if (step.operands[NORM].dtype == ABSENT)
        project_floats<dtype, false>(step);
    else
        project_floats<dtype, true>(step);
}

KERNEL(project_rows_float32, WARPS *WARP) { project<F32>(step); }
KERNEL(project_rows_float16, WARPS *WARP) { project<F16>(step); }
KERNEL(project_rows_bfloat16, WARPS *WARP) { project<BF16>(step); }

DEVICE int dot_sixteen(const uint4 &w, const uint4 &x) {
    return __dp4a((int)w.x, (int)x.x,
                  __dp4a((int)w.y, (int)x.y, __dp4a((int)w.z, (int)x.z, __dp4a((int)w.w, (int)x.w, 0))));
}

DEVICE uint4 unpacked(const uint4 &w, bool high) {
    return {nibbles_as_bytes(w.x, high), nibbles_as_bytes(w.y, high), nibbles_as_bytes(w.z, high),
            nibbles_as_bytes(w.w, high)};
}

// The 16 bytes of weights from value `at` on, against `x`: half a block of Q8_0, or a whole one of Q4_0.
template <int dtype>
DEVICE float dot_piece(const Tensor &weight, i64 at, const uint4 *x) {
    const uint4 w = ((const uint4 *)weight.data)[at / (dtype == Q4_0 ? 32 : 16)];
    const int dot = dtype == Q4_0
                        ? dot_sixteen(unpacked(w, false), x[0]) + dot_sixteen(unpacked(w, true), x[1])
                        : dot_sixteen(w, x[0]);
    return dot * half_to_float(block_scales(weight, dtype)[at / BLOCK]);
}

// The activations are int8 blocks from round_rows.
template <int dtype>
DEVICE void project_blocks(const Step &step) {
    constexpr int PIECE = dtype == Q4_0 ? 32 : 16;
    const Tensor x = operand(step, X), scales = operand(step, X_SCALES);
    const Work work = find_work(step, x);
    if (work.idle) return;
    float first = 0, second = 0;
#pragma unroll 4
    for (i64 k = PIECE * lane_index(); k < work.depth; k += PIECE * WARP) {
        const i64 at = work.row * work.depth + k;
        const uint4 *values = (const uint4 *)x.data + at / 16;
        first += dot_piece<dtype>(work.strip.first, work.first + k, values) * scales.floats()[at / BLOCK];
        second += dot_piece<dtype>(work.strip.second, work.second + k, values) * scales.floats()[at / BLOCK];
    }
    finish(work, first, second, dtype == Q4_0 ? 1.0f / NIBBLE_GAIN : 1);
}

KERNEL(project_rows_q8_0, WARPS *WARP) { project_blocks<Q8_0>(step); }
KERNEL(project_rows_q4_0, WARPS *WARP) { project_blocks<Q4_0>(step); }
