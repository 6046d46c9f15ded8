// Floats to int8 or uint8 with a scale and a zero point, rounded exactly as ONNX's QuantizeLinear does.
#pragma once

#include "convert.h"

// The limits are whole numbers of steps from the zero point.
typedef struct {
    float low, high;
    uint32_t zero;
} ByteRange;

static inline int32_t lowest_byte(DType dtype) { return dtype == I8 ? INT8_MIN : 0; }

static inline ByteRange range_between(int32_t low, int32_t high, int32_t zero) {
    return (ByteRange){(float)(low - zero), (float)(high - zero), (uint32_t)zero};
}

static inline ByteRange range_of(DType dtype, int32_t zero) {
    return range_between(lowest_byte(dtype), lowest_byte(dtype) + UINT8_MAX, zero);
}

// Ties go to even, and NaN to the lower limit. The limits are whole, so it may clamp before it rounds.
FUNCTION uint8_t to_byte(float steps, ByteRange range) {
    steps = steps > range.low ? steps : range.low;
    steps = steps < range.high ? steps : range.high;
    return (uint8_t)(bits_of(steps + ROUNDER) + range.zero);
}

// `to_byte` of the first `count` lanes.
INLINE void store_bytes(uint8_t *to, int64_t count, vf steps, ByteRange range) {
    uint8_t few[LANES];
    steps = vf_min(vf_max(steps, vf_splat(range.low)), vf_splat(range.high));
    vf_store_rounded(count >= LANES ? to : few, steps, (int32_t)range.zero);
    if (count >= LANES) return;
    UNROLL for (int size = LANES / 2; size; size /= 2)
        if (count & size) memcpy(to + (count & -2 * size), few + (count & -2 * size), (size_t)size);
}

INLINE void round_to_bytes(const float *x, int64_t count, ByteRange range, uint8_t *to) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_bytes(to + i, LANES, vf_load(x + i), range);
    if (i < count) store_bytes(to + i, count - i, vf_load_part(x + i, count - i, 0), range);
}

static void divide_to_bytes(const float *x, int64_t count, float scale, ByteRange range, uint8_t *to) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_bytes(to + i, LANES, vf_div(vf_load(x + i), vf_splat(scale)), range);
    if (i < count) store_bytes(to + i, count - i, vf_div(vf_load_part(x + i, count - i, 0), vf_splat(scale)), range);
}

static inline float first_float(const Tensor *tensor) {
    float value;
    read_floats(tensor, 0, 1, &value);
    return value;
}

// What spreads [low, high], which holds 0, over the steps of uint8. `high` is NaN if a value was.
typedef struct {
    float scale;
    uint8_t zero;
} Spread;

static inline Spread spread_of(float low, float high) {
    const float scale = low == high ? 1 : (high - low) / UINT8_MAX;
    return (Spread){scale, to_byte(-low / scale, range_of(U8, 0))};
}

// Widens [*low, *high] to hold these values.
static void widen_range(const float *x, int64_t count, float *low, float *high) {
    enum { CHAINS = 2 };
    vf lows[CHAINS], highs[CHAINS];
    UNROLL for (int c = 0; c < CHAINS; c++) lows[c] = vf_splat(*low), highs[c] = vf_splat(*high);
    int64_t i = 0;
    for (; i + CHAINS * LANES <= count; i += CHAINS * LANES)
        UNROLL for (int c = 0; c < CHAINS; c++) {
            const vf values = vf_load(x + i + c * LANES);
            lows[c] = vf_min(values, lows[c]), highs[c] = vf_max_or_nan(values, highs[c]);
        }
    for (; i < count; i += LANES) {
        const vf values = vf_load_part(x + i, count - i, 0);
        lows[0] = vf_min(values, lows[0]), highs[0] = vf_max_or_nan(values, highs[0]);
    }
    float lanes[LANES];
    vf_store(lanes, vf_max_or_nan(highs[0], highs[1]));
    for (int lane = 0; lane < LANES; lane++) *high = larger(lanes[lane], *high);
    *low = -vf_largest(vf_sub(vf_splat(0), vf_min(lows[0], lows[1])));
}
