// ExpertGatedLinear and ExpertLinear.
//
// A route is one slot of one row. Routes are sorted by expert and cut into bands, so an expert's weights
// are read once for all its rows, and not at all if it has none.
//
// With an expert cache the stacks are slots, and a layer that misses an expert is computed in waves.
// `slots.py` sets the options for that.
#include "gating.h"

enum { NO_EXPERT = -1 };

// The options after the activation's.
enum {
    SLOT_OF = 1,    // NULL, or each expert's slot, which is negative for one that is absent
    ROUTES_COPY,    // NULL, or where ExpertGatedLinear copies the ids to
    ROUTE_OUTPUTS,  // room for each route's output, before its gate
    LAYER_PART,
};

typedef enum {
    ALL_EXPERTS,   // An absent one stops the run.
    ONE_WAVE,      // those that are not absent, into ROUTE_OUTPUTS
    SUM_OF_WAVES,  // ExpertLinear only adds ROUTE_OUTPUTS up
} LayerPart;

typedef struct {
    Projection projection;
    int64_t rows, k, width, strips;
    const int64_t *experts;  // of each route
    int64_t *routes;         // sorted
    Band *bands;             // their `first` is a place in `routes`
    int64_t band_count;
    Gating gating;
    const float *gates;
    float *out, *route_outputs;
} Experts;

// A counting sort, which keeps the order of an expert's routes. `share` routes have the same row of x.
static bool group_routes(Context *context, Experts *job, const Tensor *experts, int64_t count, int64_t share,
                         const Options *options) {
    const LayerPart part = (LayerPart)options->integers[LAYER_PART];
    const int32_t *slot_of = part == SUM_OF_WAVES ? NULL : (const int32_t *)options->integers[SLOT_OF];
    const int64_t routes = experts->size;
    job->rows = experts->shape[0], job->k = experts->shape[1], job->experts = as_integers(context, experts);
    job->routes = temporary(context, 8 * (2 * routes + count));
    job->bands = temporary(context, (min(count, routes) + routes / BAND) * (int64_t)sizeof(Band));
    if (context->fault.kind) return false;

    int64_t *sources = job->routes + routes, *places = memset(sources + routes, 0, 8 * (size_t)count);
    for (int64_t route = 0; route < routes; route++) {
        if (job->experts[route] == NO_EXPERT) continue;
        if (!in_range(context, job->experts[route], count)) return false;
        places[job->experts[route]]++;
    }
    for (int64_t expert = 0, first = 0; expert < count; expert++) {
        const int64_t end = first + places[expert], matrix = slot_of ? slot_of[expert] : expert;
        if (matrix < 0 && end > first && part == ALL_EXPERTS) {
            context->fault = (Fault){.kind = MISSING_EXPERT, .value = expert};
            return false;
        }
        for (int64_t at = places[expert] = first; at < end && matrix >= 0; at += BAND)
            job->bands[job->band_count++] = (Band){matrix, min(BAND, end - at), at, sources + at};
        first = end;
    }
    for (int64_t route = 0; route < routes; route++) {
        if (job->experts[route] == NO_EXPERT) continue;
        const int64_t at = places[job->experts[route]]++;
        job->routes[at] = route, sources[at] = route / share;
    }
    return true;
}

static void expert_gated_task(void *context, int64_t begin, int64_t end, int thread) {
    const Experts *job = context;
    Products products;
    for (int64_t item = begin; item < end; item++) {
        const Band *band = &job->bands[item / job->strips];
        const int64_t first = item % job->strips * job->projection.strip;
        const int64_t columns = min(job->projection.strip, job->width - first);
        project_gated_strip(&job->projection, job->gating, band, first, columns, thread, &products);
        for (int64_t r = 0; r < band->rows; r++)
            store_products(job->out + job->routes[band->first + r] * job->width + first, products.values[r],
                           columns);
    }
}

static void expert_gated_linear(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *experts = &operands[1], *stacks = &operands[2];
    Experts job = {.width = outputs_of(stacks),
                   .gating = gating_of(options),
                   .out = (float *)operands[options->inputs].data};
    if (!group_routes(context, &job, experts, stacks->shape[0], experts->shape[1], options)) return;
    int32_t *copy = (int32_t *)options->integers[ROUTES_COPY];
    for (int64_t route = 0; copy && route < experts->size; route++) copy[route] = (int32_t)job.experts[route];
    if (!open_projection(context, &job.projection, &operands[0], stacks, 2, job.band_count)) return;
    if (options->inputs > 4) job.projection.biases = &operands[4];
    for (int64_t route = 0; route < experts->size; route++)
        if (job.experts[route] == NO_EXPERT) memset(job.out + route * job.width, 0, 4 * (size_t)job.width);
    job.strips = ceil_div(job.width, job.projection.strip);
    parallel_for(context->pool, job.band_count * job.strips, strips_in_task(&job.projection, 1),
                 expert_gated_task, &job);
}

// An item is a strip of the output, to which every band adds. A row thus sums its experts in the order of
// their ids, whatever the other rows chose. Each gated product is rounded before it is added, so that an
// expert cache, which gets them one by one, can make the same sum.
static void expert_mix_task(void *context, int64_t begin, int64_t end, int thread) {
    const Experts *job = context;
    Products products;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item * job->projection.strip;
        const int64_t columns = min(job->projection.strip, job->width - first);
        for (int64_t row = 0; row < job->rows; row++) {
            float nothing = 0;  // NaN for a row that the router could not place
            for (int64_t route = row * job->k; route < (row + 1) * job->k; route++)
                if (job->experts[route] == NO_EXPERT) nothing += 0 * job->gates[route];
            for (int64_t n = 0; n < columns; n++) job->out[row * job->width + first + n] = nothing;
        }
        for (const Band *band = job->bands; band < job->bands + job->band_count; band++) {
            if (!job->route_outputs)
                project_strip(&job->projection, 0, band, first, columns, thread, &products);
            for (int64_t r = 0; r < band->rows; r++) {
                const int64_t route = job->routes[band->first + r];
                const vf gate = vf_splat(job->gates[route]);
                float *out = job->out + route / job->k * job->width + first;
                if (job->route_outputs) {
                    const float *kept = job->route_outputs + route * job->width + first;
                    for (int64_t n = 0; n < columns; n += LANES)
                        vf_store(products.values[r] + n, vf_load_part(kept + n, columns - n, 0));
                }
                for (int64_t n = 0; n < columns; n += LANES) {
                    const vf so_far = vf_load_part(out + n, columns - n, 0);
                    vf_store_part(out + n, columns - n,
                                  vf_add(so_far, vf_mul(gate, vf_load(products.values[r] + n))));
                }
            }
        }
    }
}

static void round_bands_task(void *context, int64_t begin, int64_t end, int thread) {
    const Experts *job = context;
    const Projection *projection = &job->projection;
    const int64_t depth = projection->depth;
    for (const Band *band = job->bands + begin; band < job->bands + end; band++)
        for (const int64_t *row = band->sources; row < band->sources + band->rows; row++)
            round_blocks(projection->weights->dtype, projection->x + *row * depth, depth / BLOCK,
                         projection->rounded[0] + *row * depth / BLOCK);
}

static void expert_wave_task(void *context, int64_t begin, int64_t end, int thread) {
    const Experts *job = context;
    Products products;
    for (int64_t item = begin; item < end; item++) {
        const Band *band = &job->bands[item / job->strips];
        const int64_t first = item % job->strips * job->projection.strip;
        const int64_t columns = min(job->projection.strip, job->width - first);
        project_strip(&job->projection, 0, band, first, columns, thread, &products);
        for (int64_t r = 0; r < band->rows; r++)
            store_products(job->route_outputs + job->routes[band->first + r] * job->width + first,
                           products.values[r], columns);
    }
}

// Only the rows of this wave's routes have values yet, so only those are rounded.
static void expert_wave(Context *context, Experts *job, const Tensor *x, const Tensor *stack) {
    if (in_blocks(stack->dtype))
        job->projection.rounded[0] = temporary(context, x->size / BLOCK * (int64_t)sizeof(ActivationBlock));
    if (context->fault.kind) return;
    if (in_blocks(stack->dtype))
        parallel_for(context->pool, job->band_count, job->rows > 1 ? 1 : job->k, round_bands_task, job);
    job->strips = ceil_div(job->width, job->projection.strip);
    parallel_for(context->pool, job->band_count * job->strips, strips_in_task(&job->projection, 1),
                 expert_wave_task, job);
}

static void expert_linear(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *stack = &operands[3];
    const LayerPart part = (LayerPart)options->integers[LAYER_PART];
    Experts job = {.width = outputs_of(stack),
                   .gates = as_floats(context, &operands[2]),
                   .out = (float *)operands[options->inputs].data,
                   .route_outputs = part == ALL_EXPERTS ? NULL : (float *)options->integers[ROUTE_OUTPUTS]};
    if (!group_routes(context, &job, &operands[1], stack->shape[0], 1, options)) return;
    if (part == ALL_EXPERTS)
        open_projection(context, &job.projection, &operands[0], stack, 1, 1);
    else
        job.projection = plan_projection(context, &operands[0], stack, 1, 1);
    if (context->fault.kind) return;
    if (options->inputs > 4) job.projection.biases = &operands[4];
    if (part == ONE_WAVE)
        expert_wave(context, &job, &operands[0], stack);
    else
        parallel_for(context->pool, ceil_div(job.width, job.projection.strip),
                     strips_in_task(&job.projection, operands[1].size), expert_mix_task, &job);
}
