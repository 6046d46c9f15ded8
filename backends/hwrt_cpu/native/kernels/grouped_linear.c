// GroupedLinear. An item is a strip of one group's outputs for a band of rows.
//
// A part of a row meets only one small matrix, so the thread that multiplies it also rounds it. A rounded
// copy of all of x would not stay in the cache.
#include "projection.h"

typedef struct {
    Projection projection;  // whose x has a row for each group of each row
    int64_t groups, width, strips;
    ActivationBlock *rounded;  // a band for each thread, if the weights are in blocks
    float *out;
} GroupedLayer;

static void grouped_linear_task(void *context, int64_t begin, int64_t end, int thread) {
    const GroupedLayer *job = context;
    Projection projection = job->projection;
    const int64_t blocks = projection.depth / BLOCK, bands = ceil_div(projection.rows, BAND);
    if (job->rounded) projection.rounded[0] = job->rounded + thread * BAND * blocks;
    Products products;
    int64_t sources[BAND];
    for (int64_t item = begin; item < end; item++) {
        const int64_t group = item / job->strips / bands, row = item / job->strips % bands * BAND;
        const int64_t first = item % job->strips * projection.strip;
        const int64_t columns = min(projection.strip, job->width - first);
        const Band band = {group, min(BAND, projection.rows - row), .sources = job->rounded ? NULL : sources};
        for (int64_t r = 0; (item == begin || !first) && r < band.rows; r++) {
            sources[r] = (row + r) * job->groups + group;
            if (job->rounded)
                round_blocks(projection.weights->dtype, projection.x + sources[r] * projection.depth, blocks,
                             projection.rounded[0] + r * blocks);
        }
        multiply_strip(&projection, 0, &band, first, columns, thread, &products);
        for (int64_t r = 0; r < band.rows; r++)
            store_products(job->out + sources[r] * job->width + first, products.values[r], columns);
    }
}

static void grouped_linear(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *stack = &operands[1], *out = &operands[2];
    if (!out->size) return;
    const int64_t threads = pool_threads(context->pool),
                  pairs = ceil_div(x->shape[0], BAND) * stack->shape[0];
    GroupedLayer job = {plan_projection(context, x, stack, 1, pairs), stack->shape[0], outputs_of(stack),
                        .out = (float *)out->data};
    job.strips = ceil_div(job.width, job.projection.strip);
    if (in_blocks(stack->dtype))
        job.rounded =
            temporary(context, threads * BAND * (last_axis(stack) / BLOCK) * (int64_t)sizeof *job.rounded);
    if (context->fault.kind) return;
    // Each task rounds its rows, so it takes a group's strips together unless that would leave threads idle.
    const int64_t together = ceil_div(job.strips, ceil_div(2 * threads, pairs));
    parallel_for(context->pool, pairs * job.strips,
                 round_up(strips_in_task(&job.projection, x->shape[0]), together), grouped_linear_task, &job);
}
