// Operands of any dtype and layout, as the floats and integers that kernels compute with.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

static int64_t integer_at(DType dtype, const char *data, int64_t index) {
    switch (dtype) {
    case I64: return ((const int64_t *)data)[index];
    case I32: return ((const int32_t *)data)[index];
    case U32: return ((const uint32_t *)data)[index];
    case I8: return ((const int8_t *)data)[index];
    case BOOL: return data[index] != 0;
    default: return ((const uint8_t *)data)[index];
    }
}

static void widen_halves(DType dtype, const uint16_t *from, int64_t count, float *to) {
    for (int64_t i = 0; i < count; i += LANES) {
        uint16_t tail[LANES] = {0};
        const void *lanes = count - i >= LANES ? from + i : memcpy(tail, from + i, 2 * (size_t)(count - i));
        vf_store_part(to + i, count - i, vf_load_as(dtype, lanes));
    }
}

// Values [start, start + count) of plain data.
static void decode(DType dtype, const char *data, int64_t start, int64_t count, float *to) {
    if (dtype == F32) {
        memcpy(to, (const float *)data + start, 4 * (size_t)count);
    } else if (dtype == F16 || dtype == BF16) {
        widen_halves(dtype, (const uint16_t *)data + start, count, to);
    } else if (dtype == Q8_0) {
        for (int64_t i = 0; i < count;) {
            const PlainBlock *block = (const PlainBlock *)data + (start + i) / BLOCK;
            float scale;
            widen_halves(F16, &block->scale, 1, &scale);
            for (int64_t k = (start + i) % BLOCK; k < BLOCK && i < count; k++)
                to[i++] = scale * block->values[k];
        }
    } else {
        for (int64_t i = 0; i < count; i++) to[i] = (float)integer_at(dtype, data, start + i);
    }
}

// Values [start, start + count) of a tensor, in row-major order whether or not it is packed.
static void read_floats(const Tensor *tensor, int64_t start, int64_t count, float *to) {
    enum { PIECE = 8 * BLOCK };
    const int64_t columns = tensor->packed ? tensor->shape[1] : 0;
    const int64_t packed_values = tensor->shape[0] / LANES * LANES * columns;
    while (count > 0 && start < packed_values) {
        const int64_t row = start / columns, first = start % columns / BLOCK * BLOCK;
        const int64_t width = min(PIECE, columns - first), skipped = start % columns - first;
        const int64_t taken = min(count, width - skipped);
        _Alignas(float) char plain[PIECE * sizeof(float)];
        const char *panel = tensor->data + bytes_of(tensor->dtype, row / LANES * LANES * columns);
        unpack_row(tensor->dtype, panel, (int)(row % LANES), first, width, plain);
        decode(tensor->dtype, plain, skipped, taken, to);
        start += taken, count -= taken, to += taken;
    }
    if (count > 0) decode(tensor->dtype, tensor->data, start, count, to);
}

typedef struct {
    const Tensor *from;
    float *to;
} Widening;

static void widen_task(void *context, int64_t begin, int64_t end, int thread) {
    const Widening *w = context;
    read_floats(w->from, begin, end - begin, w->to + begin);
}

// The tensor as plain float32: its own memory, or a temporary. NULL after a fault.
static const float *as_floats(Context *context, const Tensor *tensor) {
    if (tensor->dtype == F32 && !tensor->packed) return (const float *)tensor->data;
    Widening widening = {tensor, temporary(context, 4 * tensor->size)};
    if (widening.to) parallel_for(context->pool, tensor->size, 4 * grain_for(1), widen_task, &widening);
    return widening.to;
}

// Always a copy: an index that was checked must not change before it is used, and the caller's array can.
static const int64_t *as_integers(Context *context, const Tensor *tensor) {
    int64_t *to = temporary(context, 8 * tensor->size);
    for (int64_t i = 0; to && i < tensor->size; i++) to[i] = integer_at(tensor->dtype, tensor->data, i);
    return to;
}

static uint16_t to_bfloat16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return isnan(x) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Rounds `count` floats to F32, F16 or BF16, and stores them `stride` elements apart.
static void write_floats(DType dtype, char *to, int64_t stride, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        uint16_t halves[LANES];
        if (dtype == F16) vf_store_f16(halves, vf_load_part(from + i, count - i, 0));
        for (int64_t k = i; k < min(count, i + LANES); k++) {
            if (dtype == F32)
                ((float *)to)[k * stride] = from[k];
            else
                ((uint16_t *)to)[k * stride] = dtype == F16 ? halves[k - i] : to_bfloat16(from[k]);
        }
    }
}
