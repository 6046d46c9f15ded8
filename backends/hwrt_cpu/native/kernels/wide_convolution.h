// Convolution of images with enough pixels to fill the lanes, by float32 filters in panels.
//
// The lanes are pixels, as they are in the input and the output, so nothing is turned, and a tile is finished
// in its registers. An item is a band of pixels by one panel of filters. A thread gathers a band's patches
// once for all its panels, unless it can read them in the image.
#pragma once

#include "strip_convolution.h"

enum {
    PIXEL_PANELS = PANELS_AT_ONCE > 1 ? STREAMS : 1,  // in a tile
    WIDEST_BAND = BLOCK_COLUMNS,
    PACE = PANELS_AT_ONCE > 1 ? 2 : 4,  // steps of the depth from one prefetch to the next
};

// A thread's pixels of one band: where those of each step of the depth are, and how far beyond to prefetch.
typedef struct {
    const float *first;
    const int64_t *offsets;
    int64_t lead;
} BandPixels;

// One panel of filters against a band of pixels, over one chunk of the depth.
typedef struct {
    const float *filters;  // [depth][16]
    BandPixels pixels;
    int64_t depth, count;  // the count is of pixels
    int64_t rows;          // how many of the panel's filters there are
    float *out;
    const float *bias, *residual;  // the residual may be NULL
    int64_t plane;                 // floats from one filter's outputs to the next's
    float low, high;
    bool is_first, is_last;  // of the chunks
    uintptr_t ahead, step;   // the next filters, which are prefetched `step` bytes further at each pace
} WideProduct;

INLINE void wide_step(vf sum[][PIXEL_PANELS], const float *a, const float *b, int64_t lead, const int rows,
                      const int panels) {
    vf pixels[PIXEL_PANELS];
    __asm__("" : "+r"(b));
    UNROLL for (int n = 0; n < panels; n++) {
        prefetch(b + n * LANES, 4 * lead);
        pixels[n] = vf_load(b + n * LANES);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const vf weight = vf_splat(a[r]);
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_settled(vf_fma(pixels[n], weight, sum[r][n]));
    }
}

INLINE void finish_tile(const WideProduct *p, vf sum[][PIXEL_PANELS], int64_t filter, int64_t pixel,
                        const int rows, const int panels) {
    const int64_t left = p->count - pixel - (panels - 1) * LANES, live = p->rows - filter, plane = p->plane;
    const bool is_first = p->is_first, is_last = p->is_last;
    const vf low = vf_splat(p->low), high = vf_splat(p->high);
    const float *bias = p->bias + filter, *residual = p->residual;
    float *const out = p->out;
    UNROLL for (int r = 0; r < rows; r++) {
        if (rows == 5 && r > 2 && r >= live) return;
        const int64_t at = (filter + r) * plane + pixel;
        vf *x = sum[r];
        if (!is_first)
            UNROLL for (int n = 0; n < panels; n++)
                x[n] = vf_add(vf_load_part(out + at + n * LANES, n + 1 < panels ? LANES : left, 0), x[n]);
        if (is_last) {
            UNROLL for (int n = 0; n < panels; n++) x[n] = vf_add(x[n], vf_splat(bias[r]));
            if (residual)
                UNROLL for (int n = 0; n < panels; n++)
                    x[n] = vf_add(x[n], vf_load_part(residual + at + n * LANES, n + 1 < panels ? LANES : left, 0));
            UNROLL for (int n = 0; n < panels; n++) x[n] = vf_min(high, vf_max(low, x[n]));
        }
        UNROLL for (int n = 0; n < panels; n++)
            vf_store_part(out + at + n * LANES, n + 1 < panels ? LANES : left, x[n]);
    }
}

INLINE void wide_tile(WideProduct *p, int64_t filter, int64_t pixel, const int rows, const int panels) {
    const int64_t *offset = p->pixels.offsets, *const end = offset + p->depth;
    const int64_t lead = p->pixels.lead, plane = p->plane;
    const float *a = p->filters + filter, *b = p->pixels.first + pixel;
    const uintptr_t step = p->step;
    uintptr_t ahead = p->ahead;
    vf sum[FLOAT_TILE_ROWS][PIXEL_PANELS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);

    // The first steps each prefetch a row of outputs. Its first line was the last of the tile before.
    const float *const out = p->out, *const residual = p->residual && p->is_last ? p->residual : out;
    const int64_t *const settled = offset + min(rows, p->depth);
    NO_UNROLL for (int64_t at = filter * plane + pixel; offset < settled; offset++, a += LANES, at += plane) {
        UNROLL for (int n = 1; n <= panels; n++) {
            prefetch(out, 4 * (at + n * LANES - 1));
            prefetch(residual, 4 * (at + n * LANES - 1));
        }
        wide_step(sum, a, b + *offset, lead, rows, panels);
    }
    for (; end - offset >= PACE; offset += PACE, ahead += step) {
        prefetch((const void *)ahead, 0);
        UNROLL for (int i = 0; i < PACE; i++, a += LANES) wide_step(sum, a, b + offset[i], lead, rows, panels);
    }
    NO_UNROLL for (; offset < end; offset++, a += LANES) wide_step(sum, a, b + *offset, lead, rows, panels);
    p->ahead = ahead;
    finish_tile(p, sum, filter, pixel, rows, panels);
}

// The 16 filters go as 6, 5 and 5. A last panel's go five at a time, unless only one or two are left.
INLINE void wide_tiles(WideProduct *p, int64_t pixel, const int panels) {
    int64_t filter = 0;
    if (p->rows == LANES) wide_tile(p, 0, pixel, 6, panels), filter = 6;
    NO_UNROLL for (; filter + 2 < p->rows; filter += 5) wide_tile(p, filter, pixel, 5, panels);
    NO_UNROLL for (; filter < p->rows; filter++) wide_tile(p, filter, pixel, 1, panels);
}

static void wide_product(WideProduct p) {
    const int64_t panels = ceil_div(p.count, LANES), paces = max(1, (p.depth - FLOAT_TILE_ROWS) / PACE);
    p.ahead = (uintptr_t)(p.filters + p.depth * LANES);
    p.step = (uintptr_t)ceil_div(p.depth * (int64_t)sizeof(vf), 3 * paces * ceil_div(panels, PIXEL_PANELS));
    for (int64_t panel = 0, taken; panel < panels; panel += taken) {
        // A tile of one panel has too few sums, so five end as three and two.
        const int64_t left = panels - panel;
        taken = left == PIXEL_PANELS + 1 ? max(1, PIXEL_PANELS - 1) : min(PIXEL_PANELS, left);
        UNROLL for (int n = 1; n <= PIXEL_PANELS; n++)
            if (taken == n) wide_tiles(&p, panel * LANES, n);
    }
}

// The pixels of an item's band. Bands are whole vectors, and differ by one at most.
static Range band_of(const StripItems *items, const StripItem *item) {
    const int64_t plane = items->layer->down.windows * items->layer->across.windows;
    const int64_t panels = ceil_div(plane, LANES);
    return (Range){panels * item->band / items->bands * LANES,
                   min(panels * (item->band + 1) / items->bands * LANES, plane)};
}

// Finishes an item's outputs.
static void convolve_band(const StripItems *items, const StripItem *item, BandPixels pixels, int thread) {
    const Convolution *layer = items->layer;
    const Epilogue *epilogue = &layer->epilogue;
    const Range band = band_of(items, item);
    const int64_t depth = last_axis(&layer->filters), plane = layer->down.windows * layer->across.windows;
    const int64_t at = item->plane * plane + band.first, count = band.end - band.first;
    const bool clamps = epilogue->activation == CLAMP;
    const float *filters = (const float *)filters_for(items, item, thread);
    float no_bias[LANES];
    vf_store(no_bias, vf_splat(-0.0f));
    for (int64_t k = 0; k < depth; k += DEPTH_CHUNK)
        wide_product((WideProduct){
            .filters = filters + k * LANES,
            .pixels = {pixels.first, pixels.offsets + k, pixels.lead},
            .depth = min(DEPTH_CHUNK, depth - k),
            .count = count,
            .rows = item->count,
            .out = epilogue->out + at,
            .bias = epilogue->bias ? epilogue->bias + item->first : no_bias,
            .residual = epilogue->residual ? epilogue->residual + at : NULL,
            .plane = plane,
            .low = clamps ? epilogue->first : -INFINITY,
            .high = clamps ? epilogue->second : INFINITY,
            .is_first = k == 0,
            .is_last = k + DEPTH_CHUNK >= depth,
        });
    if (epilogue->activation > CLAMP) activate(epilogue, epilogue->out + at, plane, item->count, count);
}

// Lays the patches of some pixels out as [depth][pitch], with zeros up to a whole vector.
static void gather_lines(const Convolution *layer, int64_t matrix, int64_t first, int64_t count, float *lines,
                         int64_t pitch) {
    enum { CHANNELS_AHEAD = 4 };
    const int64_t taps = layer->down.taps * layer->across.taps, stride = layer->across.stride;
    const int64_t pixels = layer->down.length * layer->across.length;
    for (int64_t tap = 0; tap < taps; tap++) {
        PixelRun runs[WIDEST_BAND];
        const PixelRun *end = runs + find_runs(layer, &(Block){.column = first, .columns = count}, tap, runs);
        const int64_t filled = end > runs && runs[0].to == 0 ? runs[0].count / LANES * LANES : 0;
        const bool starts_row = tap % layer->across.taps == 0;
        for (int64_t c = 0; c < layer->inputs; c++) {
            const float *plane = layer->x + (matrix * layer->inputs + c) * pixels;
            float *line = lines + (c * taps + tap) * pitch;
            const bool fetches = starts_row && c + CHANNELS_AHEAD < layer->inputs;
            for (int64_t n = filled; n < count; n += LANES) vf_store(line + n, vf_splat(0));
            for (const PixelRun *run = runs; run < end; run++) {
                for (int64_t i = 0; fetches && i < run->count * stride; i += max(LANES, stride))
                    prefetch(plane, 4 * (CHANNELS_AHEAD * pixels + run->from + i));
                copy_pixels(plane + run->from, stride, run->count, line + run->to);
            }
        }
    }
}

// Channels that are a multiple of a large power of two apart would fall in too few sets of the cache.
static bool reads_in_place(const Convolution *layer) {
    const int64_t plane = layer->down.length * layer->across.length;
    return is_pointwise(layer) && plane % LANES == 0 && plane % (32 * LANES);
}

typedef struct {
    StripItems items;
    int64_t pitch, *offsets;  // from one step of the depth to the next, and of each step
} WideConvolution;

static void wide_task(void *context, int64_t begin, int64_t end, int thread) {
    enum { STEPS_AHEAD = 8 };
    const WideConvolution *job = context;
    const StripItems *items = &job->items;
    const Convolution *layer = items->layer;
    const bool in_place = reads_in_place(layer);
    float *lines = own_memory(items, thread);
    for (int64_t number = begin; number < end; number++) {
        const StripItem item = take_item(items, number, thread);
        const Range band = band_of(items, &item);
        if (item.is_new && !in_place)
            gather_lines(layer, item.matrix, band.first, band.end - band.first, lines, job->pitch);
        const float *first = in_place ? layer->x + item.matrix * layer->inputs * job->pitch + band.first : lines;
        convolve_band(items, &item, (BandPixels){first, job->offsets, STEPS_AHEAD * job->pitch}, thread);
    }
}

// Empty lanes cost each step of the depth, where strips pay for their turns once. At most one in 8 is empty.
static bool is_wide(const Convolution *layer) {
    enum { TURN_STEPS = 12 };
    const int64_t plane = layer->down.windows * layer->across.windows, lanes = round_up(plane, LANES);
    return layer->filters.dtype == F32 && 
           (lanes - plane) * max(last_axis(&layer->filters), 8 * TURN_STEPS) <= TURN_STEPS * lanes;
}

static void convolve_wide(Context *context, const Convolution *layer) {
    const int64_t depth = last_axis(&layer->filters), matrices = layer->images * layer->groups;
    const int64_t plane = layer->down.windows * layer->across.windows, panels = ceil_div(plane, LANES);
    const int64_t most = min(max(PATCH_FLOATS / depth, FEWEST_PIXELS), WIDEST_BAND) / LANES;
    WideConvolution job = {
        {layer, .bands = ceil_div(panels, most), .strip = LANES, .strips = ceil_div(layer->outputs, LANES)}};
    job.items.band = ceil_div(panels, job.items.bands) * LANES;
    job.pitch = reads_in_place(layer) ? plane : pitch_for(job.items.band);
    job.items.own_floats = reads_in_place(layer) ? 0 : job.pitch * depth;
    if (!(job.offsets = temporary(context, 8 * depth))) return;
    for (int64_t k = 0; k < depth; k++) job.offsets[k] = k * job.pitch;
    run_items(context, &job.items, matrices, wide_task);
}
