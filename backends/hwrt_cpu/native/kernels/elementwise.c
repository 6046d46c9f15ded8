// Add, Multiply and Silu.
#include "broadcast.h"
#include "convert.h"

typedef struct {
    Broadcast walk;
    const void *a, *b;  // floats if the output is, else int64
    const Tensor *out;
    bool is_product;
} Arithmetic;

// The steps are 0 or 1, and constants at each call, so the compiler vectorises each loop.
INLINE void combine(bool is_product, const float *a, int a_step, const float *b, int b_step,
                    float *restrict out, int64_t count) {
    if (is_product)
        for (int64_t i = 0; i < count; i++) out[i] = a[i * a_step] * b[i * b_step];
    else
        for (int64_t i = 0; i < count; i++) out[i] = a[i * a_step] + b[i * b_step];
}

static void float_arithmetic_task(void *context, int64_t begin, int64_t end, int thread) {
    const Arithmetic *job = context;
    const Broadcast *walk = &job->walk;
    for (Cursor at = seek(walk, begin); begin < end;) {
        const int64_t count = min(end - begin, walk->shape[0] - at.index[0]);
        const float *a = (const float *)job->a + at.offset[0], *b = (const float *)job->b + at.offset[1];
        float *out = (float *)job->out->data + begin;
        if (!walk->stride[0][0])
            combine(job->is_product, a, 0, b, 1, out, count);
        else if (!walk->stride[1][0])
            combine(job->is_product, a, 1, b, 0, out, count);
        else
            combine(job->is_product, a, 1, b, 1, out, count);
        advance(walk, &at, count);
        begin += count;
    }
}

// Integers wrap around, as NumPy's do.
static void integer_arithmetic_task(void *context, int64_t begin, int64_t end, int thread) {
    const Arithmetic *job = context;
    const Tensor *out = job->out;
    for (Cursor at = seek(&job->walk, begin); begin < end; begin++, advance(&job->walk, &at, 1)) {
        const uint64_t a = ((const uint64_t *)job->a)[at.offset[0]],
                       b = ((const uint64_t *)job->b)[at.offset[1]];
        const uint64_t result = job->is_product ? a * b : a + b;
        if (out->dtype == I64)
            ((uint64_t *)out->data)[begin] = result;
        else if (out->dtype == I32 || out->dtype == U32)
            ((uint32_t *)out->data)[begin] = (uint32_t)result;
        else
            ((uint8_t *)out->data)[begin] = out->dtype == BOOL ? result != 0 : (uint8_t)result;
    }
}

static void arithmetic(Context *context, const Tensor *operands, bool is_product) {
    Arithmetic job = {broadcast(operands, 0), .out = &operands[2], .is_product = is_product};
    const bool floats = job.out->dtype == F32;
    if (floats)
        job.a = as_floats(context, &operands[0]), job.b = as_floats(context, &operands[1]);
    else
        job.a = as_integers(context, &operands[0]), job.b = as_integers(context, &operands[1]);
    if (context->fault.kind) return;
    parallel_for(context->pool, job.out->size, 4 * grain_for(1),
                 floats ? float_arithmetic_task : integer_arithmetic_task, &job);
}

static void add(Context *context, const Tensor *operands, double unused) {
    arithmetic(context, operands, false);
}
static void multiply(Context *context, const Tensor *operands, double unused) {
    arithmetic(context, operands, true);
}

typedef struct {
    const float *x;
    float *out;
} Unary;

static void silu_task(void *context, int64_t begin, int64_t end, int thread) {
    const Unary *job = context;
    for (int64_t i = begin; i < end; i += LANES)
        vf_store_part(job->out + i, end - i, vf_silu(vf_load_part(job->x + i, end - i, 0)));
}

static void silu(Context *context, const Tensor *operands, double unused) {
    Unary job = {as_floats(context, &operands[0]), (float *)operands[1].data};
    if (job.x) parallel_for(context->pool, operands[1].size, grain_for(1), silu_task, &job);
}
