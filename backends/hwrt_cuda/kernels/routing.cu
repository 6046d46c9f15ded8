// TopGroups and TopKRouter, with the marks that the router makes in the record of
// `hwrt/values/route_record.py`.
//
// The record's address is a word of the mailbox, and null while nobody records. A warp takes a row.
#include "prelude.cuh"

enum { LOGITS, SCORES, EXPERTS, GATES, RECORD };  // operands
enum { NORMALIZE };                               // options

struct Header {
    u32 epoch, request, device, overflow, poison, count;
};
struct Extras {
    u32 counting, capacity, trace_at, rows, arrived;
};

struct Record {
    Header *header;
    i64 experts;

    __device__ u32 *bitmap() const { return (u32 *)(header + 1); }
    __device__ Extras *extras() const { return (Extras *)(bitmap() + ceil_div(experts, 32)); }
    __device__ u32 *counts() const { return (u32 *)(extras() + 1); }
    __device__ u32 *trace() const { return (u32 *)header + extras()->trace_at; }
};

DEVICE void mark(const Record &record, i64 row, i64 slot, i64 k, int expert, float gate) {
    const Extras &extras = *record.extras();
    if (expert == NO_EXPERT) {
        atomicOr(&record.header->poison, 1u);
    } else {
        atomicOr(record.bitmap() + expert / 32, 1u << expert % 32);
        if (extras.counting) atomicAdd(record.counts() + expert, 1u);
    }
    if (extras.rows + row < extras.capacity) {
        u32 *entry = record.trace() + (extras.rows + row) * 2 * k;
        entry[slot] = expert, entry[k + slot] = __float_as_uint(gate);
    }
}

// The count may wrap here, since `close_run` mends it. So no warp has to retry.
DEVICE void count(const Record &record, u32 routes) {
    if (atomicAdd(&record.header->count, routes) > ~routes) atomicOr(&record.header->overflow, 1u);
}

// The whole grid must call it. The last block to do so has seen every mark.
DEVICE void close_run(const Record &record, i64 rows) {
    Extras &extras = *record.extras();
    __threadfence();
    __syncthreads();
    if (threadIdx.x || atomicAdd(&extras.arrived, 1u) + 1 < gridDim.x) return;
    __threadfence();
    if (atomicOr(&record.header->overflow, 0u)) record.header->count = ~0u;
    extras.rows = (u32)at_most(extras.rows + rows, ~0u), extras.arrived = 0;
}

// A number that is larger for a higher logit, and among equal logits for a lower id. It is never zero.
DEVICE u64 rank_of(float logit, u32 expert) {
    const u32 bits = logit == 0 ? 0 : __float_as_uint(logit);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
}

struct HigherRank {
    __device__ static u64 of(u64 a, u64 b) { return a > b ? a : b; }
};

template <bool scored>
DEVICE void route_rows(const Step &step) {
    const Tensor logits = operand(step, LOGITS), scores = operand(step, SCORES), gates = operand(step, GATES);
    int *const experts = (int *)operand(step, EXPERTS).data;
    const i64 width = logits.last(), k = gates.last();
    const Record record = {(Header *)operand(step, RECORD).data, width};

    for (i64 row = thread_index() / WARP; row < logits.rows; row += thread_count() / WARP) {
        const auto logit = [&](i64 expert) { return load(logits, row * width + expert); };
        float top = -infinity(), sum = 0;
        for (i64 expert = lane_index(); expert < width; expert += WARP) top = larger(top, logit(expert));
        top = warp_reduce<MaxOrNan>(top);
        const bool is_void = top != top;

        // Each round finds the best below the last. A lane keeps the slots that it will finish.
        u64 last = ~0ull;
        for (i64 slot = 0; slot < k; slot++) {
            u64 best = 0;
            for (i64 expert = lane_index(); expert < width; expert += WARP) {
                const u64 rank = rank_of(logit(expert), (u32)expert);
                if (rank < last && rank > best) best = rank;
            }
            last = warp_reduce<HigherRank>(best);
            if (slot % WARP == lane_index()) experts[row * k + slot] = is_void ? NO_EXPERT : (int)~(u32)last;
        }
        const auto weight = [&](i64 expert) {
            return scored ? load(scores, row * width + expert) : expf(logit(expert) - top);
        };
        for (i64 expert = lane_index(); expert < width; expert += WARP)
            if (!step.options[NORMALIZE] || rank_of(logit(expert), (u32)expert) >= last)
                sum += weight(expert);
        sum = warp_reduce<Sum>(sum);
        if (scored) sum = step.options[NORMALIZE] ? sum + 1e-20f : 1;

        for (i64 slot = lane_index(); slot < k; slot += WARP) {
            const int expert = experts[row * k + slot];
            const float gate = is_void ? top : weight(expert) / sum;
            gates.floats()[row * k + slot] = gate;
            if (record.header) mark(record, row, slot, k, expert, gate);
        }
        if (record.header && !is_void && lane_index() == 0) count(record, (u32)k);
    }
    if (record.header) close_run(record, logits.rows);
}

KERNEL(route, 256) { route_rows<false>(step); }
KERNEL(route_by_scores, 256) { route_rows<true>(step); }

// A block takes a row, and each of its warps one group at a time. The last operand is scratch for the groups'
// sums, as doubles. The options are the count of groups, and how many of them to keep.
KERNEL(top_groups, 256) {
    const Tensor logits = operand(step, 0), out = operand(step, 1);
    const i64 groups = step.options[0], size = logits.last() / groups;
    const u32 warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    for (i64 row = blockIdx.x; row < logits.rows; row += gridDim.x) {
        double *const sums = (double *)operand(step, 2).data + row * groups;
        for (i64 group = warp; group < groups; group += warps) {
            float best = -infinity(), second = -infinity();  // A NaN stays in `best`.
            const auto take = [&](float other_best, float other_second) {
                second = fmaxf(fminf(best, other_best), fmaxf(second, other_second));
                best = larger(best, other_best);
            };
            for (i64 at = lane_index(); at < size; at += WARP)
                take(load(logits, (row * groups + group) * size + at), -infinity());
            for (int apart = WARP / 2; apart; apart /= 2)
                take(exchange(best, apart), exchange(second, apart));
            if (lane_index() == 0) sums[group] = (double)best + second;
        }
        __syncthreads();  // The sums are whole.
        for (i64 group = warp; group < groups; group += warps) {
            u64 better = 0, nans = 0;
            for (i64 other = lane_index(); other < groups; other += WARP) {
                better += sums[other] > sums[group] || (sums[other] == sums[group] && other < group);
                nans += sums[other] != sums[other];
            }
            const bool is_kept = (i64)warp_reduce<Sum>(better) < step.options[1],
                       is_void = warp_reduce<Sum>(nans);
            for (i64 at = lane_index(); at < size; at += WARP) {
                const i64 i = (row * groups + group) * size + at;
                out.floats()[i] = is_void   ? __uint_as_float(0x7FC00000)
                                  : is_kept ? load(logits, i)
                                            : -infinity();
            }
        }
    }
}
