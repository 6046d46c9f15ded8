// MaxPool2d and AvgPool2d.
#include "convert.h"
#include "folds.h"
#include "functions.h"
#include "stencil.h"

// For too few windows to fill a vector, or ones too large for the scratch. An item is a window.
static void windows_task(void *context, int64_t begin, int64_t end, int thread) {
    const Stencil *job = context;
    const Slide *down = &job->down, *across = &job->across;
    const bool averages = job->combination == AVERAGE;
    for (int64_t item = begin; item < end; item++) {
        const int64_t x = item % across->windows, y = item / across->windows % down->windows;
        const int64_t top = y * down->stride - down->before, left = x * across->stride - across->before;
        const Range ys = inside(top, down->dilation, down->taps, down->length);
        const Range xs = inside(left, across->dilation, across->taps, across->length);
        const float *plane = job->x + item / across->windows / down->windows * down->length * across->length;
        // Whole rows that follow each other are one run.
        const int64_t together =
            xs.end - xs.first == across->length && down->dilation == 1 && across->dilation == 1
                ? ys.end - ys.first
                : 1;
        const int64_t count = together * (xs.end - xs.first);
        float total = averages ? 0 : -INFINITY;
        for (int64_t tap = ys.first; tap < ys.end && count; tap += together) {
            const float *run =
                plane + (top + tap * down->dilation) * across->length + left + xs.first * across->dilation;
            if (averages)
                total += sum_of(run, count);
            else if (across->dilation == 1)
                total = larger(total, extreme_of(run, count, 1));
            else
                for (int64_t i = 0; i < count; i++) total = larger(total, run[i * across->dilation]);
        }
        job->out[item] = averages ? total / (job->heights[y] * job->widths[x]) : total;
    }
}

static const float *count_taps(Context *context, const Slide *slide, bool with_padding) {
    float *counts = temporary(context, 4 * slide->windows);
    const int64_t skipped = with_padding ? 0 : slide->before;
    const int64_t length = slide->length + (with_padding ? slide->before + slide->after : 0);
    for (int64_t window = 0; counts && window < slide->windows; window++) {
        const Range taps = inside(window * slide->stride - skipped, slide->dilation, slide->taps, length);
        counts[window] = (float)(taps.end - taps.first);
    }
    return counts;
}

static void pool_planes(Context *context, const Tensor *operands, const Options *options,
                        Combination combination) {
    const Tensor *x = &operands[0], *out = &operands[1];
    if (!out->size) return;
    Stencil job = {combination,
                   slide_of(x, out, options, DOWN),
                   slide_of(x, out, options, ACROSS),
                   as_floats(context, x),
                   (float *)out->data,
                   extent(x, 0, x->rank - 2),
                   .channels = 1,
                   .multiplier = 1};
    if (combination == AVERAGE) {
        job.heights = count_taps(context, &job.down, options->integers[OWN_INTEGER]);
        job.widths = count_taps(context, &job.across, options->integers[OWN_INTEGER]);
    }
    if (context->fault.kind || (job.across.windows > 2 && run_stencil(context, job))) return;
    parallel_for(context->pool, out->size, grain_for(job.down.taps * job.across.taps + 32), windows_task,
                 &job);
}

static void max_pool(Context *context, const Tensor *operands, const Options *options) {
    pool_planes(context, operands, options, LARGEST_TAP);
}

// Its own integer is whether padding counts.
static void average_pool(Context *context, const Tensor *operands, const Options *options) {
    pool_planes(context, operands, options, AVERAGE);
}
