// Operands of any dtype and layout, as the values that kernels compute with, and the way back.
#pragma once

#include "../kernel.h"
#include "functions.h"
#include "records.h"

// How many values are converted at a time, in a buffer on the stack.
enum { CHUNK = 1024 };

typedef union {
    _Alignas(ALIGNMENT) float floats[CHUNK];
    int64_t integers[CHUNK];
} Chunk;

#define CONVERT(To, From, value)                \
    for (int64_t i = 0; i < count; i++) {       \
        const From x = ((const From *)from)[i]; \
        ((To *)to)[i] = (To)(value);            \
    }

#define FROM_INTEGERS(To)                        \
    switch (dtype) {                             \
    case I64: CONVERT(To, int64_t, x) break;     \
    case I32: CONVERT(To, int32_t, x) break;     \
    case U32: CONVERT(To, uint32_t, x) break;    \
    case I8: CONVERT(To, int8_t, x) break;       \
    case U8: CONVERT(To, uint8_t, x) break;      \
    default: CONVERT(To, uint8_t, x != 0) break; \
    }

static void widen_halves(DType dtype, const uint16_t *from, int64_t count, float *to) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store(to + i, vf_load_as(dtype, (const char *)(from + i)));
    uint16_t tail[LANES] = {0};
    if (i < count)
        vf_store_part(to + i, count - i, vf_load_as(dtype, memcpy(tail, from + i, 2 * (size_t)(count - i))));
}

// Values [start, start + count) of plain data.
static void decode(DType dtype, const char *data, int64_t start, int64_t count, float *restrict to) {
    const char *from = data + bytes_of(dtype, start);
    if (dtype == F32) {
        memcpy(to, from, 4 * (size_t)count);
    } else if (dtype == F16 || dtype == BF16) {
        widen_halves(dtype, (const uint16_t *)from, count, to);
    } else if (in_blocks(dtype)) {
        for (int64_t i = -(start % BLOCK); i < count; i += BLOCK) {
            float cut[BLOCK];
            const int64_t first = max(i, 0), taken = min(i + BLOCK, count) - first;
            const int block = (int)((start + i) % record_size(dtype) / BLOCK);
            decode_block(dtype, data + bytes_of(dtype, start + i), block, taken == BLOCK ? to + i : cut);
            if (taken < BLOCK) memcpy(to + first, cut + (first - i), 4 * (size_t)taken);
        }
    } else {
        FROM_INTEGERS(float)
    }
}

// Values [start, start + count) of a tensor, in row-major order whether or not it is packed.
static void read_floats(const Tensor *tensor, int64_t start, int64_t count, float *to) {
    enum { PIECE = LONG_RECORD };
    if (!tensor->packed) {
        decode(tensor->dtype, tensor->data, start, count, to);
        return;
    }
    const int down = tensor->rank == 3;  // A stack has many matrices, and filters are one.
    const int64_t height = tensor->shape[down], columns = extent(tensor, down + 1, tensor->rank);
    while (count > 0) {
        const int64_t row = start / columns, lane = row % height % LANES;
        const int64_t first = start % columns / PIECE * PIECE, skipped = start % columns - first;
        const int64_t width = min(PIECE, columns - first), taken = min(count, width - skipped);
        if (row % height < height / LANES * LANES) {
            _Alignas(float) char plain[PIECE * sizeof(float)];
            const char *panel = tensor->data + bytes_of(tensor->dtype, (row - lane) * columns);
            unpack_row(tensor->dtype, panel, (int)lane, first, width, plain);
            decode(tensor->dtype, plain, skipped, taken, to);
        } else {
            decode(tensor->dtype, tensor->data, start, taken, to);
        }
        start += taken, count -= taken, to += taken;
    }
}

// The same for a tensor of integers or bools.
static void read_integers(const Tensor *tensor, int64_t start, int64_t count, int64_t *restrict to) {
    const DType dtype = tensor->dtype;
    for (; tensor->packed && count > 0;
         start += CHUNK, count -= CHUNK, to += CHUNK) {  // Only bytes are packed.
        float values[CHUNK];
        read_floats(tensor, start, min(count, CHUNK), values);
        for (int64_t i = 0; i < min(count, CHUNK); i++) to[i] = (int32_t)values[i];
    }
    if (tensor->packed) return;
    const char *from = tensor->data + bytes_of(dtype, start);
    FROM_INTEGERS(int64_t)
}

// Integers wrap around, as NumPy's do.
static void write_integers(DType dtype, void *restrict to, const int64_t *from, int64_t count) {
    switch (dtype) {
    case I64: CONVERT(int64_t, int64_t, x) break;
    case I32:
    case U32: CONVERT(uint32_t, int64_t, x) break;
    case BOOL: CONVERT(uint8_t, int64_t, x != 0) break;
    default: CONVERT(uint8_t, int64_t, x) break;
    }
}

static void narrow_to_halves(uint16_t *to, const float *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vf_store_f16(to + i, vf_load(from + i));
    if (i == count) return;
    uint16_t tail[LANES];
    vf_store_f16(tail, vf_load_part(from + i, count - i, 0));
    memcpy(to + i, tail, 2 * (size_t)(count - i));
}

// At most one of the three parts is not zero, and for NaN none is.
#define SATURATED(To, low, high)                                                                      \
    CONVERT(To, float,                                                                                \
            (To)choose((x > (float)low) & (x < (float)high), x, 0) | (-(To)(x <= (float)low) & low) | \
                (-(To)(x >= (float)high) & high))

// To any dtype but a block format. An integer gets the whole part or its nearest limit, and zero for NaN.
static void write_floats(DType dtype, void *restrict to, const float *from, int64_t count) {
    switch (dtype) {
    case F16: narrow_to_halves(to, from, count); break;
    case BF16:
        CONVERT(uint16_t, float, isnan(x) ? 0x7FC0 : (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16)
        break;
    case I64: SATURATED(int64_t, INT64_MIN, INT64_MAX) break;
    case I32: SATURATED(int32_t, INT32_MIN, INT32_MAX) break;
    case U32: SATURATED(uint32_t, 0, UINT32_MAX) break;
    case I8: SATURATED(int8_t, INT8_MIN, INT8_MAX) break;
    case U8: SATURATED(uint8_t, 0, UINT8_MAX) break;
    case BOOL: CONVERT(uint8_t, float, x != 0) break;
    default: memcpy(to, from, 4 * (size_t)count);
    }
}

static inline bool is_plain(DType dtype, const Tensor *tensor) {
    return tensor->dtype == dtype && !tensor->packed;
}

// Values [start, start + count) of a tensor, cast to any dtype but a block format.
static void read_as(DType dtype, const Tensor *tensor, int64_t start, int64_t count, void *to) {
    const bool through_floats = is_float(dtype) || is_float(tensor->dtype);
    if (is_plain(dtype, tensor)) {
        memcpy(to, tensor->data + bytes_of(dtype, start), (size_t)bytes_of(dtype, count));
    } else if (is_plain(F32, tensor)) {
        write_floats(dtype, to, (const float *)tensor->data + start, count);
    } else if (dtype == F32) {
        read_floats(tensor, start, count, to);
    } else if (dtype == I64 && !through_floats) {
        read_integers(tensor, start, count, to);
    } else {
        for (int64_t done = 0; done < count; done += CHUNK) {
            Chunk chunk;
            const int64_t size = min(CHUNK, count - done);
            read_as(through_floats ? F32 : I64, tensor, start + done, size, &chunk);
            if (through_floats)
                write_floats(dtype, (char *)to + bytes_of(dtype, done), chunk.floats, size);
            else
                write_integers(dtype, (char *)to + bytes_of(dtype, done), chunk.integers, size);
        }
    }
}

// The same values where they are, if they need no conversion, and else in `buffer`.
static inline const void *values_at(DType dtype, const Tensor *tensor, int64_t start, int64_t count,
                                    void *buffer) {
    if (is_plain(dtype, tensor)) return tensor->data + bytes_of(dtype, start);
    read_as(dtype, tensor, start, count, buffer);
    return buffer;
}

typedef struct {
    const Tensor *from;
    DType dtype;
    char *to;
} Conversion;

static void conversion_task(void *context, int64_t begin, int64_t end, int thread) {
    const Conversion *job = context;
    read_as(job->dtype, job->from, begin, end - begin, job->to + bytes_of(job->dtype, begin));
}

static void convert(Context *context, const Tensor *from, DType dtype, void *to) {
    parallel_for(context->pool, from->size, 4 * grain_for(1), conversion_task,
                 &(Conversion){from, dtype, to});
}

// The whole tensor as plain `dtype`: its own memory, or a temporary. NULL after a fault.
static const void *as_plain(Context *context, const Tensor *tensor, DType dtype) {
    if (is_plain(dtype, tensor)) return tensor->data;
    void *to = temporary(context, bytes_of(dtype, tensor->size));
    if (to) convert(context, tensor, dtype, to);
    return to;
}

static const float *as_floats(Context *context, const Tensor *tensor) {
    return as_plain(context, tensor, F32);
}

// NULL if the node has no input at that position.
static const float *optional_floats(Context *context, const Tensor *operands, const Options *options,
                                    int position) {
    return position < options->inputs ? as_floats(context, &operands[position]) : NULL;
}

// Always a copy: an index that was checked must not change before it is used, and the caller's array can.
static int64_t *as_integers(Context *context, const Tensor *tensor) {
    int64_t *to = temporary(context, 8 * tensor->size);
    if (to) read_integers(tensor, 0, tensor->size, to);
    return to;
}
