// Depthwise convolution whose padding keeps the width, or halves it at a stride of 2.
//
// The lanes run on from one row into the next, so a narrow image wastes none. A thread copies what an item
// reads as [phase of the strides][row][column], with rows as wide as the output's, and zeros above and below.
// Any tap of 16 neighbouring windows is then one load. At the sides it reads the next row, and is masked.
#pragma once

#include "folds.h"
#include "patches.h"

enum { DEPTHWISE_FLOATS = 1 << 12, WIDEST_DEPTHWISE = 1 << 10, LONGEST_DEPTHWISE_SPAN = 64 };

// An item is a band of rows of one plane, or all of a few small planes.
typedef struct {
    const Convolution *layer;
    int64_t planes, together, band, bands;
    int64_t phase_floats, plane_floats, scratch_floats;
    int64_t *offsets;  // of each tap in a plane's copy, as [column][row]
    int32_t *masks;    // [column of the filter][pixel of a band]: all ones where it is inside the image
    int64_t mask_pitch;
    float *scratch;
} Depthwise;

INLINE vf masked(vf x, const int32_t *mask) {
    const vi kept = vi_and(vi_load(&x), vi_load(mask));
    memcpy(&x, &kept, sizeof x);
    return x;
}

INLINE void clear_vectors(float *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) vf_store(to + i, vf_settled(vf_splat(0)));
}

// Whole vectors are stored, in order, so each store may spill into what the next one overwrites.
INLINE void copy_phases(const Depthwise *job, const float *plane, int64_t top, int64_t count, Range ys,
                        float *to, const int stride) {
    const Convolution *layer = job->layer;
    const int64_t length = layer->across.length, width = layer->across.windows, apart = job->phase_floats;
    if (stride == 1) {
        const int64_t floats = (ys.end - ys.first) * width;
        const float *from = plane + (top + ys.first) * width;
        clear_vectors(to, ys.first * width), to += ys.first * width;
        for (int64_t i = 0; i < floats; i += LANES) vf_store(to + i, vf_load_part(from + i, floats - i, 0));
        clear_vectors(to + floats, (count - ys.end) * width);
        return;
    }
    const float *end = layer->x + job->planes * layer->down.length * length;
    for (int64_t y = 0; y < count; y++) {
        float *evens = to + (y & 1) * 2 * apart + (y >> 1) * width, *odds = evens + apart;
        if (y < ys.first || y >= ys.end) {
            clear_vectors(evens, width), clear_vectors(odds, width);
            continue;
        }
        const float *from = plane + (top + y) * length;
        if (end - from < length + 2 * LANES) {
            copy_pixels(from, 2, width, evens), copy_pixels(from + 1, 2, length / 2, odds);
            continue;
        }
        for (int64_t x = 0; x < width; x += LANES, from += 2 * LANES) {
            const vf first = vf_load(from), second = vf_load(from + LANES);
            vf_store(evens + x, vf_evens(first, second)), vf_store(odds + x, vf_odds(first, second));
        }
    }
}

// What the planes of an item share.
typedef struct {
    int64_t count;  // of each one's outputs
    const int64_t *offsets;
    const int32_t *masks;
    int64_t mask_pitch, rows, columns;  // the last two are the filter's
    vf low, high;
} Weighing;

// One plane of an item. What follows `ahead` is prefetched.
typedef struct {
    const float *copy, *weights, *ahead;
    float bias, *out;
} WeighedPlane;

// `side` is that of a square filter that is worth unrolling, or 0.
INLINE void weigh_plane(const Weighing *w, WeighedPlane p, const int stride, const int side) {
    const int64_t rows = side ? side : w->rows, columns = side ? side : w->columns;
    float held[9];  // Copies that no store can change stay in registers.
    int64_t held_offsets[9];
    UNROLL for (int tap = 0; tap < side * side; tap++) held[tap] = p.weights[tap], held_offsets[tap] = w->offsets[tap];
    const float *weights = side ? held : p.weights;
    const int64_t *offsets = side ? held_offsets : w->offsets;
    for (int64_t i = 0; i < w->count; i += LANES) {
        UNROLL for (int n = 0; n < stride * stride; n++) prefetch(p.ahead, 4 * (i * stride * stride + n * LANES));
        vf total = vf_splat(p.bias);
        _Pragma("GCC unroll 3") for (int64_t x = 0; x < columns; x++) {
            vf sum = vf_mul(vf_splat(weights[x]), vf_load(p.copy + offsets[x * rows] + i));
            _Pragma("GCC unroll 2") for (int64_t y = 1; y < rows; y++)
                sum = vf_fma(vf_splat(weights[y * columns + x]), vf_load(p.copy + offsets[x * rows + y] + i), sum);
            total = vf_add(total, masked(sum, w->masks + x * w->mask_pitch + i));
        }
        vf_store_part(p.out + i, w->count - i, vf_min(w->high, vf_max(w->low, total)));
    }
}

// The same for 3 × 3 neighbours at a stride of 1. It loads each row once, and shifts the columns' sums.
INLINE void weigh_neighbours(const Weighing *w, WeighedPlane p) {
    const float *top = p.copy + w->offsets[3], *middle = p.copy + w->offsets[4], *bottom = p.copy + w->offsets[5];
    vf weights[9], sums[3], left = vf_splat(0);
    UNROLL for (int tap = 0; tap < 9; tap++) weights[tap] = vf_splat(p.weights[tap]);
    UNROLL for (int x = 0; x < 3; x++)
        sums[x] = vf_fma(weights[6 + x], vf_load(bottom),
                         vf_fma(weights[3 + x], vf_load(middle), vf_mul(weights[x], vf_load(top))));
    for (int64_t i = 0; i < w->count; i += LANES) {
        prefetch(p.ahead, 4 * i);
        vf total = vf_add(vf_splat(p.bias), masked(vf_one_before(left, sums[0]), w->masks + i));
        total = vf_add(total, sums[1]), left = sums[0];
        const vf right = sums[2], a = vf_load(top + i + LANES), b = vf_load(middle + i + LANES),
                 c = vf_load(bottom + i + LANES);
        UNROLL for (int x = 0; x < 3; x++)
            sums[x] = vf_fma(weights[6 + x], c, vf_fma(weights[3 + x], b, vf_mul(weights[x], a)));
        total = vf_add(total, masked(vf_one_after(right, sums[2]), w->masks + 2 * w->mask_pitch + i));
        vf_store_part(p.out + i, w->count - i, vf_min(w->high, vf_max(w->low, total)));
    }
}

INLINE void depthwise_item(const Depthwise *job, int64_t item, float *scratch, const int stride) {
    const Convolution *layer = job->layer;
    const Slide *down = &layer->down, *across = &layer->across;
    const Epilogue *epilogue = &layer->epilogue;
    const int64_t first = item / job->bands * job->together, planes = min(job->together, job->planes - first);
    const int64_t row = item % job->bands * job->band, rows = min(job->band, down->windows - row);
    const int64_t top = row * stride - down->before, read = (rows - 1) * stride + span_of(down);
    const int64_t pixels = down->length * across->length, count = rows * across->windows;
    const int64_t at = (first * down->windows + row) * across->windows;
    const Range ys = inside(top, 1, read, down->length);
    const float *x = layer->x + first * pixels;
    for (int64_t n = 0; n < planes; n++)
        copy_phases(job, x + n * pixels, top, read, ys, scratch + n * job->plane_floats, stride);
    const float *ahead = x + (planes - 1) * pixels + min(max(top + read, 0), down->length) * across->length;
    const bool clamps = epilogue->activation == CLAMP && !epilogue->residual;
    const Weighing weighing = {count, job->offsets, job->masks, job->mask_pitch, down->taps, across->taps,
                               vf_splat(clamps ? epilogue->first : -INFINITY),
                               vf_splat(clamps ? epilogue->second : INFINITY)};
    const bool is_small = down->taps == 3 && across->taps == 3;
    const bool shifts = is_small && stride == 1 && across->dilation == 1 && across->before == 1;
    for (int64_t n = 0, channel = first % layer->groups; n < planes; n++) {
        const WeighedPlane plane = {scratch + n * job->plane_floats,
                                    (const float *)layer->filters.data + channel * last_axis(&layer->filters),
                                    ahead + n * pixels, epilogue->bias ? epilogue->bias[channel] : 0,
                                    epilogue->out + at + n * count};
        if (shifts)
            weigh_neighbours(&weighing, plane);
        else if (is_small)
            weigh_plane(&weighing, plane, stride, 3);
        else
            weigh_plane(&weighing, plane, stride, 0);
        if (++channel == layer->groups) channel = 0;
    }
    if (epilogue->residual)
        finish_sums(epilogue, (Sums){epilogue->out + at, 0, 1, planes * count, at, .bias = BIASED});
    else if (epilogue->activation > CLAMP)
        activate(epilogue, epilogue->out + at, 0, 1, planes * count);
}

static void depthwise_task(void *context, int64_t begin, int64_t end, int thread) {
    const Depthwise *job = context;
    float *scratch = job->scratch + thread * job->scratch_floats + LONGEST_DEPTHWISE_SPAN;
    for (int64_t item = begin; item < end; item++)
        if (job->layer->across.stride == 1)
            depthwise_item(job, item, scratch, 1);
        else
            depthwise_item(job, item, scratch, 2);
}

// The filters are plain float32. A mask would hide the NaN that a weight that is not finite makes of padding.
static bool suits_depthwise(const Convolution *layer) {
    const Slide *down = &layer->down, *across = &layer->across;
    return layer->inputs * layer->outputs == 1 && across->stride <= 2 && down->stride == across->stride &&
           across->windows == ceil_div(across->length, across->stride) && across->windows <= WIDEST_DEPTHWISE &&
           max(max(span_of(down), span_of(across)), across->before) <= LONGEST_DEPTHWISE_SPAN &&
           isfinite(sum_of((const float *)layer->filters.data, layer->filters.size));
}

static void lay_out_taps(const Depthwise *job) {
    const Slide *down = &job->layer->down, *across = &job->layer->across;
    const int64_t stride = across->stride, width = across->windows;
    for (int64_t x = 0; x < across->taps; x++) {
        const int64_t left = x * across->dilation - across->before, phase = left & (stride - 1);
        for (int64_t y = 0, top = 0; y < down->taps; y++, top += down->dilation)
            job->offsets[x * down->taps + y] = (top % stride * stride + phase) * job->phase_floats +
                                               top / stride * width + (left - phase) / stride;
        const Range xs = inside(left, stride, width, across->length);
        int32_t *mask = job->masks + x * job->mask_pitch;
        for (int64_t i = 0; i < width; i++) mask[i] = -(i >= xs.first && i < xs.end);
        for (int64_t done = width; done < job->mask_pitch; done *= 2)
            memcpy(mask + done, mask, 4 * (size_t)min(done, job->mask_pitch - done));
    }
}

static void convolve_depthwise(Context *context, const Convolution *layer) {
    const Slide *down = &layer->down, *across = &layer->across;
    const int64_t width = across->windows, phases = across->stride * across->stride;
    const int64_t reach = (span_of(down) - 1) / down->stride;
    const int64_t most = max(DEPTHWISE_FLOATS / (max(phases, 2) * width), 2 * reach + 1);
    Depthwise job = {layer, layer->images * layer->groups, .bands = ceil_div(down->windows, most)};
    job.band = ceil_div(down->windows, job.bands), job.bands = ceil_div(down->windows, job.band);
    job.phase_floats = round_up((job.band + reach) * width, LANES) + LANES;
    job.plane_floats = phases * job.phase_floats;
    job.together = job.bands > 1 ? 1 : max(1, DEPTHWISE_FLOATS / job.plane_floats);
    job.scratch_floats = job.together * job.plane_floats + 2 * LONGEST_DEPTHWISE_SPAN;
    job.mask_pitch = round_up(job.band * width, LANES);
    job.scratch = temporary(context, 4 * job.scratch_floats * pool_threads(context->pool));
    job.offsets = temporary(context, 8 * down->taps * across->taps);
    job.masks = temporary(context, 4 * across->taps * job.mask_pitch);
    if (context->fault.kind) return;
    lay_out_taps(&job);
    parallel_for(context->pool, ceil_div(job.planes, job.together) * job.bands, grain_for(job.scratch_floats),
                 depthwise_task, &job);
}
