// Linear, QkvProjection and GatedLinear: rows of activations against up to three matrices in panels.
//
// An item of work is a band of rows by a strip of panels. Items go strip by strip within a band, so
// the band's activations stay in the second-level cache while the weights stream past them.
#include "convert.h"
#include "float_product.h"
#include "quantized_product.h"
#include "transpose.h"

enum {
    BAND = 48,
    WIDEST_STRIP = STREAMS * LANES,
    DEPTH_CHUNK = 256,  // partial sums of this many terms keep a long sum accurate
    TASK_PRODUCTS = 1 << 15,
};

typedef struct {
    const Tensor *weights, *outputs;
    bool gated;  // one output, silu(first) * second
    int64_t rows, depth;
    int64_t strip, strips;  // the outputs in a strip, and the strips in a band
    const float *x, *bias;
    ActivationBlock *for_q8, *for_q4;  // x again, if any of the weights have that format
    char *spare;                       // a strip for each thread, for weights that are not packed
    int64_t spare_bytes;
} Projection;

static void round_activations_task(void *context, int64_t begin, int64_t end, int thread) {
    const Projection *job = context;
    for (int64_t block = begin; job->for_q8 && block < end; block++)
        quantize_block(Q8_0, job->x + block * BLOCK, job->for_q8 + block);
    for (int64_t block = begin; job->for_q4 && block < end; block++)
        quantize_block(Q4_0, job->x + block * BLOCK, job->for_q4 + block);
}

// The panels for `columns` outputs from `first` on: in place, or else gathered into `spare`.
static const char *strip_of(const Tensor *weight, int64_t first, int64_t columns, char *spare) {
    const int64_t depth = weight->shape[1], row_bytes = bytes_of(weight->dtype, depth);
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

static void multiply_strip(const Projection *job, const Tensor *weight, int64_t row, int64_t rows,
                           int64_t first, int64_t columns, int thread, float *tile) {
    const char *strip = strip_of(weight, first, columns, job->spare + thread * job->spare_bytes);
    const int64_t depth = job->depth, panels = ceil_div(columns, LANES);
    if (in_blocks(weight->dtype)) {
        const int64_t blocks = depth / BLOCK;
        const ActivationBlock *x = (weight->dtype == Q8_0 ? job->for_q8 : job->for_q4) + row * blocks;
        quantized_product(&(QuantizedProduct){x, strip, weight->dtype, blocks, tile, WIDEST_STRIP}, rows,
                          panels);
        return;
    }
    const int64_t step = bytes_of(weight->dtype, LANES);
    for (int64_t k = 0; k < depth || k == 0; k += DEPTH_CHUNK) {
        const FloatProduct product = {
            .a = job->x + row * depth + k,
            .a_stride = depth,
            .b = strip + k * step,
            .dtype = weight->dtype,
            .b_step = step,
            .b_panel = depth * step,
            .depth = min(DEPTH_CHUNK, depth - k),
            .c = tile,
            .c_stride = WIDEST_STRIP,
            .accumulate = k > 0,
        };
        float_product(&product, rows, panels);
    }
}

static void projection_task(void *context, int64_t begin, int64_t end, int thread) {
    const Projection *job = context;
    _Alignas(ALIGNMENT) float tile[BAND * WIDEST_STRIP], up[BAND * WIDEST_STRIP];
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / job->strips * BAND, rows = min(BAND, job->rows - row);
        int64_t first = item % job->strips * job->strip;
        int which = 0;
        while (first >= job->weights[which].shape[0])
            first -= round_up(job->weights[which++].shape[0], job->strip);
        const int64_t width = job->weights[which].shape[0], columns = min(job->strip, width - first);

        multiply_strip(job, &job->weights[which], row, rows, first, columns, thread, tile);
        if (job->gated) multiply_strip(job, &job->weights[1], row, rows, first, columns, thread, up);
        float *out = (float *)job->outputs[which].data + row * width + first;
        for (int64_t r = 0; r < rows; r++)
            for (int64_t n = 0; n < columns; n += LANES) {
                vf value = vf_load(tile + r * WIDEST_STRIP + n);
                if (job->gated) value = vf_mul(vf_silu(value), vf_load(up + r * WIDEST_STRIP + n));
                if (job->bias) value = vf_add(value, vf_load_part(job->bias + first + n, columns - n, 0));
                vf_store_part(out + r * width + n, columns - n, value);
            }
    }
}

static void project(Context *context, const Tensor *operands, const Options *options, int count, bool gated) {
    const Tensor *x = &operands[0];
    Projection job = {operands + 1, operands + options->inputs, gated, extent(x, 0, x->rank - 1),
                      last_axis(x)};
    // Narrower strips where wide ones would leave threads idle.
    const int64_t share = ceil_div(job.rows, BAND) * job.weights[0].shape[0] / pool_threads(context->pool);
    job.strip = share >= 4 * WIDEST_STRIP ? WIDEST_STRIP : WIDEST_STRIP / 2;
    for (int i = 0; i < count; i++) {
        const Tensor *weight = &job.weights[i];
        ActivationBlock **rounded = weight->dtype == Q8_0 ? &job.for_q8 : &job.for_q4;
        if (in_blocks(weight->dtype) && !*rounded)
            *rounded = temporary(context, x->size / BLOCK * (int64_t)sizeof **rounded);
        if (!gated || i == 0) job.strips += ceil_div(weight->shape[0], job.strip);
        if (!weight->packed || weight->shape[0] % LANES)
            job.spare_bytes =
                max(job.spare_bytes, round_up(job.strip * bytes_of(weight->dtype, job.depth), ALIGNMENT));
    }
    job.x = as_floats(context, x), job.bias = optional_floats(context, operands, options, 1 + count);
    job.spare = temporary(context, job.spare_bytes * pool_threads(context->pool));
    if (context->fault.kind) return;

    if (job.for_q8 || job.for_q4)
        parallel_for(context->pool, x->size / BLOCK, grain_for(BLOCK), round_activations_task, &job);
    const int64_t grain = ceil_div(TASK_PRODUCTS, max(1, min(job.rows, BAND) * job.strip * job.depth));
    parallel_for(context->pool, ceil_div(job.rows, BAND) * job.strips, grain, projection_task, &job);
}

static void linear(Context *context, const Tensor *operands, const Options *options) {
    project(context, operands, options, 1, false);
}
static void gated_linear(Context *context, const Tensor *operands, const Options *options) {
    project(context, operands, options, 2, true);
}
static void qkv_projection(Context *context, const Tensor *operands, const Options *options) {
    project(context, operands, options, 3, false);
}
