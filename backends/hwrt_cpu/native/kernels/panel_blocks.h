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

// Whether the activations that meet these weights have a scale for each half of a block. That makes up for
// the coarser steps of a limit on their pairs.
INLINE bool has_half_scales(DType dtype) { return dtype == Q8_0 && HAS_PAIR_LIMIT; }

// The parts of a block that are scaled apart. Q6_K has a scale for each half.
INLINE int groups_of(DType dtype) { return dtype == Q6_K || has_half_scales(dtype) ? 2 : 1; }

// What centres the integers enough for a group's sum to stay narrow; see `vi_dot_small`.
INLINE int bias_of(DType dtype) {
    switch (dtype) {
    case Q8_0: return VQ_BIAS;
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
    const vi moved = from > to ? vi_shift_right(x, from - to) : vi_shift_left(x, to - from);
    return vi_and(moved, vi_splat(0x01010101 * (((1 << count) - 1) << to)));
}

INLINE vf signed_byte(vi x, int byte) {
    return vi_to_floats(vi_shift_right(vi_shift_left(x, 24 - 8 * byte), 24));
}

INLINE vq q8_quad(const char *record, int quad) {
    return vq_load(FIELD(record, Q8Record, values) + quad * QUAD * LANES);
}

// For every format but Q8_0.
INLINE vi small_quad(DType dtype, const char *record, int block, int quad) {
    const uint8_t *values, *high = NULL;
    switch (dtype) {
    case Q4_0: values = FIELD(record, Q4Record, values); break;
    case Q5_0: values = FIELD(record, Q5Record, values), high = FIELD(record, Q5Record, high); break;
    case Q4_K: values = FIELD(record, Q4KRecord, values); break;
    case Q5_K: values = FIELD(record, Q5KRecord, values), high = FIELD(record, Q5KRecord, high); break;
    default: values = FIELD(record, Q6KRecord, values), high = FIELD(record, Q6KRecord, high);
    }
    // In each half of a Q6_K record, the low bits of the two middle blocks are in each other's place.
    const int place = dtype == Q6_K ? (block & 4) | (block & 1) << 1 | (block & 2) >> 1 : block;
    const vi low = byte_bits(quad_at(values, 4 * place + quad % 4), quad / 4 * 4, 4, 0);
    if (dtype == Q4_0 || dtype == Q4_K) return low;
    if (dtype == Q6_K) return vi_or(low, byte_bits(quad_at(high, 2 * block + quad % 2), quad / 2 * 2, 2, 4));
    return vi_or(low, byte_bits(quad_at(high, block), quad, 1, 4));
}

// A block's step in Q4_K or Q5_K, or with `minimum` its minimum.
INLINE vf six_bit_field(const uint8_t *groups, int block, bool minimum) {
    const vi head = quad_at(groups, minimum);
    if (block < 4) return vi_to_floats(vi_and(vi_shift_right(head, 8 * block), vi_splat(0x3F)));
    const vi low = vi_and(vi_shift_right(quad_at(groups, 2), 8 * (block - 4) + 4 * minimum), vi_splat(0x0F));
    return vi_to_floats(vi_or(low, vi_and(vi_shift_right(head, 8 * (block - 4) + 2), vi_splat(0x30))));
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
