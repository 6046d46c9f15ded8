// Linear, FusedLinear, QkvProjection and GatedLinear. Items go strip by strip within a band.
#include "epilogue.h"
#include "gating.h"

typedef struct {
    Projection projection;
    const Tensor *outputs;
    const Gating *gating;  // if it is given, the two weights make one output
    int64_t band;          // its rows
    int64_t strips;        // in a band
    Epilogue epilogue;
} Layer;

// Finishes an item's rows as its tiles complete them. The next tile then hides the stores' wait for memory.
typedef struct {
    Progress progress;
    Epilogue epilogue;
    Sums sums;
    int64_t done;
} Finishing;

static void finish_rows(Progress *progress, int64_t rows) {
    Finishing *self = (Finishing *)progress;
    Sums sums = self->sums;
    const float *residual = self->epilogue.residual;
    for (int64_t r = rows; residual && r < min(rows + FLOAT_TILE_ROWS, sums.rows); r++)
        for (int64_t n = 0; n < sums.columns; n += LANES)
            prefetch(residual, 4 * (sums.at + r * sums.out_pitch + n));
    sums.values += self->done * sums.pitch, sums.at += self->done * sums.out_pitch;
    sums.rows = rows - self->done, self->done = rows;
    finish_sums(&self->epilogue, sums);
}

static void layer_task(void *context, int64_t begin, int64_t end, int thread) {
    const Layer *job = context;
    const Projection *projection = &job->projection;
    const Tensor *weights = projection->weights;
    Products products;
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / job->strips * job->band;
        Band band = {.rows = min(job->band, projection->rows - row), .first = row};
        int64_t first = item % job->strips * projection->strip;
        int which = 0;
        while (first >= weights[which].shape[0])
            first -= round_up(weights[which++].shape[0], projection->strip);
        const int64_t width = weights[which].shape[0], columns = min(projection->strip, width - first);
        Finishing finishing = {{finish_rows},
                               job->epilogue,
                               {*products.values, WIDEST_STRIP, band.rows, columns, row * width + first,
                                width, first, BY_COLUMN}};
        finishing.epilogue.out = (float *)job->outputs[which].data;
        if (!job->gating && !projection->biases) band.progress = &finishing.progress;

        if (job->gating)
            project_gated_strip(projection, *job->gating, &band, first, columns, thread, &products);
        else
            project_strip(projection, which, &band, first, columns, thread, &products);
        finish_rows(&finishing.progress, band.rows);
    }
}

static void project(Context *context, const Tensor *operands, const Options *options, int count,
                    const Gating *gating) {
    const Tensor *x = &operands[0], *weights = &operands[1];
    const int64_t rows = extent(x, 0, x->rank - 1), bands = ceil_div(rows, BAND);
    Layer job = {.outputs = operands + options->inputs, .gating = gating, .band = BAND};
    if (count == 1) job.epilogue = epilogue_of(context, operands, options, options->integers[0]);
    // A last band of a few rows would wait for all the weights once more.
    if (bands && !in_blocks(weights->dtype))
        job.band = min(BAND, round_up(ceil_div(rows, bands), FLOAT_TILE_ROWS));
    if (!open_projection(context, &job.projection, x, weights, count, bands)) return;
    if (count > 1 && options->inputs > 1 + count) job.projection.biases = weights + count;
    for (int i = 0; i < (gating ? 1 : count); i++)
        job.strips += ceil_div(weights[i].shape[0], job.projection.strip);
    parallel_for(context->pool, ceil_div(rows, job.band) * job.strips, strips_in_task(&job.projection, rows),
                 layer_task, &job);
}

// Its integer is the activation.
static void linear(Context *context, const Tensor *operands, const Options *options) {
    project(context, operands, options, 1, NULL);
}
static void gated_linear(Context *context, const Tensor *operands, const Options *options) {
    const Gating gating = gating_of(options);
    project(context, operands, options, 2, &gating);
}
static void qkv_projection(Context *context, const Tensor *operands, const Options *options) {
    project(context, operands, options, 3, NULL);
}
