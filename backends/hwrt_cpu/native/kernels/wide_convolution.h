// Convolution of images with enough pixels to fill the lanes, by float32 filters in panels.
//
// The lanes are pixels, as they are in the input and the output, so nothing is turned, and a tile is finished
// in its registers. Items and sums are those of `strip_convolution.h`, and so are the bits.
#pragma once

#include "strip_convolution.h"

enum {
    PIXEL_PANELS = PANELS_AT_ONCE > 1 ? STREAMS : 1,  // in a tile
    WIDEST_BAND = BLOCK_COLUMNS,
    STEPS_A_ROW = 8,  // of the depth, for each row of outputs that a tile prefetches
};

// One panel of filters against a band of pixels, over one chunk of the depth.
typedef struct {
    const float *filters, *pixels;  // [depth][16] and [panel][depth][16]
    int64_t depth, count;           // the last is of pixels
    float *out;
    const float *bias, *residual;  // the residual may be NULL
    int64_t plane;                 // floats from one filter's outputs to the next's
    float low, high;
    bool is_first, is_last;  // of the chunks
    uintptr_t ahead, step;   // the next filters, which are prefetched `step` bytes further at each depth
} WideProduct;

INLINE void wide_tile(WideProduct *p, int64_t filter, int64_t pixel, const int rows, const int panels) {
    const float *a = p->filters + filter, *b = p->pixels + pixel * p->depth;
    const int64_t depth = p->depth, apart = depth * LANES, plane = p->plane, at = filter * plane + pixel;
    float *const out = p->out + at;
    const float *const residual = p->residual && p->is_last ? p->residual + at : NULL;
    const uintptr_t step = p->step;
    uintptr_t ahead = p->ahead;
    vf sum[FLOAT_TILE_ROWS][PIXEL_PANELS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);

    for (int64_t k = 0, row = 0; k < depth; row++) {
        if (row < rows)
            UNROLL for (int n = 1; n <= panels; n++) {  // The first line was the last of the tile before.
                prefetch(out, 4 * (row * plane + n * LANES - 1));
                if (residual) prefetch(residual, 4 * (row * plane + n * LANES - 1));
            }
        const int64_t end = row + 1 < rows ? min(k + STEPS_A_ROW, depth) : depth;
        for (; k < end; k++, a += LANES, b += LANES, ahead += step) {
            __asm__("" : "+r"(a), "+r"(b));
            prefetch((const void *)ahead, 0);
            vf pixels[PIXEL_PANELS];
            UNROLL for (int n = 0; n < panels; n++) pixels[n] = vf_load(b + n * apart);
            UNROLL for (int r = 0; r < rows; r++) {
                const vf weight = vf_splat(a[r]);
                UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_fma(pixels[n], weight, sum[r][n]);
            }
        }
    }
    p->ahead = ahead;

    const int64_t left = p->count - pixel;
    const bool is_first = p->is_first, is_last = p->is_last;
    const float *const bias = p->bias + filter, low = p->low, high = p->high;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) {
            const int64_t to = r * plane + n * LANES, lanes = n + 1 < panels ? LANES : left - n * LANES;
            vf x = is_first ? sum[r][n] : vf_add(vf_load_part(out + to, lanes, 0), sum[r][n]);
            if (is_last) {
                x = vf_add(x, vf_splat(bias[r]));
                if (residual) x = vf_add(x, vf_load_part(residual + to, lanes, 0));
                x = vf_min(vf_splat(high), vf_max(vf_splat(low), x));
            }
            vf_store_part(out + to, lanes, x);
        }
}

INLINE void wide_row(WideProduct *p, int64_t filter, const int rows) {
    const int64_t panels = ceil_div(p->count, LANES);
    for (int64_t panel = 0, taken; panel < panels; panel += taken) {
        // A tile of one panel has too few sums, so five end as three and two.
        taken = panels - panel == PIXEL_PANELS + 1 ? max(1, PIXEL_PANELS - 1) : min(PIXEL_PANELS, panels - panel);
        UNROLL for (int n = 1; n <= PIXEL_PANELS; n++)
            if (taken == n) wide_tile(p, filter, panel * LANES, rows, n);
    }
}

// The 16 filters go as 6, 5 and 5.
static void wide_product(WideProduct p) {
    p.step = (uintptr_t)ceil_div(sizeof(vf), 3 * ceil_div(p.count, PIXEL_PANELS * LANES));
    wide_row(&p, 0, 6);
    for (int64_t filter = 6; filter < LANES; filter += 5) wide_row(&p, filter, 5);
}

static void wide_task(void *context, int64_t begin, int64_t end, int thread) {
    const StripItems *items = context;
    const Convolution *layer = items->layer;
    const Epilogue *epilogue = &layer->epilogue;
    const int64_t depth = last_axis(&layer->filters), plane = layer->down.windows * layer->across.windows;
    const bool clamps = epilogue->activation == CLAMP;
    float *pixels = own_memory(items, thread), no_bias[LANES];
    vf_store(no_bias, vf_splat(-0.0f));
    for (int64_t number = begin; number < end; number++) {
        const StripItem item = take_item(items, number, thread);
        const int64_t first = item.band * items->band, count = min(items->band, plane - first);
        for (int64_t k = 0; item.is_new && k < depth; k += DEPTH_CHUNK)
            gather_patches(layer, &(Block){item.matrix, k, min(DEPTH_CHUNK, depth - k), first, count,
                                           pixels + k * items->band});
        const float *filters = (const float *)filters_for(items, &item, thread);
        for (int64_t n = 0; n < item.count; n += LANES) {
            const int64_t at = (item.plane + n) * plane + first;
            for (int64_t k = 0; k < depth; k += DEPTH_CHUNK) {
                const int64_t chunk = min(DEPTH_CHUNK, depth - k);
                wide_product((WideProduct){
                    filters,
                    pixels + k * items->band,
                    chunk,
                    count,
                    epilogue->out + at,
                    epilogue->bias ? epilogue->bias + item.first + n : no_bias,
                    epilogue->residual ? epilogue->residual + at : NULL,
                    plane,
                    clamps ? epilogue->first : -INFINITY,
                    clamps ? epilogue->second : INFINITY,
                    k == 0,
                    k + chunk == depth,
                    (uintptr_t)(filters + chunk * LANES),
                });
                filters += chunk * LANES;
            }
            if (epilogue->activation > CLAMP) activate(epilogue, epilogue->out + at, plane, LANES, count);
        }
    }
}

// At most one lane in 16 may stay empty.
static bool is_wide(const Convolution *layer) {
    const int64_t plane = layer->down.windows * layer->across.windows;
    return layer->filters.dtype == F32 && layer->outputs % LANES == 0 &&
           LANES * (round_up(plane, LANES) - plane) <= round_up(plane, LANES);
}

static void convolve_wide(Context *context, const Convolution *layer) {
    const int64_t depth = last_axis(&layer->filters), matrices = layer->images * layer->groups;
    StripItems items = {layer};
    cut_strips(&items, layer->down.windows * layer->across.windows,
               min(max(PATCH_FLOATS / depth / LANES * LANES, FEWEST_PIXELS), WIDEST_BAND), LANES, matrices,
               pool_threads(context->pool));
    items.own_floats = items.band * depth;
    run_items(context, &items, matrices, wide_task);
}
