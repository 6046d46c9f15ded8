// QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and QuantizedAdd.
#include "byte_rounding.h"

enum { ROUNDING_GRAIN = 8 * CHUNK };

// A tensor as (outer, length, inner), with a scale for each `block` indices of the middle axis.
typedef struct {
    const Tensor *x, *scale, *zero, *out;
    int64_t length, inner, block;  // with a block of 0, all of `outer` and `inner` share their scales
    int32_t low, high;
} Affine;

// Its integers are the axis, the block or 0, and the limits of the result.
static Affine affine_of(const Tensor *operands, const Options *options) {
    const Tensor *x = operands;
    const int axis = (int)options->integers[0];
    const bool is_whole = operands[1].size == 1;
    return (Affine){x,
                    &operands[1],
                    &operands[2],
                    &operands[3],
                    is_whole ? 1 : x->shape[axis],
                    is_whole ? x->size : extent(x, axis + 1, x->rank),
                    is_whole ? 0 : options->integers[1],
                    (int32_t)options->integers[2],
                    (int32_t)options->integers[3]};
}

// The scale or the zero point of each of the values [start, start + count).
static void spread_parameter(const Affine *job, const Tensor *parameter, int64_t start, int64_t count,
                             float *to) {
    const int64_t length = job->length, inner = job->inner, block = job->block;
    for (int64_t run; count > 0; start += run, count -= run, to += run) {
        const int64_t within = start % inner, index = start / inner % length, outer = start / inner / length;
        const int64_t at = block ? (outer * ceil_div(length, block) + index / block) * inner + within : index;
        run = inner > 1 ? inner - within : length - index;
        run = min(count, block && inner == 1 ? min(run, block - index % block) : run);
        const bool varies = (block > 0) == (inner > 1);
        read_floats(parameter, at, varies ? run : 1, to);
        const float first = *to;
        for (int64_t i = 1; !varies && i < run; i++) to[i] = first;
    }
}

static void quantize_linear_task(void *context, int64_t begin, int64_t end, int thread) {
    const Affine *job = context;
    const DType dtype = job->out->dtype;
    const float low = (float)job->low, high = (float)job->high;
    for (int64_t start = begin; start < end; start += CHUNK) {
        float buffer[CHUNK], scales[CHUNK], steps[CHUNK];
        const int64_t count = min(CHUNK, end - start);
        const float *x = values_at(F32, job->x, start, count, buffer);
        char *out = job->out->data + bytes_of(dtype, start);
        if (job->scale->size == 1 && dtype != I32) {
            const ByteRange range = range_between(job->low, job->high, (int32_t)first_float(job->zero));
            divide_to_bytes(x, count, first_float(job->scale), range, (uint8_t *)out);
            continue;
        }
        spread_parameter(job, job->scale, start, count, scales);
        spread_parameter(job, job->zero, start, count, steps);
        for (int64_t i = 0; i < count; i++) {
            const float whole = rintf(x[i] / scales[i]) + steps[i];
            steps[i] = at_most(choose(whole > low, whole, low), high);
        }
        write_floats(dtype, out, steps, count);
    }
}

static void quantize_linear(Context *context, const Tensor *operands, const Options *options) {
    Affine job = affine_of(operands, options);
    parallel_for(context->pool, job.x->size, ROUNDING_GRAIN, quantize_linear_task, &job);
}

// What turns a byte of either dtype into uint8, in the same order.
static inline uint8_t flip_to_unsigned(DType dtype) { return dtype == I8 ? 0x80 : 0; }

typedef struct {
    uint8_t flip;
    float zero, scale;
} ByteScale;

static inline ByteScale byte_scale(const Tensor *scale, const Tensor *zero) {
    const uint8_t flip = flip_to_unsigned(zero->dtype);
    return (ByteScale){flip, first_float(zero) + flip, first_float(scale)};
}

FUNCTION float from_byte(uint8_t x, ByteScale by) {
    return ((float)(uint8_t)(x ^ by.flip) - by.zero) * by.scale;
}

static void dequantize_linear_task(void *context, int64_t begin, int64_t end, int thread) {
    const Affine *job = context;
    float *restrict out = (float *)job->out->data;
    if (job->scale->size == 1 && job->x->dtype != I32 && !job->x->packed) {
        const ByteScale by = byte_scale(job->scale, job->zero);
        const uint8_t *x = (const uint8_t *)job->x->data;
        for (int64_t i = begin; i < end; i++) out[i] = from_byte(x[i], by);
        return;
    }
    for (int64_t start = begin; start < end; start += CHUNK) {
        float scales[CHUNK], zeros[CHUNK];
        const int64_t count = min(CHUNK, end - start);
        read_floats(job->x, start, count, out + start);
        spread_parameter(job, job->scale, start, count, scales);
        spread_parameter(job, job->zero, start, count, zeros);
        for (int64_t i = 0; i < count; i++) out[start + i] = (out[start + i] - zeros[i]) * scales[i];
    }
}

static void dequantize_linear(Context *context, const Tensor *operands, const Options *options) {
    Affine job = affine_of(operands, options);
    parallel_for(context->pool, job.x->size, 2 * ROUNDING_GRAIN, dequantize_linear_task, &job);
}

typedef struct {
    const float *x;
    uint8_t *out;
    struct {
        _Alignas(ALIGNMENT) float low;
        float high;
    } *ranges;  // of what each thread has seen
    Spread spread;
} DynamicRounding;

static void range_task(void *context, int64_t begin, int64_t end, int thread) {
    const DynamicRounding *job = context;
    widen_range(job->x + begin, end - begin, &job->ranges[thread].low, &job->ranges[thread].high);
}

static void dynamic_rounding_task(void *context, int64_t begin, int64_t end, int thread) {
    const DynamicRounding *job = context;
    divide_to_bytes(job->x + begin, end - begin, job->spread.scale, range_of(U8, job->spread.zero),
                    job->out + begin);
}

static void dynamic_quantize_linear(Context *context, const Tensor *operands, const Options *options) {
    const int threads = pool_threads(context->pool);
    DynamicRounding job = {as_floats(context, operands), (uint8_t *)operands[1].data};
    job.ranges = temporary(context, threads * (int64_t)sizeof *job.ranges);
    if (context->fault.kind) return;
    memset(job.ranges, 0, (size_t)threads * sizeof *job.ranges);
    parallel_for(context->pool, operands->size, ROUNDING_GRAIN, range_task, &job);
    float low = 0, high = 0;
    for (int thread = 0; thread < threads; thread++)
        low = smaller(job.ranges[thread].low, low), high = larger(job.ranges[thread].high, high);
    job.spread = spread_of(low, high);
    *(float *)operands[2].data = job.spread.scale, *(uint8_t *)operands[3].data = job.spread.zero;
    parallel_for(context->pool, operands->size, ROUNDING_GRAIN, dynamic_rounding_task, &job);
}

typedef struct {
    const uint8_t *a, *b;
    ByteScale of_a, of_b;
    float scale;
    ByteRange range;
    uint8_t *out;
} ByteSum;

static void byte_sum_task(void *context, int64_t begin, int64_t end, int thread) {
    const ByteSum job = *(const ByteSum *)context;
    uint8_t *restrict out = job.out;
    for (int64_t i = begin; i < end; i++)
        out[i] =
            to_byte((from_byte(job.a[i], job.of_a) + from_byte(job.b[i], job.of_b)) / job.scale, job.range);
}

// Its integers are the limits of the result.
static void quantized_add(Context *context, const Tensor *operands, const Options *options) {
    const int64_t *limits = options->integers;
    ByteSum job = {as_plain(context, &operands[0], operands[0].dtype),
                   as_plain(context, &operands[3], operands[3].dtype),
                   byte_scale(&operands[1], &operands[2]),
                   byte_scale(&operands[4], &operands[5]),
                   first_float(&operands[6]),
                   range_between((int32_t)limits[0], (int32_t)limits[1], (int32_t)first_float(&operands[7])),
                   (uint8_t *)operands[8].data};
    if (!context->fault.kind)
        parallel_for(context->pool, operands->size, ROUNDING_GRAIN, byte_sum_task, &job);
}
