// What the experts' products of many rows need around them: routes grouped by expert, and their mixing.
// Also the product itself on ordinary cores, for the operands that the faster kernels cannot take.
#include "projection.cuh"
#include "squares.cuh"

// Block b gathers the routes of expert b - 1. With s routes before its own, its bands start at s / 64 + b.
// That leaves it room for all of them, and needs no word from another block. Their order within an expert
// is left to chance, and changes no result.
KERNEL(group_routes, 256) {
    __shared__ u32 before, own, placed;
    const Tensor experts = operand(step, 0), table = operand(step, 2);
    const i64 count = operand(step, 1).rows, expert = (i64)blockIdx.x - 1;
    if (threadIdx.x == 0) before = own = placed = 0;
    __syncthreads();

    u64 lower = 0, equal = 0;
    for (i64 route = threadIdx.x; route < experts.size; route += blockDim.x) {
        const i64 chosen = expert_of(step, experts, route, count);
        lower += chosen < expert, equal += chosen == expert;
    }
    const u64 both = warp_reduce<Sum>(lower << 32 | equal);
    if (lane_index() == 0) atomicAdd(&before, (u32)(both >> 32)), atomicAdd(&own, (u32)both);
    __syncthreads();

    const i64 first = before / BAND_ROWS + blockIdx.x;
    const i64 end = blockIdx.x + 1 < gridDim.x ? (before + own) / BAND_ROWS + blockIdx.x + 1 : table.rows;
    Band *const bands = (Band *)table.data + first;
    for (i64 i = threadIdx.x; i < end - first; i += blockDim.x) {
        const i64 left = own - i * BAND_ROWS;
        bands[i].expert = (int)expert, bands[i].count = left < 0 ? 0 : (int)at_most(left, BAND_ROWS);
    }
    for (i64 route = threadIdx.x; own && route < experts.size; route += blockDim.x) {
        if (expert_of(step, experts, route, count) != expert) continue;
        const u32 place = atomicAdd(&placed, 1u);
        bands[place / BAND_ROWS].routes[place % BAND_ROWS] = (u32)route;
    }
}

// GroupedLinear runs as a product of experts, in which each row chooses all of them in their order.
KERNEL(choose_all, 256) {
    const Tensor experts = operand(step, 0);
    for (i64 i = thread_index(); i < experts.size; i += thread_count())
        ((int *)experts.data)[i] = (int)(i % experts.last());
}

// `x` has a row for each route. Sums those of each row of the output by their gates, in a fixed order.
KERNEL(mix_routes, 256) {
    const Tensor x = operand(step, 0), gates = operand(step, 1), residual = operand(step, 2),
                 out = operand(step, 3);
    const i64 k = gates.last(), width = out.last();
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        const i64 row = i / width, column = i - row * width;
        float sum = 0;
#pragma unroll 4
        for (i64 route = row * k; route < (row + 1) * k; route++)
            sum += load(gates, route) * x.floats()[route * width + column];
        out.floats()[i] = residual.dtype == ABSENT ? sum : sum + residual.floats()[i];
    }
}

// The activations of a band's routes, as a factor of `multiply_square`.
struct RoutedLines {
    const Tensor &x;
    const Band &band;
    u32 routes_a_row;

    __device__ Share share() const { return {true}; }
    __device__ void fetch(i64 k, float (&to)[EACH]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int line = share().line(i);
            if (line < band.count) to[i] = load(x, band.routes[line] / routes_a_row * x.last() + k);
        }
    }
};

// A block takes a band, and 64 columns of its output.
KERNEL(expert_squares, SQUARE_THREADS) {
    const Tensor x = operand(step, X), table = operand(step, BANDS);
    const Band &band = ((const Band *)table.data)[blockIdx.x % table.rows];
    const Strip strip = find_strip(step, blockIdx.x / table.rows, SIDE);
    if (!band.count || strip.column >= strip.width) return;

    const RoutedLines rows = {x, band, (u32)step.options[ROUTES_A_ROW]};
    const i64 depth = x.last(), start = (band.expert * strip.width + strip.column) * depth;
    float totals[EACH][EACH] = {};
#pragma unroll 1
    for (int up = 0; band.expert != NO_EXPERT && up <= strip.gated; up++) {
        const Tensor weight = operand(step, WEIGHTS + up);
        float sums[EACH][EACH] = {};
        multiply_square(rows, Lines<float>{weight, start, strip.width - strip.column, depth, 1}, band.count,
                        depth, sums);
        float biases[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++)
            biases[i] = bias_of(step, strip, up, band.expert, strip.column + own_column() + i);
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++) {
            float &total = totals[i / EACH][i % EACH];
            const float sum = sums[i / EACH][i % EACH] + biases[i % EACH];
            total = up ? gated_output(step, total, sum) : sum;
        }
    }
#pragma unroll
    for (int i = 0; i < EACH * EACH; i++)
        if (own_row() + i / EACH < band.count)
            emit(strip, band.routes[own_row() + i / EACH], strip.column + own_column() + i % EACH,
                 totals[i / EACH][i % EACH]);
}
