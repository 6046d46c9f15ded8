// One block of a plain record, as floats.
#pragma once

#include "../vector/vector.h"

static float widen_half(uint16_t half) {
    const uint16_t halves[LANES] = {half};
    float wide[LANES];
    vf_store(wide, vf_load_f16(halves));
    return wide[0];
}

// Value k of a Q4_0 or Q5_0 record has its low bits here.
static inline int nibble(const uint8_t *values, int k) {
    return values[k % (BLOCK / 2)] >> k / (BLOCK / 2) * 4 & 15;
}

// A group's step, or with `minimum` its minimum.
static inline float six_bits(const uint8_t *groups, int group, bool minimum) {
    const int head = groups[4 * minimum + group % 4], tail = groups[8 + group % 4];
    return (float)(group < 4 ? head & 63 : (tail >> 4 * minimum & 15) | head >> 6 << 4);
}

// `high` is NULL for Q4_K, whose factors and groups Q5_K shares.
static void decode_range(const Q4KRecord *record, const uint8_t *values, const uint8_t *high, int block,
                         float *restrict to) {
    const float step = widen_half(record->scale) * six_bits(record->groups, block, false);
    const float minimum = widen_half(record->offset) * six_bits(record->groups, block, true);
    for (int k = 0; k < BLOCK; k++) {
        const int low = values[block / 2 * BLOCK + k] >> block % 2 * 4 & 15;
        to[k] = step * (float)(high ? low | (high[k] >> block & 1) << 4 : low) - minimum;
    }
}

static void decode_q6_k(const Q6KRecord *record, int block, float *restrict to) {
    const uint8_t *values = record->values + (block / 4 * 2 + block % 2) * BLOCK;
    const uint8_t *high = record->high + block / 4 * BLOCK;
    const float scale = widen_half(record->scale);
    for (int k = 0; k < BLOCK; k++) {
        const int integer = (values[k] >> block / 2 % 2 * 4 & 15) | (high[k] >> block % 4 * 2 & 3) << 4;
        to[k] = scale * record->groups[2 * block + k / (BLOCK / 2)] * (float)(integer - 32);
    }
}

// `block` counts within the record.
static void decode_block(DType dtype, const void *record, int block, float *restrict to) {
    const Q8Record *q8 = record;
    const Q4Record *q4 = record;
    const Q5Record *q5 = record;
    const Q4KRecord *q4k = record;
    const Q5KRecord *q5k = record;
    const float scale = record_size(dtype) == BLOCK ? widen_half(q8->scale) : 0;
    switch (dtype) {
    case Q8_0:
        for (int k = 0; k < BLOCK; k++) to[k] = scale * q8->values[k];
        break;
    case Q4_0:
        for (int k = 0; k < BLOCK; k++) to[k] = scale * (float)(nibble(q4->values, k) - 8);
        break;
    case Q5_0:
        for (int k = 0; k < BLOCK; k++)
            to[k] = scale * (float)((nibble(q5->values, k) | (q5->high[k / 8] >> k % 8 & 1) << 4) - 16);
        break;
    case Q4_K: decode_range(q4k, q4k->values, NULL, block, to); break;
    case Q5_K: decode_range(q4k, q5k->values, q5k->high, block, to); break;
    default: decode_q6_k(record, block, to);
    }
}
