// Rows of activations against matrices in panels: what dense layers and experts share.
//
// A piece of work is a band of rows by a strip of panels. The band's activations stay in the second-level
// cache while the weights stream past them.
#pragma once

#include "convert.h"
#include "float_product.h"
#include "quantized_product.h"
#include "transpose.h"

enum {
    BAND = 64,
    WIDEST_STRIP = STREAMS * LANES,
    MOST_WEIGHTS = 3,
    DEPTH_CHUNK = 256,  // partial sums of this many terms keep a long sum accurate
    TASK_PRODUCTS = 1 << 15,
};

// Rows that meet the same matrix of a stack.
typedef struct {
    int64_t matrix, rows;
    int64_t first;           // the rows are neighbours from this one on,
    const int64_t *sources;  // unless this lists them
    Progress *progress;      // or NULL; only a product of floats reports to it
} Band;

typedef struct {
    const Tensor *weights;  // matrices, or stacks of them
    int count;
    const float *x;
    int64_t rows, depth;
    int64_t strip;                           // the outputs in a strip
    ActivationBlock *rounded[MOST_WEIGHTS];  // x again, for each weight that is in blocks
    char *spare;                             // for each thread: a band of x, and a strip of weights
    int64_t band_bytes, strip_bytes;
    const Tensor *biases;  // one for each weight, or NULL
} Projection;

typedef struct {
    _Alignas(ALIGNMENT) float values[BAND][WIDEST_STRIP];
} Products;

static inline int64_t outputs_of(const Tensor *weight) { return weight->shape[weight->rank - 2]; }

static void round_activations_task(void *context, int64_t begin, int64_t end, int thread) {
    const Projection *job = context;
    for (int i = 0; i < job->count; i++)
        if (job->rounded[i] && (i == 0 || job->rounded[i] != job->rounded[i - 1]))
            round_blocks(job->weights[i].dtype, job->x + begin * BLOCK, end - begin, job->rounded[i] + begin);
}

// Chooses the strips of `count` weights, which are shared out `bands` times over. It leaves `rounded` unset.
static Projection plan_projection(Context *context, const Tensor *x, const Tensor *weights, int count,
                                  int64_t bands) {
    const int threads = pool_threads(context->pool);
    Projection job = {weights, count, as_floats(context, x), extent(x, 0, x->rank - 1), last_axis(weights)};
    // Narrower strips where wide ones would leave threads idle.
    job.strip = bands * outputs_of(weights) / threads >= 4 * WIDEST_STRIP ? WIDEST_STRIP : WIDEST_STRIP / 2;
    for (const Tensor *weight = weights; weight < weights + count; weight++) {
        if (!in_blocks(weight->dtype) && weight->rank > 2)
            job.band_bytes = round_up(bytes_of(F32, BAND * job.depth), ALIGNMENT);
        if (!weight->packed || outputs_of(weight) % LANES)
            job.strip_bytes =
                max(job.strip_bytes, round_up(job.strip * bytes_of(weight->dtype, job.depth), ALIGNMENT));
    }
    job.spare = temporary(context, (job.band_bytes + job.strip_bytes) * threads);
    return job;
}

// The same, and rounds all of `x` for the weights that are in blocks. False after a fault.
static bool open_projection(Context *context, Projection *job, const Tensor *x, const Tensor *weights,
                            int count, int64_t bands) {
    *job = plan_projection(context, x, weights, count, bands);
    bool rounds = false;
    for (int i = 0; i < count; i++) {
        if (!in_blocks(weights[i].dtype)) continue;
        rounds = true;
        job->rounded[i] = i && weights[i].dtype == weights[i - 1].dtype
                              ? job->rounded[i - 1]
                              : temporary(context, x->size / BLOCK * (int64_t)sizeof(ActivationBlock));
    }
    if (context->fault.kind) return false;
    if (rounds) parallel_for(context->pool, x->size / BLOCK, grain_for(BLOCK), round_activations_task, job);
    return true;
}

// How many strips of bands of `rows` rows make a task.
static int64_t strips_in_task(const Projection *job, int64_t rows) {
    return ceil_div(TASK_PRODUCTS, max(1, min(rows, BAND) * job->strip * job->depth));
}

// The panels for `columns` outputs from row `first` of the stack on: in place, or else gathered into `spare`.
static const char *strip_of(const Tensor *weight, int64_t first, int64_t columns, char *spare) {
    const int64_t depth = last_axis(weight), row_bytes = bytes_of(weight->dtype, depth);
    const char *strip = weight->data + first * row_bytes;
    const int64_t packed = weight->packed ? columns / LANES * LANES : 0;
    if (packed == columns) return strip;
    memcpy(spare, strip, (size_t)(packed * row_bytes));
    if (columns % LANES) memset(spare + columns / LANES * LANES * row_bytes, 0, (size_t)(LANES * row_bytes));
    int64_t row = packed;
    for (; weight->dtype == F32 && row < columns; row += LANES)
        transpose((const float *)strip + row * depth, depth, (float *)spare + row * depth, LANES,
                  min(LANES, columns - row), depth);
    for (; row < columns; row++)
        pack_row(weight->dtype, spare + row / LANES * LANES * row_bytes, (int)(row % LANES), 0, depth,
                 strip + row * row_bytes);
    return spare;
}

// A band's rows as neighbours: in place, or else gathered into `spare`.
static const float *floats_of(const Projection *job, const Band *band, float *spare) {
    const int64_t depth = job->depth;
    if (!band->sources || band->rows == 1)
        return job->x + (band->sources ? *band->sources : band->first) * depth;
    for (int64_t r = 0; r < band->rows; r++)
        memcpy(spare + r * depth, job->x + band->sources[r] * depth, 4 * (size_t)depth);
    return spare;
}

// A product whose B is a strip of floats, a chunk of the depth at a time. Meanwhile the next chunk is
// fetched, which after the last is the start of the strip that follows.
static void strip_product(FloatProduct product, int64_t rows, int64_t panels) {
    const int64_t depth = product.depth, step = bytes_of(product.dtype, LANES);
    const char *strip = product.b;
    Progress *const progress = product.progress;
    product.b_step = step, product.b_panel = depth * step;
    for (int64_t k = 0; k < depth || k == 0; k += DEPTH_CHUNK) {
        product.depth = min(DEPTH_CHUNK, depth - k), product.accumulate = k > 0;
        const int64_t next = k + product.depth < depth ? k + product.depth : 0;
        product.progress = next ? NULL : progress;
        if (rows > 1)
            product.upcoming = (Upcoming){strip, (next ? next : panels * depth) * step,
                                          min(DEPTH_CHUNK, depth - next) * step, product.b_panel};
        float_product(&product, rows, panels);
        product.a += product.depth, product.b += product.depth * step;
    }
}

// A band against the outputs [first, first + columns) of one of the weights.
static void multiply_strip(const Projection *job, int which, const Band *band, int64_t first, int64_t columns,
                           int thread, Products *to) {
    const Tensor *weight = &job->weights[which];
    char *spare = job->spare + thread * (job->band_bytes + job->strip_bytes);
    const char *strip =
        strip_of(weight, band->matrix * outputs_of(weight) + first, columns, spare + job->band_bytes);
    const int64_t depth = job->depth, panels = ceil_div(columns, LANES);
    if (in_blocks(weight->dtype)) {
        const ActivationBlock *rows[BAND];
        for (int64_t r = 0; r < band->rows; r++)
            rows[r] =
                job->rounded[which] + (band->sources ? band->sources[r] : band->first + r) * depth / BLOCK;
        const QuantizedProduct product = {rows,          strip,       weight->dtype,
                                          depth / BLOCK, *to->values, WIDEST_STRIP};
        quantized_product(&product, band->rows, panels);
        return;
    }
    const FloatProduct product = {
        .a = floats_of(job, band, (float *)spare),
        .a_stride = depth,
        .b = strip,
        .dtype = weight->dtype,
        .depth = depth,
        .c = *to->values,
        .c_stride = WIDEST_STRIP,
        .progress = band->progress,
    };
    strip_product(product, band->rows, panels);
}

// The same, plus that weight's bias if there is one.
static void project_strip(const Projection *job, int which, const Band *band, int64_t first, int64_t columns,
                          int thread, Products *to) {
    multiply_strip(job, which, band, first, columns, thread, to);
    if (!job->biases) return;
    float buffer[WIDEST_STRIP];
    const Tensor *biases = &job->biases[which];
    const float *bias = values_at(F32, biases, band->matrix * last_axis(biases) + first, columns, buffer);
    for (int64_t n = 0; n < columns; n += LANES) {
        const vf added = vf_load_part(bias + n, columns - n, 0);
        for (int64_t r = 0; r < band->rows; r++)
            vf_store(to->values[r] + n, vf_add(vf_load(to->values[r] + n), added));
    }
}

INLINE void store_products(float *to, const float *products, int64_t columns) {
    for (int64_t n = 0; n < columns; n += LANES) vf_store_part(to + n, columns - n, vf_load(products + n));
}
