// RaggedPool.
#include "convert.h"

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
