// CumSum and CumProd. Each line is one chain in the order of its axis, as in NumPy and ONNX Runtime. Models
// that take the sine of a running phase depend on that rounding.
#include "convert.h"

// The input is seen as (outer, length, inner), and has the output's dtype: F32 or I64.
typedef struct {
    const char *x;
    const Tensor *out;
    int64_t length, inner;
    bool multiplies, exclusive, reverse;
} Running;

#define RUN_ALONG(Type, sign, identity)                                                     \
    do {                                                                                    \
        const Type *x = (const Type *)job->x + start;                                       \
        Type *out = (Type *)job->out->data + start;                                         \
        for (int64_t i = 0; i < count; i++) out[i] = job->exclusive ? identity : x[i];      \
        if (!job->exclusive && job->length > 1) x += step;                                  \
        Type total = *out;                                                                  \
        for (int64_t at = 0, left = job->length - 1; left > 0; left--, at += step) {        \
            if (count == 1)                                                                 \
                out[at + step] = total = total sign x[at];                                  \
            else                                                                            \
                for (int64_t i = at; i < at + count; i++) out[i + step] = out[i] sign x[i]; \
        }                                                                                   \
    } while (0)

// An item is a chunk of neighbouring lines.
static void running_task(void *context, int64_t begin, int64_t end, int thread) {
    const Running *job = context;
    const int64_t inner = job->inner, strips = ceil_div(inner, CHUNK), step = job->reverse ? -inner : inner;
    for (int64_t item = begin; item < end; item++) {
        const int64_t column = item % strips * CHUNK, count = min(CHUNK, inner - column);
        const int64_t start =
            (item / strips * job->length + (job->reverse ? job->length - 1 : 0)) * inner + column;
        if (job->out->dtype == F32 && job->multiplies)
            RUN_ALONG(float, *, 1);
        else if (job->out->dtype == F32)
            RUN_ALONG(float, +, 0);
        else if (job->multiplies)
            RUN_ALONG(uint64_t, *, 1);
        else
            RUN_ALONG(uint64_t, +, 0);
    }
}

// Its integers are the axis, `exclusive` and `reverse`.
static void run_along(Context *context, const Tensor *operands, const Options *options, bool multiplies) {
    const Tensor *x = &operands[0], *out = &operands[1];
    const int axis = (int)options->integers[0];
    Running job = {as_plain(context, x, out->dtype),
                   out,
                   x->shape[axis],
                   extent(x, axis + 1, x->rank),
                   multiplies,
                   options->integers[1],
                   options->integers[2]};
    if (context->fault.kind || !out->size) return;
    parallel_for(context->pool, extent(x, 0, axis) * ceil_div(job.inner, CHUNK),
                 grain_for(job.length * min(job.inner, CHUNK)), running_task, &job);
}

static void cumulative_sum(Context *context, const Tensor *operands, const Options *options) {
    run_along(context, operands, options, false);
}
static void cumulative_product(Context *context, const Tensor *operands, const Options *options) {
    run_along(context, operands, options, true);
}
