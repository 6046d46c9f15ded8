// Projections of a few rows, which are bound by reading the weights once.
//
// A warp streams two rows of weights in 16-byte loads: neighbours, or a gate's and its up weight's.
// Blocks that differ only in their row of activations are neighbours, so they share weights in L2.
// With GATES, a block's warps share out the routes of one row, and mix what they find.
#include "projection.cuh"
#include "unpacking.cuh"

enum { WARPS = 4 };

// Where a row of activations and two rows of weights start.
struct Work {
    const Strip &strip;
    const Tensor &x;
    i64 row, first, second;
};

struct Pair {
    float first, second;
};

DEVICE Pair summed(float first, float second, float scale) {
    return {warp_reduce<Sum>(first) * scale, warp_reduce<Sum>(second) * scale};
}

// The norm's scale is one factor for the whole row, so it is found on the way and applied at the end.
template <int dtype, bool normed>
DEVICE Pair dot_floats(const Step &step, const Work &work) {
    const Tensor norm = operand(step, NORM);
    const i64 depth = work.x.last();
    float first = 0, second = 0, squares = 0;
#pragma unroll 4
    for (i64 k = 8 * lane_index(); k < depth; k += 8 * WARP) {
        float a[8], b[8], values[8], weights[8];
        load_eight<dtype>(work.strip.first.data, work.first + k, a);
        load_eight<dtype>(work.strip.second.data, work.second + k, b);
        load_eight<F32>(work.x.data, work.row + k, values);
        if (normed) load_eight<F32>(norm.data, k, weights);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (normed) squares += values[i] * values[i], values[i] *= weights[i];
            first += a[i] * values[i], second += b[i] * values[i];
        }
    }
    return summed(
        first, second,
        normed ? 1 / sqrtf(warp_reduce<Sum>(squares) / depth + (float)step.parameters[NORM_EPS]) : 1);
}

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
DEVICE Pair dot_blocks(const Step &step, const Work &work) {
    constexpr int PIECE = dtype == Q4_0 ? 32 : 16;
    const Tensor scales = operand(step, X_SCALES);
    const i64 depth = work.x.last();
    float first = 0, second = 0;
#pragma unroll 4
    for (i64 k = PIECE * lane_index(); k < depth; k += PIECE * WARP) {
        const i64 at = work.row + k;
        const uint4 *values = (const uint4 *)work.x.data + at / 16;
        first += dot_piece<dtype>(work.strip.first, work.first + k, values) * scales.floats()[at / BLOCK];
        second += dot_piece<dtype>(work.strip.second, work.second + k, values) * scales.floats()[at / BLOCK];
    }
    return summed(first, second, dtype == Q4_0 ? 1.0f / NIBBLE_GAIN : 1);
}

// The same for the formats in which a lane takes a group of 32.
template <int dtype>
DEVICE Pair dot_groups(const Step &step, const Work &work) {
    const Tensor scales = operand(step, X_SCALES);
    const u64 groups = (u64)work.x.last() / BLOCK;
    float first = 0, second = 0;
#pragma unroll 2
    for (u64 group = lane_index(); group < groups; group += WARP) {
        const u64 block = (u64)work.row / BLOCK + group;
        const uint4 *x = (const uint4 *)work.x.data + 2 * block;
        const float x_scale = scales.floats()[block],
                    x_sum = has_minima(dtype) ? block_sums(scales)[block] : 0;
        const auto product = [&](const Tensor &weight, u64 start) {
            const Unpacked w = unpack_group<dtype>(read_group<dtype>(weight, start / BLOCK + group), group);
            return scaled_dots<dtype>(dot_sixteen(w.bytes[0], x[0]), dot_sixteen(w.bytes[1], x[1]), w.factors,
                                      x_scale, x_sum);
        };
        first += product(work.strip.first, work.first), second += product(work.strip.second, work.second);
    }
    return summed(first, second, 1);
}

template <int dtype>
DEVICE Pair dot(const Step &step, const Work &work) {
    if constexpr (needs_unpacking(dtype))
        return dot_groups<dtype>(step, work);
    else if constexpr (in_blocks(dtype))
        return dot_blocks<dtype>(step, work);
    else if (step.operands[NORM].dtype == ABSENT)
        return dot_floats<dtype, false>(step, work);
    else
        return dot_floats<dtype, true>(step, work);
}

// The whole block must call it, and its first warp gets the sum.
DEVICE Pair mixed(Pair own) {
    __shared__ Pair of_warp[WARPS];
    if (lane_index() == 0) of_warp[threadIdx.x / WARP] = own;
    __syncthreads();
    for (int warp = 1; warp < WARPS; warp++)
        own.first += of_warp[warp].first, own.second += of_warp[warp].second;
    return own;
}

// The two biases of a row, mixed over its `slots` routes if there are gates. The whole warp must call it.
DEVICE Pair mixed_biases(const Step &step, const Strip &strip, u32 row, u32 slots) {
    const Tensor experts = operand(step, EXPERTS), gates = operand(step, GATES);
    float first = 0, second = 0;
#pragma unroll 1
    for (u32 route = row * slots + lane_index(); route < (row + 1) * slots; route += WARP) {
        const i64 expert = experts.dtype == ABSENT ? 0 : expert_of(step, experts, route, strip.first.rows);
        const float gate = gates.dtype == ABSENT ? 1 : load(gates, route);
        first += gate * bias_of(step, strip, false, expert, strip.column);
        second += gate * bias_of(step, strip, strip.gated, expert, strip.column + !strip.gated);
    }
    return summed(first, second, 1);
}

template <int dtype>
DEVICE void project(const Step &step) {
    const Tensor x = operand(step, X), experts = operand(step, EXPERTS), gates = operand(step, GATES);
    const bool mixes = gates.dtype != ABSENT;
    const u32 most_rows = (u32)step.options[MOST_ROWS], warp = threadIdx.x / WARP;
    const u32 row = blockIdx.x % most_rows, across = blockIdx.x / most_rows, slots = mixes ? gates.last() : 1;
    const Strip strip =
        find_strip(step, mixes ? across : (i64)across * WARPS + warp, step.options[GATED] ? 1 : 2);
    if (row * strip.width >= strip.out.size || strip.column >= strip.width) return;

    Pair total = {0, 0};
#pragma unroll 1
    for (u32 slot = mixes ? warp : 0; slot < slots; slot += WARPS) {
        const u32 route = row * slots + slot;
        const i64 expert = experts.dtype == ABSENT ? 0 : expert_of(step, experts, route, strip.first.rows);
        const i64 depth = x.last(), first = (expert * strip.width + strip.column) * depth;
        const i64 second = first + (!strip.gated && strip.column + 1 < strip.width) * depth;
        const Work work = {strip, x, route / (u32)step.options[ROUTES_A_ROW] * depth, first, second};
        const Pair found = expert == NO_EXPERT ? Pair{0, 0} : dot<dtype>(step, work);
        const float gate = mixes ? load(gates, route) : 1;
        total.first += gate * found.first, total.second += gate * found.second;
    }
    if (mixes) total = mixed(total);
    if (mixes && warp) return;
    if (step.operands[BIASES].dtype != ABSENT) {
        const Pair biases = mixed_biases(step, strip, row, slots);
        total.first += biases.first, total.second += biases.second;
    }
    if (lane_index()) return;
    emit(strip, row, strip.column, strip.gated ? gated_output(step, total.first, total.second) : total.first);
    if (!strip.gated) emit(strip, row, strip.column + 1, total.second);
}

KERNEL(project_rows_float32, WARPS *WARP) { project<F32>(step); }
KERNEL(project_rows_float16, WARPS *WARP) { project<F16>(step); }
KERNEL(project_rows_bfloat16, WARPS *WARP) { project<BF16>(step); }
KERNEL(project_rows_q8_0, WARPS *WARP, 8) { project<Q8_0>(step); }
KERNEL(project_rows_q4_0, WARPS *WARP) { project<Q4_0>(step); }
KERNEL(project_rows_q5_0, WARPS *WARP) { project<Q5_0>(step); }
KERNEL(project_rows_q4_k, WARPS *WARP) { project<Q4_K>(step); }
KERNEL(project_rows_q5_k, WARPS *WARP) { project<Q5_K>(step); }
KERNEL(project_rows_q6_k, WARPS *WARP) { project<Q6_K>(step); }
