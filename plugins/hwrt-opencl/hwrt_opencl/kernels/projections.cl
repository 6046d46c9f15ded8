// Rows of floats against weights of (outputs, depth), which stay in their format, WEIGHTS.
//
// A group makes TEAMS outputs. Each has a team of eight work-items, which take eight weights at a time in
// turns, so that a team reads neighbouring memory. No activation is rounded.

#define TEAMS (LANES / 8)
#define TEAM (get_local_id(0) / 8)
#define MEMBER (get_local_id(0) % 8)

// This work-item's share of a product of one row with the weights from `first` on.
float share_of(global const float *x, Bytes weights, long first, long depth) {
    float8 sums = 0;
    for (long k = 8 * MEMBER; k + 8 <= depth; k += 64)
        sums += vload8(0, x + k) * load8(weights, WEIGHTS, first + k);
    long last = depth / 8 * 8 + MEMBER;
    return sum8(sums) + (last < depth ? x[last] * load_float(weights, WEIGHTS, first + last) : 0);
}

float team_sum(float share, local float *shares) {
    shares[get_local_id(0)] = share;
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum8(vload8(TEAM, shares));
}

// Neighbouring groups take the same weights, for different rows.
KERNEL project_row(long rows, long outputs, long depth, global const float *x, Bytes weights,
                   global float *out) {
    local float shares[LANES];
    long row = get_group_id(0) % rows, output = get_group_id(0) / rows * TEAMS + TEAM;
    float total =
        team_sum(share_of(x + row * depth, weights, min(output, outputs - 1) * depth, depth), shares);
    if (MEMBER == 0 && output < outputs) out[row * outputs + output] = total;
}

// The same for eight rows at once, so that a weight is read and unpacked an eighth as often.
KERNEL project_rows(long rows, long outputs, long depth, global const float *x, Bytes weights,
                    global float *out) {
    local float shares[8][LANES];
    long tiles = (rows + 7) / 8, row = get_group_id(0) % tiles * 8,
         output = get_group_id(0) / tiles * TEAMS + TEAM;
    long first = min(output, outputs - 1) * depth, last = depth / 8 * 8 + MEMBER;
    float8 sums[8] = {0};
    for (long k = 8 * MEMBER; k + 8 <= depth; k += 64) {
        float8 eight = load8(weights, WEIGHTS, first + k);
#pragma unroll
        for (int r = 0; r < 8; r++) sums[r] += vload8(0, x + min(row + r, rows - 1) * depth + k) * eight;
    }
#pragma unroll
    for (int r = 0; r < 8; r++) {
        float rest = last < depth ? x[min(row + r, rows - 1) * depth + last] *
                                        load_float(weights, WEIGHTS, first + last)
                                  : 0;
        shares[r][get_local_id(0)] = sum8(sums[r]) + rest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (row + MEMBER < rows && output < outputs)
        out[(row + MEMBER) * outputs + output] = sum8(vload8(TEAM, shares[MEMBER]));
}

// Where an output's weights begin in a stack of `count` experts, or -1 for no expert.
long first_of(long expert, long count, long output, long outputs, long depth, global Fault *fault, int node) {
    bool is_chosen = expert != -1 && in_range(expert, count, fault, node) && output < outputs;
    return is_chosen ? (expert * outputs + output) * depth : -1;
}

// x is (rows, depth), and the output (rows, k, outputs).
KERNEL gate_experts(long rows, long k, long count, long outputs, long depth, global const float *x,
                    global const long *experts, Bytes gate, Bytes up, global float *out, global Fault *fault,
                    int node) {
    local float gate_shares[LANES], up_shares[LANES];
    long route = get_group_id(0) % (rows * k), output = get_group_id(0) / (rows * k) * TEAMS + TEAM;
    long first = first_of(experts[route], count, output, outputs, depth, fault, node);
    x += route / k * depth;
    float gated = team_sum(first < 0 ? 0 : share_of(x, gate, first, depth), gate_shares);
    float raised = team_sum(first < 0 ? 0 : share_of(x, up, first, depth), up_shares);
    if (MEMBER == 0 && output < outputs) out[route * outputs + output] = gated / (1 + exp(-gated)) * raised;
}

// x is (rows, k, depth), and the output (rows, outputs).
KERNEL mix_experts(long rows, long k, long count, long outputs, long depth, global const float *x,
                   global const long *experts, global const float *gates, Bytes weights, global float *out,
                   global Fault *fault, int node) {
    local float shares[LANES];
    long row = get_group_id(0) % rows, output = get_group_id(0) / rows * TEAMS + TEAM;
    float share = 0;
    for (long route = row * k; route < (row + 1) * k; route++) {
        long first = first_of(experts[route], count, output, outputs, depth, fault, node);
        share += gates[route] * (first < 0 ? 0 : share_of(x + route * depth, weights, first, depth));
    }
    float total = team_sum(share, shares);
    if (MEMBER == 0 && output < outputs) out[row * outputs + output] = total;
}
