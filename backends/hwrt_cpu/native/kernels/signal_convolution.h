// Convolution along one axis, with samples in the lanes and no patches.
//
// A thread copies the samples that a band reads once, as [channel][phase of the stride][sample], with their
// padding and their LeakyRelu. Any tap of 16 neighbouring windows is then one vector load from that copy.
#pragma once

#include "wide_convolution.h"

enum {
    SIGNAL_FLOATS = 1 << 16,  // of a band's copy, so that it stays in the second-level cache
    LONGEST_BAND = 512,
    LONGEST_REACH = 1024,  // how many samples of a phase a window may span
};

typedef struct {
    StripItems items;
    float slope;
    int64_t phases, pitch;  // the pitch is from one phase to the next
    int64_t *offsets;       // of each tap of each channel in the copy
} Signal;

static int64_t reach_in_phase(const Slide *slide) { return (span_of(slide) - 1) / slide->stride; }

static void rectify(const float *from, int64_t count, float slope, float *to) {
    for (int64_t i = 0; i < count; i++) to[i] = choose(from[i] > 0, from[i], from[i] * slope);
}

static void copy_band(const Signal *job, int64_t matrix, Range band, float *copy) {
    enum { CHANNELS_AHEAD = 2 };
    const Convolution *layer = job->items.layer;
    const Slide *slide = &layer->across;
    const int64_t count = round_up(band.end - band.first, LANES) + reach_in_phase(slide);
    for (int64_t phase = 0; phase < job->phases; phase++) {
        const int64_t start = band.first * slide->stride + phase - slide->before;
        const Range xs = inside(start, slide->stride, count, slide->length);
        const int64_t copied = xs.end - xs.first;
        for (int64_t c = 0; c < layer->inputs; c++) {
            float *line = copy + (c * job->phases + phase) * job->pitch, *to = line + xs.first;
            if (xs.first) memset(line, 0, 4 * (size_t)xs.first);
            if (xs.end < count) memset(line + xs.end, 0, 4 * (size_t)(count - xs.end));
            if (!copied) continue;
            const float *from =
                layer->x + (matrix * layer->inputs + c) * slide->length + start + xs.first * slide->stride;
            for (int64_t i = 0; slide->stride == 1 && i < copied; i += LANES)
                prefetch(from + i, 4 * CHANNELS_AHEAD * slide->length);
            if (slide->stride > 1 || job->slope == 1) copy_pixels(from, slide->stride, copied, to), from = to;
            if (job->slope != 1) rectify(from, copied, job->slope, to);
        }
    }
}

static void signal_task(void *context, int64_t begin, int64_t end, int thread) {
    const Signal *job = context;
    float *copy = own_memory(&job->items, thread);
    for (int64_t number = begin; number < end; number++) {
        const StripItem item = take_item(&job->items, number, thread);
        if (item.is_new) copy_band(job, item.matrix, band_of(&job->items, &item), copy);
        const int64_t lead = 4 * job->phases * job->pitch;
        convolve_band(&job->items, &item, (BandPixels){copy, job->offsets, lead}, thread);
    }
}

// Whether the image is one row, whose windows are near enough to each other to share a copy.
static bool is_signal(const Convolution *layer) {
    const Slide *down = &layer->down, *across = &layer->across;
    return down->length * down->windows * down->taps == 1 && !down->before && layer->inputs &&
           reach_in_phase(across) <= LONGEST_REACH && min(across->stride, span_of(across)) <= across->taps;
}

// The filters are float32.
static void convolve_signal(Context *context, const Convolution *layer, float slope) {
    const Slide *slide = &layer->across;
    const int64_t panels = ceil_div(slide->windows, LANES), reach = reach_in_phase(slide);
    Signal job = {{layer, .strip = LANES, .strips = ceil_div(layer->outputs, LANES)},
                  slope,
                  min(slide->stride, span_of(slide))};
    const int64_t lines = layer->inputs * job.phases;
    const int64_t most = min(max(SIGNAL_FLOATS / lines - reach, FEWEST_PIXELS), LONGEST_BAND) / LANES;
    job.items.bands = ceil_div(panels, most);
    job.items.band = ceil_div(panels, job.items.bands) * LANES;
    job.pitch = pitch_for(job.items.band + reach);
    job.items.own_floats = lines * job.pitch;
    if (!(job.offsets = temporary(context, 8 * last_axis(&layer->filters)))) return;
    for (int64_t tap = 0; tap < slide->taps; tap++) {
        const int64_t at = tap * slide->dilation, first = at % slide->stride * job.pitch + at / slide->stride;
        for (int64_t c = 0; c < layer->inputs; c++)
            job.offsets[c * slide->taps + tap] = first + c * job.phases * job.pitch;
    }
    run_items(context, &job.items, layer->images * layer->groups, signal_task);
}
