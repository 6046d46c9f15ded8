// Cast and Quantize.
#include <stdatomic.h>

#include "convert.h"

typedef struct {
    const Tensor *operands;
    float low, high;
    atomic_bool undefined;
} Truncation;

static void truncation_task(void *context, int64_t begin, int64_t end, int thread) {
    Truncation *job = context;
    const Tensor *out = &job->operands[1];
    const float low = job->low, high = job->high;
    int32_t outside = 0;
    for (int64_t start = begin; start < end; start += CHUNK) {
        Chunk buffer;
        const int64_t count = min(CHUNK, end - start);
        const float *x = values_at(F32, &job->operands[0], start, count, &buffer);
        for (int64_t i = 0; i < count; i++) outside |= !((x[i] - low > -1) & (x[i] < high));
        write_floats(out->dtype, out->data + bytes_of(out->dtype, start), x, count);
    }
    if (outside) job->undefined = true;
}

// reals: the range [low, high) of the whole parts that an integer output takes.
static void cast(Context *context, const Tensor *operands, const Options *options) {
    const DType dtype = operands[1].dtype;
    if (!is_float(operands[0].dtype) || is_float(dtype) || dtype == BOOL) {
        convert(context, &operands[0], dtype, operands[1].data);
        return;
    }
    Truncation job = {operands, (float)options->reals[0], (float)options->reals[1]};
    parallel_for(context->pool, operands[0].size, 4 * grain_for(1), truncation_task, &job);
    if (job.undefined) context->fault = (Fault){.kind = UNDEFINED_RESULT};
}

// Rounds as GGUF does, to the bit, and returns the scale. That is NaN if the format cannot hold a value.
static float encode_block(const float *x, int8_t *restrict values) {
    int32_t largest = 0;  // The bits of sizes are in the order of the sizes, with NaN last.
    for (int k = 0; k < BLOCK; k++) {
        const int32_t size = (int32_t)bits_of(fabsf(x[k]));
        largest = size > largest ? size : largest;
    }
    if (largest > (int32_t)bits_of(127 * 65504.0f)) {
        memset(values, 0, BLOCK);
        return NAN;
    }
    const float scale = float_of((uint32_t)largest) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int k = 0; k < BLOCK; k++)
        values[k] = (int8_t)(int32_t)(x[k] * inverse + copysignf(0.49999997f, x[k]));
    return scale;
}

static void quantize_task(void *context, int64_t begin, int64_t end, int thread) {
    const Tensor *operands = context;
    for (int64_t first = begin; first < end; first += LANES) {
        Chunk buffer;
        const int64_t count = min(LANES, end - first);
        const float *x = values_at(F32, &operands[0], first * BLOCK, count * BLOCK, &buffer);
        Q8Record *out = (Q8Record *)operands[1].data + first;
        float scales[LANES] = {0};
        uint16_t halves[LANES];
        for (int64_t i = 0; i < count; i++) scales[i] = encode_block(x + i * BLOCK, out[i].values);
        vf_store_f16(halves, vf_load(scales));
        for (int64_t i = 0; i < count; i++) out[i].scale = halves[i];
    }
}

static void quantize(Context *context, const Tensor *operands, const Options *options) {
    parallel_for(context->pool, operands[0].size / BLOCK, grain_for(BLOCK), quantize_task, (void *)operands);
}
