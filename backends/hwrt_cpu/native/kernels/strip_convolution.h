// Convolution as a dense layer: a row for each pixel of the output, against filters in panels.
//
// The lanes are output channels, so a small image wastes none. An item is a band of pixels by a strip of
// filters. A thread gathers a band's patches once for all its strips, and turns the sums back into planes.
#pragma once

#include <stdatomic.h>

#include "patches.h"
#include "projection.h"

enum {
    PATCH_FLOATS = 1 << 17,  // of a band, so that it stays in the second-level cache
    FEWEST_PIXELS = 64,
    MOST_PIXELS = 210,
    GATHERED_DEPTH = 144,
    SUMS_PITCH = WIDEST_STRIP + LANES,
};

// An odd count of cache lines, so that rows fall in different sets of the cache.
static inline int64_t pitch_for(int64_t floats) { return round_up(floats, LANES) | LANES; }

// The filters [first, first + count) of all groups', and the band of one matrix that they meet.
typedef struct {
    int64_t matrix, band, first, count;
    int64_t plane;  // of the output, for the first filter
    bool is_new;    // the thread's last item had another band
} StripItem;

// How a convolution is cut into items, and the memory of each thread.
typedef struct {
    const Convolution *layer;
    const _Atomic bool *wanted;  // [matrix][row of the output], or NULL for all rows
    int64_t band, bands, strip, strips;
    int64_t spare_floats, own_floats;
    float *memory;  // for each thread: the number of the band that it holds, a spare strip, then its own
} StripItems;

static float *memory_of(const StripItems *items, int thread) {
    return items->memory + thread * (LANES + items->spare_floats + items->own_floats);
}

static float *own_memory(const StripItems *items, int thread) {
    return memory_of(items, thread) + LANES + items->spare_floats;
}

static StripItem take_item(const StripItems *items, int64_t number, int thread) {
    const Convolution *layer = items->layer;
    const int64_t band = number / items->strips, matrix = band / items->bands;
    const int64_t skipped = number % items->strips * items->strip;
    int64_t *held = (int64_t *)memory_of(items, thread);
    const StripItem item = {matrix,
                            band % items->bands,
                            matrix % layer->groups * layer->outputs + skipped,
                            min(items->strip, layer->outputs - skipped),
                            matrix * layer->outputs + skipped,
                            *held != band};
    *held = band;
    return item;
}

static const char *filters_for(const StripItems *items, const StripItem *item, int thread) {
    return strip_of(&items->layer->filters, item->first, item->count,
                    (char *)(memory_of(items, thread) + LANES));
}

static int64_t even_band(int64_t rows, int64_t most) { return ceil_div(rows, ceil_div(rows, most)); }

// Cuts `rows` rows into the items' bands, and the filters into strips that leave no thread idle.
static void cut_strips(StripItems *items, int64_t rows, int64_t widest, int64_t matrices, int threads) {
    const int64_t outputs = items->layer->outputs;
    items->bands = ceil_div(rows, items->band);
    items->strip = widest;
    while (items->strip > LANES && matrices * items->bands * ceil_div(outputs, items->strip) < threads)
        items->strip /= 2;
    items->strips = ceil_div(outputs, items->strip);
}

// `items` is the first member of what `task` takes.
static void run_items(Context *context, StripItems *items, int64_t matrices, Task *task) {
    const Tensor *filters = &items->layer->filters;
    const int threads = pool_threads(context->pool);
    const int64_t depth = last_axis(filters);
    items->spare_floats = filters->packed && outputs_of(filters) % LANES == 0 ? 0 : items->strip * depth;
    items->memory = temporary(context, 4 * (LANES + items->spare_floats + items->own_floats) * threads);
    if (!items->memory) return;
    for (int thread = 0; thread < threads; thread++) *(int64_t *)memory_of(items, thread) = -1;
    parallel_for(context->pool, matrices * items->bands * items->strips,
                 ceil_div(TASK_PRODUCTS, items->band * items->strip * depth), task, items);
}

// Lays the patches of some pixels out as rows. `spare` has room for a block of them.
static void gather_rows(const Convolution *layer, int64_t matrix, int64_t first, int64_t count, float *rows,
                        float *spare) {
    const int64_t depth = last_axis(&layer->filters), pitch = pitch_for(depth),
                  pixels = layer->down.length * layer->across.length;
    if (is_pointwise(layer)) {
        for (int64_t k = 0; k < depth; k += LANES)
            transpose(layer->x + (matrix * depth + k) * pixels + first, pixels, rows + k, pitch,
                      min(LANES, depth - k), count);
        return;
    }
    Block block = {matrix, .column = first, .columns = count, .panels = spare};
    for (; block.k < depth; block.k += block.depth) {
        block.depth = depth - block.k < 2 * GATHERED_DEPTH ? depth - block.k : GATHERED_DEPTH;
        gather_patches(layer, &block);
        for (int64_t n = 0; n < count; n += LANES)
            transpose(spare + n * block.depth, LANES, rows + n * pitch + block.k, pitch, block.depth,
                      min(LANES, count - n));
    }
}

static bool any_of(const _Atomic bool *flags, int64_t first, int64_t end) {
    while (first < end && !flags[first]) first++;
    return first < end;
}

static void strips_task(void *context, int64_t begin, int64_t end, int thread) {
    const StripItems *items = context;
    const Convolution *layer = items->layer;
    const int64_t depth = last_axis(&layer->filters), pixels = layer->down.windows * layer->across.windows;
    const int64_t plane_pitch = pitch_for(items->band);
    float *rows = own_memory(items, thread), *sums = rows + items->band * pitch_for(depth);
    float *planes = sums + items->band * SUMS_PITCH;
    for (int64_t number = begin; number < end; number++) {
        const StripItem item = take_item(items, number, thread);
        const int64_t first = item.band * items->band, count = min(items->band, pixels - first);
        const int64_t at = item.matrix * pixels + first, width = layer->across.windows;
        if (items->wanted && !any_of(items->wanted, at / width, ceil_div(at + count, width))) continue;
        if (item.is_new) gather_rows(layer, item.matrix, first, count, rows, sums);
        const FloatProduct product = {.a = rows,
                                      .a_stride = pitch_for(depth),
                                      .b = filters_for(items, &item, thread),
                                      .dtype = layer->filters.dtype,
                                      .depth = depth,
                                      .c = sums,
                                      .c_stride = SUMS_PITCH};
        strip_product(product, count, ceil_div(item.count, LANES));
        for (int64_t n = 0; n < item.count; n += LANES) {
            transpose(sums + n, SUMS_PITCH, planes, plane_pitch, count, LANES);
            finish_sums(&layer->epilogue,
                        (Sums){planes, plane_pitch, min(LANES, item.count - n), count,
                               (item.plane + n) * pixels + first, pixels, item.first + n, BY_ROW});
        }
    }
}

// It leaves out the bands that have no `wanted` row.
static void convolve_strips(Context *context, const Convolution *layer, const _Atomic bool *wanted) {
    const int64_t depth = last_axis(&layer->filters), matrices = layer->images * layer->groups;
    const int64_t pixels = layer->down.windows * layer->across.windows;
    const int64_t band = even_band(pixels, min(max(PATCH_FLOATS / depth, FEWEST_PIXELS), MOST_PIXELS));
    StripItems items = {layer, wanted, min(pixels, round_up(band, FLOAT_TILE_ROWS))};
    cut_strips(&items, pixels, WIDEST_STRIP, matrices, pool_threads(context->pool));
    items.own_floats = items.band * pitch_for(depth) + pitch_for(items.band) * 2 * GATHERED_DEPTH;
    run_items(context, &items, matrices, strips_task);
}
