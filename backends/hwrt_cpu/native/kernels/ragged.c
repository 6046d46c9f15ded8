// RaggedAttention and RaggedPool.
//
// An item of attention is one head of a band of one sequence's queries. It turns that sequence's keys and
// values into panels, and reads no other row, so a sequence has the same bits in any company.
#include "convert.h"
#include "exponentiate.h"
#include "float_product.h"
#include "functions.h"
#include "transpose.h"

enum { RAGGED_BAND = 192, RAGGED_TILE = 12 };

typedef struct {
    int64_t start, length;  // of the sequence
    int64_t first;          // the band's first query, counted from `start`
} RaggedBand;

typedef struct {
    const float *q, *k, *v, *bias;  // the bias may be NULL
    float *out;
    float scale;
    int64_t heads, width, dim, padded;  // the last is dim in whole vectors
    int64_t reach;
    const RaggedBand *bands;
    float *scratch;
    int64_t scratch_floats;  // for each thread
} RaggedAttention;

// The keys become [panel][dim][16], already scaled, and the values [key][padded].
static void load_sequence(const RaggedAttention *job, int64_t at, int64_t length, float *keys,
                          float *values) {
    const int64_t dim = job->dim, width = job->width;
    for (int64_t key = 0; key < length; key += LANES) {
        float *panel = keys + key * dim;
        if (length - key < LANES) memset(panel, 0, (size_t)dim * sizeof(vf));
        transpose(job->k + at + key * width, width, panel, LANES, min(LANES, length - key), dim);
        for (int64_t i = 0; i < dim * LANES; i += LANES)
            vf_store(panel + i, vf_mul(vf_load(panel + i), vf_splat(job->scale)));
    }
    for (int64_t key = 0; key < length; key++)
        for (int64_t n = 0; n < dim; n += LANES)
            vf_store(values + key * job->padded + n, vf_load_part(job->v + at + key * width + n, dim - n, 0));
}

// `middle` is the bias of a key at the query's own place.
static void add_distances(const float *middle, int64_t reach, int64_t query, int64_t length,
                          float *restrict scores) {
    const int64_t near = max(0, query - reach), far = min(length, query + reach + 1);
    for (int64_t key = 0; key < near; key++) scores[key] += middle[-reach];
    for (int64_t key = near; key < far; key++) scores[key] += middle[key - query];
    for (int64_t key = far; key < length; key++) scores[key] += middle[reach];
}

static void attend_within(const RaggedAttention *job, RaggedBand band, int64_t head, float *scratch) {
    const int64_t dim = job->dim, padded = job->padded, width = job->width, length = band.length;
    const int64_t at = band.start * width + head * dim, stride = round_up(length, LANES);
    const int64_t end = min(length, band.first + RAGGED_BAND);
    float *keys = scratch, *values = keys + stride * dim, *scores = values + stride * padded,
          *totals = scores + RAGGED_TILE * stride;
    load_sequence(job, at, length, keys, values);

    for (int64_t query = band.first; query < end; query += RAGGED_TILE) {
        const int64_t rows = min(RAGGED_TILE, end - query);
        const FloatProduct scoring = {
            .a = job->q + at + query * width,
            .a_stride = width,
            .b = (const char *)keys,
            .dtype = F32,
            .b_step = sizeof(vf),
            .b_panel = dim * (int64_t)sizeof(vf),
            .depth = dim,
            .c = scores,
            .c_stride = stride,
        };
        float_product(&scoring, rows, stride / LANES);

        // Each step goes over all rows before the next, so that the rows' chains of latency overlap.
        float largest[RAGGED_TILE], weights[RAGGED_TILE];
        for (int64_t r = 0; job->bias && r < rows; r++)
            add_distances(job->bias + head * (2 * job->reach + 1) + job->reach, job->reach, query + r, length,
                          scores + r * stride);
        for (int64_t r = 0; r < rows; r++) largest[r] = largest_of(scores + r * stride, length);
        for (int64_t r = 0; r < rows; r++)
            weights[r] = exponentiate(scores + r * stride, length, largest[r] == -INFINITY ? 0 : largest[r],
                                      scores + r * stride);

        const FloatProduct mixing = {
            .a = scores,
            .a_stride = stride,
            .b = (const char *)values,
            .dtype = F32,
            .b_step = 4 * padded,
            .b_panel = sizeof(vf),
            .depth = length,
            .c = totals,
            .c_stride = padded,
        };
        float_product(&mixing, rows, padded / LANES);
        for (int64_t r = 0; r < rows; r++) {
            const vf share = vf_splat(1 / at_least(weights[r], 1));
            for (int64_t n = 0; n < dim; n += LANES)
                vf_store_part(job->out + at + (query + r) * width + n, dim - n,
                              vf_mul(vf_load(totals + r * padded + n), share));
        }
    }
}

static void ragged_attention_task(void *context, int64_t begin, int64_t end, int thread) {
    const RaggedAttention *job = context;
    for (int64_t item = begin; item < end; item++)
        attend_within(job, job->bands[item / job->heads], item % job->heads,
                      job->scratch + thread * job->scratch_floats);
}

// Its integer is the count of heads, and its real the scale.
static void ragged_attention(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *out = &operands[options->inputs];
    if (!out->size) return;
    const int64_t rows = out->shape[0], width = out->shape[1], heads = options->integers[0];
    const int64_t *sequences = as_integers(context, &operands[3]);
    RaggedBand *bands = temporary(context, rows * (int64_t)sizeof *bands);
    if (context->fault.kind) return;

    int64_t count = 0, longest = 0;
    for (int64_t start = 0, end = 0; start < rows; start = end) {
        while (end < rows && sequences[end] == sequences[start]) end++;
        for (int64_t first = 0; first < end - start; first += RAGGED_BAND)
            bands[count++] = (RaggedBand){start, end - start, first};
        longest = max(longest, end - start);
    }
    RaggedAttention job = {
        as_floats(context, &operands[0]),
        as_floats(context, &operands[1]),
        as_floats(context, &operands[2]),
        optional_floats(context, operands, options, 4),
        (float *)out->data,
        (float)options->reals[0],
        .heads = heads,
        .width = width,
        .dim = width / heads,
        .padded = round_up(width / heads, LANES),
        .reach = options->inputs > 4 ? last_axis(&operands[4]) / 2 : 0,
        .bands = bands,
    };
    job.scratch_floats =
        round_up(longest, LANES) * (job.dim + job.padded + RAGGED_TILE) + RAGGED_TILE * job.padded;
    job.scratch = temporary(context, 4 * job.scratch_floats * pool_threads(context->pool));
    if (!context->fault.kind)
        parallel_for(context->pool, count * heads, grain_for(rows / count * longest * job.dim / LANES),
                     ragged_attention_task, &job);
}

typedef struct {
    const float *x;
    const int64_t *starts, *ends;
    float *out;
    int64_t width;
    bool is_max;
} RaggedPooling;

static void ragged_pool_task(void *context, int64_t begin, int64_t end, int thread) {
    const RaggedPooling *job = context;
    const int64_t width = job->width;
    for (int64_t item = begin; item < end; item++) {
        const int64_t count = job->ends[item] - job->starts[item];
        const float *x = job->x + job->starts[item] * width;
        for (int64_t n = 0; n < width; n += LANES) {
            vf folded = count > 0 ? vf_load_part(x + n, width - n, 0) : vf_splat(0);
            for (int64_t row = 1; row < count; row++) {
                const vf next = vf_load_part(x + row * width + n, width - n, 0);
                folded = job->is_max ? vf_max_or_nan(folded, next) : vf_add(folded, next);
            }
            if (!job->is_max && count > 0) folded = vf_div(folded, vf_splat((float)count));
            vf_store_part(job->out + item * width + n, width - n, folded);
        }
    }
}

// Its integer is whether it takes the maximum.
static void ragged_pool(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *out = &operands[3];
    RaggedPooling job = {
        as_floats(context, x),
        as_integers(context, &operands[1]),
        as_integers(context, &operands[2]),
        (float *)out->data,
        x->shape[1],
        options->integers[0],
    };
    if (context->fault.kind) return;
    for (int64_t i = 0; i < out->shape[0]; i++)
        if (!in_range(context, job.starts[i], x->shape[0] + 1) ||
            !in_range(context, job.ends[i], x->shape[0] + 1))
            return;
    if (out->size)
        parallel_for(context->pool, out->shape[0], grain_for(x->size / out->shape[0]), ragged_pool_task,
                     &job);
}
