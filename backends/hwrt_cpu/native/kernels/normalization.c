// Softmax, LogSoftmax, RmsNorm, LayerNorm and BatchNorm.
#include "convert.h"
#include "exponentiate.h"
#include "folds.h"

// The input is seen as (outer, length, inner), with the axis in the middle.
typedef struct {
    const float *x;
    float *out;
    int64_t length, inner;
    bool logarithm;
} Softmax;

// Where the weights sum to less than this, the largest has swallowed digits of the others.
#define NEARLY_ONE 1.0625f

// The weights, with 0 for the one that is 1. Each of the others is under a half.
INLINE vf all_but_one(vf weights) { return vf_min(weights, vf_sub(vf_splat(1), weights)); }

static float log_of_sum(const float *weights, int64_t count, float sum) {
    if (!(sum < NEARLY_ONE)) return logf(sum);
    vf others = vf_splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        others = vf_add(others, all_but_one(vf_load_part(weights + i, count - i, 0)));
    return log1pf(vf_sum(others));
}

static void softmax_rows_task(void *context, int64_t begin, int64_t end, int thread) {
    const Softmax *job = context;
    const int64_t length = job->length;
    for (int64_t row = begin; row < end; row++) {
        const float *x = job->x + row * length;
        float *restrict out = job->out + row * length;
        const float largest = largest_of(x, length), sum = exponentiate(x, length, largest, out);
        const float log_sum = job->logarithm ? log_of_sum(out, length, sum) : 0, share = 1 / sum;
        if (job->logarithm)
            for (int64_t i = 0; i < length; i++) out[i] = x[i] - largest - log_sum;
        else
            for (int64_t i = 0; i < length; i++) out[i] *= share;
    }
}

// An item is 16 neighbouring columns, one in each lane.
static void softmax_columns_task(void *context, int64_t begin, int64_t end, int thread) {
    const Softmax *job = context;
    const int64_t inner = job->inner, strips = ceil_div(inner, LANES), span = job->length * inner;
    for (int64_t item = begin; item < end; item++) {
        const int64_t column = item % strips * LANES, lanes = inner - column;
        const float *x = job->x + item / strips * span + column;
        float *out = job->out + item / strips * span + column;
        vf peak = vf_splat(-INFINITY), sum = vf_splat(0), others = sum;
        for (int64_t i = 0; i < span; i += inner) peak = vf_max(peak, vf_load_part(x + i, lanes, 0));
        for (int64_t i = 0; i < span; i += inner) {
            const vf weight = vf_exp(vf_sub(vf_load_part(x + i, lanes, 0), peak));
            vf_store_part(out + i, lanes, weight);
            sum = vf_add(sum, weight), others = vf_add(others, all_but_one(weight));
        }
        float logs[LANES], rests[LANES];
        vf_store(logs, sum), vf_store(rests, others);
        for (int lane = 0; job->logarithm && lane < LANES; lane++)
            logs[lane] = logs[lane] < NEARLY_ONE ? log1pf(rests[lane]) : logf(logs[lane]);
        for (int64_t i = 0; i < span; i += inner) {
            const vf result = job->logarithm
                                  ? vf_sub(vf_sub(vf_load_part(x + i, lanes, 0), peak), vf_load(logs))
                                  : vf_div(vf_load_part(out + i, lanes, 0), sum);
            vf_store_part(out + i, lanes, result);
        }
    }
}

static void normalize(Context *context, const Tensor *operands, int axis, bool logarithm) {
    const Tensor *x = &operands[0];
    Softmax job = {as_floats(context, x), (float *)operands[1].data, x->shape[axis],
                   extent(x, axis + 1, x->rank), logarithm};
    if (!job.x || !x->size) return;
    const int64_t outer = x->size / job.length / job.inner;
    if (axis == x->rank - 1)
        parallel_for(context->pool, outer, grain_for(job.length), softmax_rows_task, &job);
    else
        parallel_for(context->pool, outer * ceil_div(job.inner, LANES), grain_for(LANES * job.length),
                     softmax_columns_task, &job);
}

static void softmax(Context *context, const Tensor *operands, const Options *options) {
    normalize(context, operands, (int)options->integers[0], false);
}
static void log_softmax(Context *context, const Tensor *operands, const Options *options) {
    normalize(context, operands, (int)options->integers[0], true);
}

typedef struct {
    const float *x, *weight;
    float *out;
    int64_t width;
    float eps;
} RmsNorm;

static void rms_norm_task(void *context, int64_t begin, int64_t end, int thread) {
    const RmsNorm *job = context;
    const int64_t width = job->width;
    for (int64_t row = begin; row < end; row++) {
        const float *x = job->x + row * width;
        const float scale = 1 / sqrtf(dot_of(x, x, width) / (float)width + job->eps);
        float *restrict out = job->out + row * width;
        const float *weight = job->weight;
        for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
    }
}

static void rms_norm(Context *context, const Tensor *operands, const Options *options) {
    RmsNorm job = {as_floats(context, &operands[0]), as_floats(context, &operands[1]),
                   (float *)operands[2].data, operands[1].size, (float)options->reals[0]};
    if (!context->fault.kind && job.width)
        parallel_for(context->pool, operands[0].size / job.width, grain_for(job.width), rms_norm_task, &job);
}

typedef struct {
    const float *x, *weight, *bias;  // the last two may be NULL
    float *out;
    int64_t width;
    float eps;
} LayerNorm;

// The mean is taken off before squaring, so a row far from zero keeps its small variance.
static void layer_norm_task(void *context, int64_t begin, int64_t end, int thread) {
    const LayerNorm *job = context;
    const int64_t width = job->width;
    const float *weight = job->weight, *bias = job->bias;
    for (int64_t row = begin; row < end; row++) {
        const float *x = job->x + row * width, mean = sum_of(x, width) / (float)width;
        float *restrict out = job->out + row * width;
        for (int64_t i = 0; i < width; i++) out[i] = x[i] - mean;
        const float scale = 1 / sqrtf(dot_of(out, out, width) / (float)width + job->eps);
        if (bias)
            for (int64_t i = 0; i < width; i++) out[i] = fused(out[i] * scale, weight[i], bias[i]);
        else if (weight)
            for (int64_t i = 0; i < width; i++) out[i] = out[i] * scale * weight[i];
        else
            for (int64_t i = 0; i < width; i++) out[i] *= scale;
    }
}

// Its integer is how many of the last axes make a row.
static void layer_norm(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0];
    LayerNorm job = {
        as_floats(context, x),
        optional_floats(context, operands, options, 1),
        optional_floats(context, operands, options, 2),
        (float *)operands[options->inputs].data,
        extent(x, x->rank - (int)options->integers[0], x->rank),
        (float)options->reals[0],
    };
    if (!context->fault.kind && job.width)
        parallel_for(context->pool, x->size / job.width, 2 * grain_for(job.width), layer_norm_task, &job);
}

// The input is seen as (batch, channels, inner).
typedef struct {
    const float *x, *mean, *bias;
    float *factor, *out;
    int64_t channels, inner;
} BatchNorm;

static void batch_norm_task(void *context, int64_t begin, int64_t end, int thread) {
    const BatchNorm *job = context;
    const float *x = job->x, *mean = job->mean, *factor = job->factor, *bias = job->bias;
    float *restrict out = job->out;
    for (int64_t at = begin, count; at < end; at += count) {
        const int64_t c = at / job->inner % job->channels;
        if (job->inner == 1) {
            count = min(job->channels - c, end - at);
            for (int64_t i = 0; i < count; i++)
                out[at + i] = fused(x[at + i] - mean[c + i], factor[c + i], bias[c + i]);
        } else {
            count = min(job->inner - at % job->inner, end - at);
            for (int64_t i = 0; i < count; i++) out[at + i] = fused(x[at + i] - mean[c], factor[c], bias[c]);
        }
    }
}

static void batch_norm(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0];
    const float *variance = as_floats(context, &operands[2]), *weight = as_floats(context, &operands[3]);
    BatchNorm job = {
        as_floats(context, x),
        as_floats(context, &operands[1]),
        as_floats(context, &operands[4]),
        temporary(context, 4 * x->shape[1]),
        (float *)operands[5].data,
        x->shape[1],
        extent(x, 2, x->rank),
    };
    if (context->fault.kind) return;
    for (int64_t c = 0; c < job.channels; c++)
        job.factor[c] = weight[c] / sqrtf(variance[c] + (float)options->reals[0]);
    parallel_for(context->pool, x->size, 2 * grain_for(1), batch_norm_task, &job);
}
