// TopGroups, and TopKRouter, which also marks the record of `hwrt.values.route_record` while one is armed.
#include <stdatomic.h>

#include "convert.h"
#include "exponentiate.h"

typedef struct {
    _Atomic uint32_t epoch, request, device, overflow, poison, count;
    _Atomic uint32_t bitmap[];
} RouteRecord;

// What follows the bitmap.
typedef struct {
    uint32_t counting, capacity, trace_at, rows, arrived;
    _Atomic uint32_t counts[];
} RouteExtras;

typedef struct {
    const float *logits, *scores;  // the scores may be NULL
    int32_t *experts;
    float *gates;
    int64_t count, k;
    bool normalize;
    RouteRecord *record;
} Routing;

static RouteExtras *extras_of(const Routing *job) {
    return (RouteExtras *)(job->record->bitmap + ceil_div(job->count, 32));
}

// Keeps the best so far in order. Only a larger logit moves ahead, so a tie goes to the lower id.
static void choose_experts(const float *logits, int64_t count, int64_t k, int32_t *experts, float *best) {
    for (int64_t expert = 0; expert < count; expert++) {
        const float logit = logits[expert];
        if (expert >= k && logit <= best[k - 1]) continue;
        int64_t slot = min(expert, k - 1);
        for (; slot > 0 && logit > best[slot - 1]; slot--)
            best[slot] = best[slot - 1], experts[slot] = experts[slot - 1];
        best[slot] = logit, experts[slot] = (int32_t)expert;
    }
}

static float sum_of_exponentials(const float *x, int64_t count, float shift) {
    vf sum = vf_splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum = vf_add(sum, vf_exp(vf_sub(vf_load_part(x + i, count - i, -INFINITY), vf_splat(shift))));
    return vf_sum(sum);
}

static void weigh_by_scores(const Routing *job, const float *scores, const int32_t *experts, float *gates) {
    double sum = 0;
    for (int64_t slot = 0; slot < job->k; slot++) sum += gates[slot] = scores[experts[slot]];
    for (int64_t slot = 0; job->normalize && slot < job->k; slot++)
        gates[slot] = (float)(gates[slot] / (sum + 1e-20));
}

static void route_row(const Routing *job, int64_t row) {
    const int64_t count = job->count, k = job->k;
    const float *logits = job->logits + row * count;
    int32_t *experts = job->experts + row * k;
    float *gates = job->gates + row * k;
    int is_void = 0;
    for (int64_t expert = 0; expert < count; expert++) is_void |= logits[expert] != logits[expert];
    if (is_void) {
        for (int64_t slot = 0; slot < k; slot++) experts[slot] = -1, gates[slot] = NAN;
        return;
    }
    choose_experts(logits, count, k, experts, gates);
    if (job->scores) {
        weigh_by_scores(job, job->scores + row * count, experts, gates);
        return;
    }
    const float largest = gates[0], of_chosen = exponentiate(gates, k, largest, gates);
    const float sum = job->normalize ? of_chosen : sum_of_exponentials(logits, count, largest);
    for (int64_t slot = 0; slot < k; slot++) gates[slot] /= sum;
}

static void mark_rows(const Routing *job, int64_t begin, int64_t end) {
    RouteRecord *record = job->record;
    RouteExtras *extras = extras_of(job);
    const int64_t k = job->k;
    int64_t valid = 0;
    for (int64_t route = begin * k; route < end * k; route++) {
        const int32_t expert = job->experts[route];
        if (expert < 0) {
            record->poison = 1;
            continue;
        }
        const uint32_t bit = 1u << expert % 32;
        if (!(record->bitmap[expert / 32] & bit)) record->bitmap[expert / 32] |= bit;
        if (extras->counting) extras->counts[expert]++;
        valid++;
    }
    uint32_t count = record->count;
    while (!atomic_compare_exchange_weak(&record->count, &count, (uint32_t)min(count + valid, UINT32_MAX))) {
    }
    if (count + valid > UINT32_MAX) record->overflow = 1;

    for (int64_t row = begin; row < end && extras->rows + row < extras->capacity; row++) {
        uint32_t *entry = (uint32_t *)record + extras->trace_at + (extras->rows + row) * 2 * k;
        memcpy(entry, job->experts + row * k, 4 * (size_t)k);
        memcpy(entry + k, job->gates + row * k, 4 * (size_t)k);
    }
}

static void routing_task(void *context, int64_t begin, int64_t end, int thread) {
    const Routing *job = context;
    for (int64_t row = begin; row < end; row++) route_row(job, row);
    if (job->record) mark_rows(job, begin, end);
}

// Its integers are the address of its record, which is zero while none is armed, and `normalize`.
static void top_k_router(Context *context, const Tensor *operands, const Options *options) {
    const int64_t rows = operands[0].shape[0];
    const Tensor *outputs = &operands[options->inputs];
    Routing job = {
        .logits = as_floats(context, &operands[0]),
        .scores = optional_floats(context, operands, options, 1),
        .experts = (int32_t *)outputs[0].data,
        .gates = (float *)outputs[1].data,
        .count = operands[0].shape[1],
        .k = outputs[0].shape[1],
        .normalize = options->integers[1] != 0,
        .record = (RouteRecord *)(uintptr_t)options->integers[0],
    };
    if (context->fault.kind) return;
    parallel_for(context->pool, rows, grain_for(16 * job.count), routing_task, &job);
    if (job.record) extras_of(&job)->rows = (uint32_t)min(extras_of(&job)->rows + rows, UINT32_MAX);
}

typedef struct {
    const float *logits;
    float *out;
    int64_t groups, size, keep;
    double *sums;  // of each group, for each thread
} Grouping;

// NaN if any of the logits is.
static double sum_of_best_two(const float *logits, int64_t count) {
    float best = -INFINITY, second = -INFINITY;
    int is_void = 0;
    for (int64_t i = 0; i < count; i++) {
        const float logit = logits[i], lower = logit < best ? logit : best;
        is_void |= logit != logit;
        second = lower > second ? lower : second, best = logit > best ? logit : best;
    }
    return is_void ? NAN : (double)best + second;
}

static void top_groups_task(void *context, int64_t begin, int64_t end, int thread) {
    const Grouping *job = context;
    const int64_t groups = job->groups, size = job->size;
    double *sums = job->sums + thread * groups;
    for (int64_t row = begin; row < end; row++) {
        const float *logits = job->logits + row * groups * size;
        float *out = job->out + row * groups * size;
        bool is_void = false;
        for (int64_t group = 0; group < groups; group++) {
            sums[group] = sum_of_best_two(logits + group * size, size);
            is_void |= sums[group] != sums[group];
        }
        for (int64_t group = 0; group < groups; group++, logits += size, out += size) {
            int64_t ahead = 0;
            for (int64_t other = 0; other < groups; other++)
                ahead += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
            if (!is_void && ahead < job->keep)
                memcpy(out, logits, 4 * (size_t)size);
            else
                for (int64_t i = 0; i < size; i++) out[i] = is_void ? NAN : -INFINITY;
        }
    }
}

// Its integers are the count of groups, and how many of them are kept.
static void top_groups(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *logits = &operands[0];
    const int64_t groups = options->integers[0];
    Grouping job = {as_floats(context, logits),
                    (float *)operands[1].data,
                    groups,
                    logits->shape[1] / groups,
                    options->integers[1],
                    temporary(context, 8 * groups * pool_threads(context->pool))};
    if (!context->fault.kind)
        parallel_for(context->pool, logits->shape[0], grain_for(4 * logits->shape[1]), top_groups_task, &job);
}
