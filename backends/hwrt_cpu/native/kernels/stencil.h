// Windows over one channel at a time: the pools, and depthwise convolution.
//
// An item is a band of one plane's output rows. It copies the rows that it reads into a padded scratch,
// each split by the stride into phases, so that any tap of 16 neighbouring windows is one vector load.
#pragma once

#include "epilogue.h"
#include "slides.h"

enum { STENCIL_FLOATS = 1 << 13, MOST_STENCIL_FLOATS = 1 << 20 };

typedef enum { WEIGHTED, LARGEST_TAP, AVERAGE } Combination;

typedef struct {
    Combination combination;
    Slide down, across;
    const float *x;
    float *out;
    int64_t planes;
    const float *weights, *bias;   // for WEIGHTED; the bias may be NULL
    int64_t channels, multiplier;  // for WEIGHTED: those of the output, and how many read each of the input's
    const Epilogue *epilogue;      // for WEIGHTED: NULL, or what follows the bias
    const float *heights, *widths;  // for AVERAGE: the taps that count, for each row and column of windows

    int64_t phases, phase_floats, pitch, band, bands, scratch_floats;
    int64_t *offsets;  // of each tap in the scratch
    float *scratch;
} Stencil;

static void pad_rows(const Stencil *job, const float *plane, int64_t first, int64_t rows, float *scratch) {
    const Slide *across = &job->across;
    const int64_t floats = rows * job->pitch + LANES;
    const vf padding = vf_splat(job->combination == LARGEST_TAP ? -INFINITY : 0);
    for (int64_t i = 0; i < floats; i += LANES) vf_store(scratch + i, padding);
    const Range ys = inside(first, 1, rows, job->down.length);
    for (int64_t phase = 0; phase < job->phases; phase++) {
        const int64_t start = phase - across->before;
        const Range xs = inside(start, across->stride, job->phase_floats, across->length);
        for (int64_t y = ys.first; y < ys.end && xs.first < xs.end; y++)
            copy_pixels(plane + (first + y) * across->length + start + xs.first * across->stride,
                        across->stride, xs.end - xs.first,
                        scratch + y * job->pitch + phase * job->phase_floats + xs.first);
    }
}

// Neighbouring rows go together, since the taps of one wait for each other.
INLINE void combine_rows(const Stencil *job, const float *scratch, int64_t channel, int64_t y, float *out,
                         const Combination combination, const int rows) {
    const int64_t taps = job->down.taps * job->across.taps, width = job->across.windows;
    const int64_t step = job->down.stride * job->pitch;
    const vf start = vf_splat(combination == LARGEST_TAP ? -INFINITY : job->bias ? job->bias[channel] : 0);
    for (int64_t x = 0; x < width; x += LANES) {
        vf total[4] = {start, start, start, start};
        for (int64_t tap = 0; tap < taps; tap++) UNROLL for (int r = 0; r < rows; r++) {
                const vf pixels = vf_load(scratch + job->offsets[tap] + r * step + x);
                if (combination == WEIGHTED)
                    total[r] = vf_fma(vf_splat(job->weights[channel * taps + tap]), pixels, total[r]);
                else
                    total[r] =
                        combination == AVERAGE ? vf_add(total[r], pixels) : vf_max_or_nan(total[r], pixels);
            }
        UNROLL for (int r = 0; r < rows; r++) {
            if (combination == AVERAGE)
                total[r] = vf_div(total[r], vf_mul(vf_splat(job->heights[y + r]),
                                                   vf_load_part(job->widths + x, width - x, 1)));
            vf_store_part(out + r * width + x, width - x, total[r]);
        }
    }
}

INLINE void combine_band(const Stencil *job, const float *scratch, int64_t plane, int64_t first, int64_t rows,
                         const Combination combination) {
    const int64_t step = job->down.stride * job->pitch, width = job->across.windows,
                  channel = plane % job->channels;
    float *out = job->out + (plane * job->down.windows + first) * width;
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4)
        combine_rows(job, scratch + r * step, channel, first + r, out + r * width, combination, 4);
    for (; r < rows; r++)
        combine_rows(job, scratch + r * step, channel, first + r, out + r * width, combination, 1);
}

static void stencil_task(void *context, int64_t begin, int64_t end, int thread) {
    const Stencil *job = context;
    const Slide *down = &job->down;
    float *scratch = job->scratch + thread * job->scratch_floats;
    for (int64_t item = begin; item < end; item++) {
        const int64_t plane = item / job->bands, first = item % job->bands * job->band,
                      rows = min(job->band, down->windows - first);
        pad_rows(job, job->x + plane / job->multiplier * down->length * job->across.length,
                 first * down->stride - down->before, (rows - 1) * down->stride + span_of(down), scratch);
        switch (job->combination) {
        case WEIGHTED: combine_band(job, scratch, plane, first, rows, WEIGHTED); break;
        case LARGEST_TAP: combine_band(job, scratch, plane, first, rows, LARGEST_TAP); break;
        case AVERAGE: combine_band(job, scratch, plane, first, rows, AVERAGE); break;
        }
        const int64_t width = job->across.windows, at = (plane * down->windows + first) * width;
        if (job->epilogue)
            finish_sums(job->epilogue, (Sums){job->out + at, 0, 1, rows * width, at, .bias = BIASED});
    }
}

// Does nothing, and returns false, if one row of windows would need too much scratch.
static bool run_stencil(Context *context, Stencil job) {
    const Slide *down = &job.down, *across = &job.across;
    job.phases = min(across->stride, span_of(across));
    job.phase_floats = across->windows + (span_of(across) - 1) / across->stride;
    job.pitch = job.phases * job.phase_floats;
    if (span_of(down) > MOST_STENCIL_FLOATS / job.pitch) return false;
    job.band = min(down->windows, max(STENCIL_FLOATS / job.pitch - span_of(down), 0) / down->stride + 1);
    job.bands = ceil_div(down->windows, job.band);
    job.scratch_floats = round_up(((job.band - 1) * down->stride + span_of(down)) * job.pitch + LANES, LANES);
    job.scratch = temporary(context, 4 * job.scratch_floats * pool_threads(context->pool));
    job.offsets = temporary(context, 8 * down->taps * across->taps);
    if (context->fault.kind) return true;
    for (int64_t tap = 0; tap < down->taps * across->taps; tap++) {
        const int64_t y = tap / across->taps * down->dilation, x = tap % across->taps * across->dilation;
        job.offsets[tap] = y * job.pitch + x % across->stride * job.phase_floats + x / across->stride;
    }
    parallel_for(context->pool, job.planes * job.bands, grain_for(2 * job.scratch_floats), stencil_task,
                 &job);
    return true;
}
