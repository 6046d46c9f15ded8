// One block of a panel, as vectors: its quads of unsigned integers, and the factors that make weights of
// them.
//
// In every format a weight is `scale * (integer - bias) + offset`. `record` is a panel's record, and
// `block` counts within it.
#pragma once

#include <stddef.h>

#include "../vector/vector.h"

typedef struct {
    vf scales[2], offset;
} Factors;

// Q6_K has a scale for each half of a block.
INLINE int groups_of(DType dtype) { return dtype == Q6_K ? 2 : 1; }

// What centres the integers enough for a group's sum to stay narrow; see `vi_dot_small`.
INLINE int bias_of(DType dtype) {
    switch (dtype) {
    case Q8_0: return Q8_BIAS;
    case Q4_0: return 8;
    case Q4_K: return 0;
    case Q6_K: return 32;
    default: return 16;
    }
}

#define FIELD(record, Record, field) ((const uint8_t *)(record) + offsetof(Record, field) * LANES)

INLINE vi quad_at(const uint8_t *field, int quad) { return vi_load(field + quad * QUAD * LANES); }
INLINE vf factor_at(const uint8_t *field) { return vf_load_f16((const uint16_t *)field); }

// `count` bits of each byte, moved from bit `from` to bit `to`.
INLINE vi byte_bits(vi x, int from, int count, int to) {
    const vi mask = vi_splat(0x01010101 * ((1 << count) - 1));
    return vi_shift_left(vi_and(vi_shift_right(x, from), mask), to);
}

INLINE vf signed_byte(vi x, int byte) {
    return vi_to_floats(vi_shift_right(vi_shift_left(x, 24 - 8 * byte), 24));
}

INLINE vq q8_quad(const char *record, int quad) {
    return vq_load(FIELD(record, Q8Record, values) + quad * QUAD * LANES);
}

// For every format but Q8_0.
INLINE vi small_quad(DType dtype, const char *record, int block, int quad) {
    vi low, high;
    switch (dtype) {
    case Q4_0: return byte_bits(quad_at(FIELD(record, Q4Record, values), quad % 4), quad / 4 * 4, 4, 0);
    case Q4_K:
        return byte_bits(quad_at(FIELD(record, Q4KRecord, values), block / 2 * QUADS + quad), block % 2 * 4,
                         4, 0);
    case Q5_0:
        low = byte_bits(quad_at(FIELD(record, Q5Record, values), quad % 4), quad / 4 * 4, 4, 0);
        high = byte_bits(quad_at(FIELD(record, Q5Record, high), 0), quad, 1, 4);
        break;
    case Q5_K:
        low = byte_bits(quad_at(FIELD(record, Q5KRecord, values), block / 2 * QUADS + quad), block % 2 * 4, 4,
                        0);
        high = byte_bits(quad_at(FIELD(record, Q5KRecord, high), quad), block, 1, 4);
        break;
    default:
        low = quad_at(FIELD(record, Q6KRecord, values), (block / 4 * 2 + block % 2) * QUADS + quad);
        low = byte_bits(low, block / 2 % 2 * 4, 4, 0);
        high =
            byte_bits(quad_at(FIELD(record, Q6KRecord, high), block / 4 * QUADS + quad), block % 4 * 2, 2, 4);
    }
    return vi_or(low, high);
}

// A block's step in Q4_K or Q5_K, or with `minimum` its minimum.
INLINE vf six_bit_field(const uint8_t *groups, int block, bool minimum) {
    const vi head = quad_at(groups, minimum);
    if (block < 4) return signed_byte(byte_bits(head, 0, 6, 0), block);
    return signed_byte(vi_or(byte_bits(quad_at(groups, 2), 4 * minimum, 4, 0), byte_bits(head, 6, 2, 4)),
                       block - 4);
}

INLINE void read_factors(DType dtype, const char *record, int block, Factors *to) {
    if (dtype == Q6_K) {
        const vf scale = factor_at(FIELD(record, Q6KRecord, scale));
        const vi steps = quad_at(FIELD(record, Q6KRecord, groups), block / 2);
    UNROLL for (int half = 0; half < 2; half++)
            to->scales[half] = vf_mul(scale, signed_byte(steps, block % 2 * 2 + half));
    } else if (has_offsets(dtype)) {
        const uint8_t *groups = FIELD(record, Q4KRecord, groups);
        const vf step = vf_mul(factor_at(FIELD(record, Q4KRecord, scale)), six_bit_field(groups, block, false));
        const vf minimum = vf_mul(factor_at(FIELD(record, Q4KRecord, offset)), six_bit_field(groups, block, true));
        to->scales[0] = step;
        to->offset = vf_sub(dtype == Q4_K ? vf_splat(0) : vf_mul(step, vf_splat((float)bias_of(dtype))), minimum);
    } else {
        to->scales[0] = factor_at(FIELD(record, Q8Record, scale));
    }
}
