// TopKRouter, and the marks that it makes in the record of `hwrt/values/route_record.py`.
//
// The record's address is a word of the mailbox, and null while nobody records. A warp takes a row.
#include "prelude.cuh"

enum { LOGITS, EXPERTS, GATES, RECORD };  // operands
enum { NORMALIZE };                       // options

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

KERNEL(route, 256) {
    const Tensor logits = operand(step, LOGITS), gates = operand(step, GATES);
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
        for (i64 expert = lane_index(); expert < width; expert += WARP)
            if (!step.options[NORMALIZE] || rank_of(logit(expert), (u32)expert) >= last)
                sum += expf(logit(expert) - top);
        sum = warp_reduce<Sum>(sum);

        for (i64 slot = lane_index(); slot < k; slot += WARP) {
            const int expert = experts[row * k + slot];
            const float gate = is_void ? top : expf(logit(expert) - top) / sum;
            gates.floats()[row * k + slot] = gate;
            if (record.header) mark(record, row, slot, k, expert, gate);
        }
        if (record.header && !is_void && lane_index() == 0) count(record, (u32)k);
    }
    if (record.header) close_run(record, logits.rows);
}
