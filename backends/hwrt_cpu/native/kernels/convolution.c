// Conv2d. Each group of each image is a product of its filters by its patches, which are gathered a block
// at a time and never held whole. Filters that read one channel go as a stencil instead.
#include "blocked_product.h"
#include "convert.h"
#include "stencil.h"

enum { MOST_DEPTHWISE_FILTERS = 4 };

typedef struct {
    Slide down, across;
    const float *x, *weights, *bias;
    int64_t groups, inputs, outputs;  // the last two are the channels of one group
} Convolution;

static Left filters_of(const void *source, int64_t matrix) {
    const Convolution *job = source;
    const int64_t first = matrix % job->groups * job->outputs;
    return (Left){job->weights + first * job->inputs * job->down.taps * job->across.taps,
                  job->bias ? job->bias + first : NULL};
}

// Pixels that one tap reads from a row of the image, and where they go in a row of the block.
typedef struct {
    int64_t from, to, count;
} PixelRun;

// Returns the count of runs. Those that follow each other on both sides are joined.
static int64_t find_runs(const Convolution *job, const Block *block, int64_t tap, PixelRun *runs) {
    const Slide *down = &job->down, *across = &job->across;
    const int64_t top = tap / across->taps * down->dilation - down->before,
                  left = tap % across->taps * across->dilation - across->before;
    const Range ys = inside(top, down->stride, down->windows, down->length);
    const Range xs = inside(left, across->stride, across->windows, across->length);
    const int64_t end = block->column + block->columns;
    int64_t count = 0;
    for (int64_t y = max(ys.first, block->column / across->windows); y < ys.end && y * across->windows < end;
         y++) {
        const int64_t row = y * across->windows, x = max(xs.first, block->column - row);
        const PixelRun run = {(top + y * down->stride) * across->length + left + x * across->stride,
                              row + x - block->column, min(xs.end, end - row) - x};
        PixelRun *last = count ? &runs[count - 1] : NULL;
        if (run.count <= 0) continue;
        if (last && last->to + last->count == run.to && last->from + last->count * across->stride == run.from)
            last->count += run.count;
        else
            runs[count++] = run;
    }
    return count;
}

// A tap at a time, since all channels share its runs and its padding.
static void gather_patches(const void *source, const Block *block) {
    const Convolution *job = source;
    const int64_t taps = job->down.taps * job->across.taps, pixels = job->down.length * job->across.length;
    for (int64_t first = 0; first < min(taps, block->depth); first++) {
        PixelRun runs[BLOCK_COLUMNS];
        const int64_t count = find_runs(job, block, (block->k + first) % taps, runs);
        const bool in_place = count == 1 && runs[0].count == block->columns && job->across.stride == 1;
        // Rows are filled several at once, so that their small stores have landed before they are loaded.
        enum { AT_ONCE = 4 };
        _Alignas(ALIGNMENT) float rows[AT_ONCE][BLOCK_COLUMNS] = {0};
        const float *plane = job->x + (block->matrix * job->inputs + (block->k + first) / taps) * pixels;
        for (int64_t k = first; k < block->depth; k += AT_ONCE * taps, plane += AT_ONCE * pixels) {
            const int64_t channels = min(AT_ONCE, ceil_div(block->depth - k, taps));
            for (int64_t c = 0; c < channels && !in_place; c++)
                for (const PixelRun *run = runs; run < runs + count; run++)
                    copy_pixels(plane + c * pixels + run->from, job->across.stride, run->count,
                                rows[c] + run->to);
            for (int64_t c = 0; c < channels; c++)
                place_row(block, k + c * taps, in_place ? plane + c * pixels + runs[0].from : rows[c]);
        }
    }
}

// Its own integer is the count of groups.
static void convolve(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *weight = &operands[1], *out = &operands[options->inputs];
    const int64_t groups = options->integers[OWN_INTEGER], images = extent(x, 0, x->rank - 3);
    const Convolution job = {
        slide_of(x, out, options, DOWN),
        slide_of(x, out, options, ACROSS),
        as_floats(context, x),
        as_floats(context, weight),
        optional_floats(context, operands, options, 2),
        groups,
        weight->shape[1],
        weight->shape[0] / groups,
    };
    if (context->fault.kind || !out->size) return;
    const Stencil depthwise = {
        WEIGHTED,    job.down, job.across,       job.x,      (float *)out->data, images * weight->shape[0],
        job.weights, job.bias, weight->shape[0], job.outputs};
    if (job.inputs == 1 && job.outputs <= MOST_DEPTHWISE_FILTERS && run_stencil(context, depthwise)) return;
    blocked_product(
        context, (BlockedProduct){&job, filters_of, gather_patches, (float *)out->data, images * groups,
                                  job.outputs, extent(weight, 1, 4), job.down.windows * job.across.windows});
}
