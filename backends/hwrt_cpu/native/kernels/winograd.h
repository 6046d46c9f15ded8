// 3 × 3 convolution by Winograd's F(4 × 4, 3 × 3), which needs a quarter of the multiplications.
//
// A tile of 4 × 4 outputs comes from 36 products, one for each point of its 6 × 6 transform, of tiles by
// channels. The lanes are channels throughout. An item is a band of tiles by a strip of filters. Those are
// transformed as they are used: stored so, they would be four times as much to read from memory.
//
// The points are 0, ±√½, ±√2 and infinity, which round less than whole numbers do.
//
// The transforms spread the rounding of a pixel, or its NaN, over all the outputs of a tile. So the rows with
// a tile in which that would show are done again directly.
#pragma once

#include "strip_convolution.h"

enum {
    TILE_SIDE = 4,
    POINTS = 6,  // along a side
    ALL_POINTS = POINTS * POINTS,
    MOST_TILES = 36,
    FEW_TILES = 4,  // as a 7 × 7 image has; their sums for a column of points fit in 32 registers
    TRANSFORMED_STRIP = 2 * LANES,
    FILTER_DEPTH = 64,  // how many channels of a strip are transformed at a time
    FEWEST_CHANNELS = 16,
    MOST_CONTRAST = 32,              // see `is_even`; `hwrt/bricks/fused.py` has the same number
    MOST_OUTPUT_CONTRAST = 1 << 14,  // see `finish_run`; it finds what a channel of large pixels hides
};

#define NEAR_POINT 0.707106781f
#define FAR_POINT 1.41421356f

INLINE vf plus_times(vf sum, float factor, vf x) { return vf_fma(vf_splat(factor), x, sum); }

INLINE void transform_pixels(const vf *d, vf *to) {
    const vf near = plus_times(d[4], -2, d[2]), near_odd = plus_times(d[3], -2, d[1]);
    const vf far = plus_times(d[4], -0.5f, d[2]), far_odd = plus_times(d[3], -0.5f, d[1]);
    to[0] = plus_times(vf_add(d[0], d[4]), -2.5f, d[2]);
    to[1] = plus_times(near, NEAR_POINT, near_odd), to[2] = plus_times(near, -NEAR_POINT, near_odd);
    to[3] = plus_times(far, FAR_POINT, far_odd), to[4] = plus_times(far, -FAR_POINT, far_odd);
    to[5] = plus_times(vf_add(d[1], d[5]), -2.5f, d[3]);
}

INLINE void transform_taps(const vf *g, vf *to) {
    const vf near = plus_times(g[0], 0.5f, g[2]), far = plus_times(g[0], 2, g[2]);
    to[0] = g[0], to[5] = g[2];
    to[1] = plus_times(near, NEAR_POINT, g[1]), to[2] = plus_times(near, -NEAR_POINT, g[1]);
    to[3] = plus_times(far, FAR_POINT, g[1]), to[4] = plus_times(far, -FAR_POINT, g[1]);
}

// It also divides by what `transform_taps` leaves out: -3/2 at the near points, and 6 at the far ones.
INLINE void transform_sums(const vf *m, vf *to) {
    const vf near = vf_add(m[1], m[2]), near_odd = vf_sub(m[1], m[2]);
    const vf far = vf_add(m[3], m[4]), far_odd = vf_sub(m[3], m[4]);
    to[0] = plus_times(plus_times(m[0], -2.0f / 3, near), 1.0f / 6, far);
    to[1] = plus_times(vf_mul(vf_splat(FAR_POINT / -3), near_odd), FAR_POINT / 6, far_odd);
    to[2] = vf_mul(vf_splat(1.0f / 3), vf_sub(far, near));
    to[3] = plus_times(plus_times(m[5], FAR_POINT / -6, near_odd), FAR_POINT / 3, far_odd);
}

typedef struct {
    StripItems items;
    int64_t across, tiles;                            // in a row of tiles, and in an image
    int64_t pitch;                                    // from one tile's channels to the next's
    int64_t pixels_apart, filters_apart, sums_apart;  // from one point to the next
    float *peaks;           // [matrix][pixel]: the largest size among the pixel's channels
    _Atomic bool *spoiled;  // [matrix][row of the output]
} Winograd;

// Neighbouring tiles of one row.
typedef struct {
    int64_t top, left, tiles;
} TileRun;

static TileRun run_at(const Winograd *job, int64_t tile, int64_t end) {
    return (TileRun){tile / job->across * TILE_SIDE, tile % job->across * TILE_SIDE,
                     min(end - tile, job->across - tile % job->across)};
}

enum { PEAK_VECTORS = 4, PEAK_PIXELS = PEAK_VECTORS * LANES };

static void peaks_task(void *context, int64_t begin, int64_t end, int thread) {
    const Winograd *job = context;
    const Convolution *layer = job->items.layer;
    const int64_t pixels = layer->down.length * layer->across.length, pieces = ceil_div(pixels, PEAK_PIXELS);
    for (int64_t item = begin; item < end; item++) {
        const int64_t matrix = item / pieces, first = item % pieces * PEAK_PIXELS, left = pixels - first;
        vf peaks[PEAK_VECTORS];
    UNROLL for (int n = 0; n < PEAK_VECTORS; n++) peaks[n] = vf_splat(0);
        for (int64_t c = 0; c < layer->inputs; c++) {
            const float *x = layer->x + (matrix * layer->inputs + c) * pixels + first;
            prefetch(x, 4 * PEAK_PIXELS);
            UNROLL for (int n = 0; n < PEAK_VECTORS; n++) {
                if (n * LANES >= left) continue;
                const vf values = vf_load_part(x + n * LANES, left - n * LANES, 0);
                peaks[n] = vf_max(vf_max(values, vf_sub(vf_splat(0), values)), peaks[n]);
            }
        }
        UNROLL for (int n = 0; n < PEAK_VECTORS; n++)
            if (n * LANES < left)
                vf_store_part(job->peaks + matrix * pixels + first + n * LANES, left - n * LANES, peaks[n]);
    }
}

// The largest peak in a square whose corner is that of an output's window.
static float peak_in(const Winograd *job, int64_t matrix, int64_t row, int64_t column, int64_t side) {
    const Slide *down = &job->items.layer->down, *across = &job->items.layer->across;
    const int64_t top = row - down->before, left = column - across->before;
    float peak = 0;
    for (int64_t y = max(top, 0); y < min(top + side, down->length); y++)
        for (int64_t x = max(left, 0); x < min(left + side, across->length); x++) {
            const float next = job->peaks[(matrix * down->length + y) * across->length + x];
            peak = next > peak ? next : peak;
        }
    return peak;
}

// Whether no pixel of a tile is more than MOST_CONTRAST times the largest in any one of its windows.
static bool is_even(const Winograd *job, int64_t matrix, int64_t top, int64_t left) {
    const Convolution *layer = job->items.layer;
    const float least = peak_in(job, matrix, top, left, POINTS) / MOST_CONTRAST;
    for (int64_t y = top; y < min(top + TILE_SIDE, layer->down.windows); y++)
        for (int64_t x = left; x < min(left + TILE_SIDE, layer->across.windows); x++)
            if (peak_in(job, matrix, y + 1, x + 1, 1) < least && peak_in(job, matrix, y, x, 3) < least) return false;
    return true;
}

// The same for all the tiles of an ordinary image at once. Each window must hold a pixel for that.
static bool is_all_even(const Winograd *job, int64_t matrix) {
    const Slide *down = &job->items.layer->down, *across = &job->items.layer->across;
    const int64_t pixels = down->length * across->length;
    const float *peaks = job->peaks + matrix * pixels;
    vf largest = vf_splat(0), smallest = vf_splat(INFINITY);
    for (int64_t i = 0; i < pixels; i += LANES) {
        largest = vf_max(vf_load_part(peaks + i, pixels - i, 0), largest);
        smallest = vf_min(vf_load_part(peaks + i, pixels - i, INFINITY), smallest);
    }
    return max(max(down->before, down->after), max(across->before, across->after)) < 3 &&
           vf_largest(largest) / MOST_CONTRAST <= -vf_largest(vf_sub(vf_splat(0), smallest));
}

// Marks the outputs of a row of tiles to be done again.
static void spoil(const Winograd *job, int64_t matrix, int64_t top) {
    const int64_t height = job->items.layer->down.windows;
    for (int64_t y = top; y < min(top + TILE_SIDE, height); y++) job->spoiled[matrix * height + y] = true;
}

static void spoil_uneven_tiles(const Winograd *job, int64_t matrix) {
    for (int64_t tile = is_all_even(job, matrix) ? job->tiles : 0; tile < job->tiles; tile++) {
        const TileRun run = run_at(job, tile, tile + 1);
        if (!is_even(job, matrix, run.top, run.left)) spoil(job, matrix, run.top);
    }
}

// Writes [point][tile][channel]. `spare` has room for 6 rows of a run.
static void transform_run(const Winograd *job, int64_t matrix, TileRun run, float *to, float *spare) {
    const Convolution *layer = job->items.layer;
    const int64_t height = layer->down.length, width = layer->across.length, span = run.tiles * TILE_SIDE + 2;
    const int64_t top = run.top - layer->down.before, left = run.left - layer->across.before;
    const Range ys = inside(top, 1, POINTS, height), xs = inside(left, 1, span, width);
    const int64_t apart = job->pixels_apart;
    for (int64_t c = 0; c < layer->inputs; c += LANES) {
        const int64_t channels = min(LANES, layer->inputs - c);
        if (!c || channels < LANES) memset(spare, 0, POINTS * (size_t)span * sizeof(vf));
        for (int64_t y = ys.first; y < ys.end && xs.first < xs.end; y++)
            transpose(layer->x + ((matrix * layer->inputs + c) * height + top + y) * width + left + xs.first,
                      height * width, spare + (y * span + xs.first) * LANES, LANES, channels,
                      xs.end - xs.first);
        for (int64_t tile = 0; tile < run.tiles; tile++) {
            vf rows[POINTS][POINTS], line[POINTS], points[POINTS];
            for (int y = 0; y < POINTS; y++) {
    UNROLL for (int x = 0; x < POINTS; x++)
                    line[x] = vf_load(spare + (y * span + tile * TILE_SIDE + x) * LANES);
                transform_pixels(line, rows[y]);
            }
            for (int x = 0; x < POINTS; x++) {
                UNROLL for (int y = 0; y < POINTS; y++) line[y] = rows[y][x];
                transform_pixels(line, points);
                UNROLL for (int y = 0; y < POINTS; y++)
                    vf_store(to + (y * POINTS + x) * apart + tile * job->pitch + c, points[y]);
            }
        }
    }
}

// `depth` channels of one panel, as [point][channel][16].
static void transform_filters(DType dtype, const char *from, int64_t depth, float *to, int64_t apart) {
    const int64_t step = bytes_of(dtype, LANES);
    for (int64_t k = 0; k < depth; k++, from += 9 * step, to += LANES) {
        vf rows[3][POINTS], line[3], points[POINTS];
        UNROLL for (int y = 0; y < 3; y++) {
            UNROLL for (int x = 0; x < 3; x++) line[x] = vf_load_as(dtype, from + (3 * y + x) * step);
            transform_taps(line, rows[y]);
        }
        UNROLL for (int x = 0; x < POINTS; x++) {
            UNROLL for (int y = 0; y < 3; y++) line[y] = rows[y][x];
            transform_taps(line, points);
            UNROLL for (int y = 0; y < POINTS; y++) vf_store(to + (y * POINTS + x) * apart, points[y]);
        }
    }
}

// Writes [point][tile][filter].
static void multiply_points(const Winograd *job, const char *strip, int64_t panels, int64_t tiles,
                            const float *pixels, float *filters, float *sums) {
    const Convolution *layer = job->items.layer;
    const int64_t channel_bytes = bytes_of(layer->filters.dtype, 9 * LANES), inputs = layer->inputs;
    for (int64_t k = 0; k < inputs; k += FILTER_DEPTH) {
        const int64_t depth = min(FILTER_DEPTH, inputs - k);
        for (int64_t panel = 0; panel < panels; panel++)
            transform_filters(layer->filters.dtype, strip + (panel * inputs + k) * channel_bytes, depth,
                              filters + panel * depth * LANES, job->filters_apart);
        const int64_t next = k + depth < inputs ? k + depth : panels * inputs;
        const int64_t share = FILTER_DEPTH * channel_bytes / ALL_POINTS;
        for (int point = 0; point < ALL_POINTS; point++) {
            const FloatProduct product = {
                .a = pixels + point * job->pixels_apart + k,
                .a_stride = job->pitch,
                .b = (const char *)(filters + point * job->filters_apart),
                .dtype = F32,
                .b_step = sizeof(vf),
                .b_panel = depth * (int64_t)sizeof(vf),
                .depth = depth,
                .c = sums + point * job->sums_apart,
                .c_stride = job->items.strip,
                .accumulate = k > 0,
                .upcoming = {strip, next * channel_bytes + point * share, share, inputs * channel_bytes},
            };
            float_product(&product, tiles, panels);
        }
    }
}

// Some channels of one panel of float32 filters, against a band of FEW_TILES.
typedef struct {
    const float *taps, *pixels;
    int64_t depth;
    float *sums;
    bool accumulate;
    const char *next;  // the taps to prefetch
} FewTiles;

// The six points of column `x`.
INLINE void multiply_point_column(const Winograd *job, const FewTiles *p, const int x) {
    const int64_t pitch = job->pitch, apart = POINTS * job->pixels_apart, share = 9 * sizeof(vf) / POINTS;
    const float *taps = p->taps, *pixels = p->pixels + x * job->pixels_apart;
    const char *next = p->next + x * p->depth * share;
    vf sum[POINTS][FEW_TILES];
    UNROLL for (int y = 0; y < POINTS; y++)
        UNROLL for (int t = 0; t < FEW_TILES; t++) sum[y][t] = vf_splat(0);
    for (int64_t k = 0; k < p->depth; k++, taps += 9 * LANES, next += share) {
        vf column[3], line[3], points[POINTS];
        prefetch_for_row(next, 0), prefetch_for_row(next, share / 2);
        UNROLL for (int y = 0; y < 3; y++) {
            UNROLL for (int i = 0; i < 3; i++) line[i] = vf_load(taps + (3 * y + i) * LANES);
            transform_taps(line, points);
            column[y] = vf_settled(points[x]);
        }
        transform_taps(column, points);
        const float *pixel = pixels + k;
        UNROLL for (int y = 0; y < POINTS; y++, pixel += apart) {
            __asm__("" : "+r"(pixel));
            UNROLL for (int t = 0; t < FEW_TILES; t++)
                sum[y][t] = vf_settled(vf_fma(vf_splat(pixel[t * pitch]), points[y], sum[y][t]));
        }
    }
    UNROLL for (int y = 0; y < POINTS; y++)
        UNROLL for (int t = 0; t < FEW_TILES; t++) {
            float *to = p->sums + (y * POINTS + x) * job->sums_apart + t * job->items.strip;
            vf_store(to, p->accumulate ? vf_add(vf_load(to), sum[y][t]) : sum[y][t]);
        }
}

// Gives the bits of `multiply_points`. For so few tiles, storing the transformed filters would take longer than
// multiplying them, so they stay in registers.
static void multiply_few_tiles(const Winograd *job, const float *strip, int64_t panels, const float *pixels,
                               float *sums) {
    const int64_t inputs = job->items.layer->inputs;
    for (int64_t panel = 0; panel < panels; panel++)
        for (int64_t k = 0; k < inputs; k += FILTER_DEPTH) {
            const int64_t depth = min(FILTER_DEPTH, inputs - k);
            const float *taps = strip + (panel * inputs + k) * 9 * LANES;
            const FewTiles few = {taps, pixels + k, depth, sums + panel * LANES, k > 0,
                                  (const char *)(taps + depth * 9 * LANES)};
            UNROLL for (int x = 0; x < POINTS; x++) multiply_point_column(job, &few, x);
        }
}

// Finishes the outputs of a run for 16 filters, from the one that is `n` into the item. Returns whether
// all sums were finite. `spare` has room for 8 rows of a run.
static bool finish_run(const Winograd *job, const StripItem *item, int64_t n, TileRun run, const float *sums,
                       float *spare) {
    const Convolution *layer = job->items.layer;
    const int64_t height = layer->down.windows, width = layer->across.windows, span = run.tiles * TILE_SIDE;
    const int64_t apart = job->sums_apart;
    vf zeros = vf_splat(0), excess = vf_splat(0);
    for (int64_t tile = 0; tile < run.tiles; tile++, sums += job->items.strip) {
        vf rows[POINTS][TILE_SIDE], line[POINTS], outputs[TILE_SIDE];
        // The sizes of each channel's outputs. One may be near zero by chance, but two hardly ever are.
        vf largest = vf_splat(0), smallest = vf_splat(INFINITY), second = smallest;
        for (int y = 0; y < POINTS; y++) {
            UNROLL for (int x = 0; x < POINTS; x++) line[x] = vf_load(sums + (y * POINTS + x) * apart);
            transform_sums(line, rows[y]);
        }
        for (int x = 0; x < TILE_SIDE; x++) {
            UNROLL for (int y = 0; y < POINTS; y++) line[y] = rows[y][x];
            transform_sums(line, outputs);
            UNROLL for (int y = 0; y < TILE_SIDE; y++)
                vf_store(spare + (y * span + tile * TILE_SIDE + x) * LANES, outputs[y]);
            const vf all = vf_add(vf_add(outputs[0], outputs[1]), vf_add(outputs[2], outputs[3]));
            zeros = plus_times(zeros, 0, all);
            UNROLL for (int y = 0; y < TILE_SIDE; y++) {
                if (run.top + y >= height || run.left + tile * TILE_SIDE + x >= width) continue;
                const vf size = vf_max(outputs[y], vf_sub(vf_splat(0), outputs[y]));
                largest = vf_max(largest, size), second = vf_min(second, vf_max(smallest, size));
                smallest = vf_min(smallest, size);
            }
        }
        excess = vf_max(excess, plus_times(largest, -MOST_OUTPUT_CONTRAST, second));
    }
    float *planes = spare + TILE_SIDE * span * LANES;
    const int64_t pitch = TILE_SIDE * span;
    transpose(spare, LANES, planes, pitch, pitch, LANES);
    for (int64_t y = 0; y < min(TILE_SIDE, height - run.top); y++)
        finish_sums(&layer->epilogue,
                    (Sums){planes + y * span, pitch, min(LANES, item->count - n), min(span, width - run.left),
                           ((item->plane + n) * height + run.top + y) * width + run.left, height * width,
                           item->first + n, BY_ROW});
    return vf_sum(zeros) == 0 && vf_largest(excess) == 0;
}

static void winograd_task(void *context, int64_t begin, int64_t end, int thread) {
    const Winograd *job = context;
    const StripItems *items = &job->items;
    float *pixels = own_memory(items, thread), *filters = pixels + ALL_POINTS * job->pixels_apart;
    float *sums = filters + ALL_POINTS * job->filters_apart, *spare = sums + ALL_POINTS * job->sums_apart;
    for (int64_t number = begin; number < end; number++) {
        const StripItem item = take_item(items, number, thread);
        const int64_t first = item.band * items->band, last = min(first + items->band, job->tiles);
        TileRun run;
        for (int64_t tile = first; item.is_new && tile < last; tile += run.tiles)
            transform_run(job, item.matrix, run = run_at(job, tile, last),
                          pixels + (tile - first) * job->pitch, spare);
        const char *strip = filters_for(items, &item, thread);
        const int64_t panels = ceil_div(item.count, LANES);
        if (PANELS_AT_ONCE > 1 && last - first == FEW_TILES && items->layer->filters.dtype == F32)
            multiply_few_tiles(job, (const float *)strip, panels, pixels, sums);
        else
            multiply_points(job, strip, panels, last - first, pixels, filters, sums);
        for (int64_t n = 0; n < item.count; n += LANES)
            for (int64_t tile = first; tile < last; tile += run.tiles)
                if (!finish_run(job, &item, n, run = run_at(job, tile, last),
                                sums + (tile - first) * items->strip + n, spare))
                    spoil(job, item.matrix, run.top);
    }
}

// It looks at neither the batch nor the threads, which must change no bit.
static bool suits_winograd(const Convolution *layer) {
    enum { FILTER_TILES = 5 };  // Transforming the filters takes about as long as this many tiles.
    const Slide *down = &layer->down, *across = &layer->across;
    const int64_t tiles = ceil_div(down->windows, TILE_SIDE) * ceil_div(across->windows, TILE_SIDE);
    return down->taps == 3 && across->taps == 3 && down->stride * across->stride == 1 &&
           down->dilation * across->dilation == 1 && layer->inputs >= FEWEST_CHANNELS &&
           ALL_POINTS * (tiles + FILTER_TILES) < 9 * down->windows * across->windows;
}

static void convolve_by_winograd(Context *context, const Convolution *layer) {
    const int64_t matrices = layer->images * layer->groups;
    Winograd job = {{layer}, ceil_div(layer->across.windows, TILE_SIDE), .pitch = pitch_for(layer->inputs)};
    StripItems *items = &job.items;
    job.tiles = job.across * ceil_div(layer->down.windows, TILE_SIDE);
    items->band = even_band(job.tiles, MOST_TILES);
    cut_strips(items, job.tiles, TRANSFORMED_STRIP, matrices, pool_threads(context->pool));
    job.pixels_apart = pitch_for(items->band * job.pitch);
    job.filters_apart = pitch_for(FILTER_DEPTH * items->strip);
    job.sums_apart = pitch_for(items->band * items->strip);
    items->own_floats = ALL_POINTS * (job.pixels_apart + job.filters_apart + job.sums_apart) +
                        2 * TILE_SIDE * (items->band + 1) * TILE_SIDE * LANES;
    const int64_t pixels = layer->down.length * layer->across.length, height = layer->down.windows;
    job.spoiled = temporary(context, matrices * height * (int64_t)sizeof *job.spoiled);
    job.peaks = temporary(context, 4 * matrices * pixels);
    if (context->fault.kind) return;
    for (int64_t row = 0; row < matrices * height; row++) atomic_init(&job.spoiled[row], false);
    parallel_for(context->pool, matrices * ceil_div(pixels, PEAK_PIXELS), grain_for(layer->inputs * PEAK_VECTORS),
                 peaks_task, &job);
    for (int64_t matrix = 0; matrix < matrices; matrix++) spoil_uneven_tiles(&job, matrix);
    const int temporaries = context->temporaries_used;
    run_items(context, items, matrices, winograd_task);
    context->temporaries_used = temporaries;
    if (!context->fault.kind && any_of(job.spoiled, 0, matrices * height))
        convolve_strips(context, layer, job.spoiled);
}
