// Groups of 32 weights of Q5_0 and the K formats, as int8. Each group meets one block of activations.
//
// Reading and unpacking are two steps, so that a kernel can do other work while the bytes are on their way.
#pragma once

#include "prelude.cuh"

DEVICE constexpr bool needs_unpacking(int dtype) { return dtype >= Q5_0 && dtype <= Q6_K; }

// The bytes that hold a group's low four bits, its high ones and its factors, among those of other groups.
struct Packed {
    uint4 low[2], high[2], head;
};

struct Unpacked {
    uint4 bytes[2];
    Factors factors;
};

// Groups are numbered through the whole tensor.
template <int dtype>
DEVICE Packed read_group(const Tensor &weight, u64 index) {
    const u64 block = dtype == Q5_0 ? index : index / 8;
    const uint4 *record = (const uint4 *)weight.data + block * (leading_bytes(dtype) / 16);
    const int group = index % 8;
    if constexpr (dtype == Q5_0) {
        return {{record[0]}, {}, {block_scales(weight, dtype)[block], fifth_bits(weight)[block]}};
    } else if constexpr (dtype == Q6_K) {
        const uint4 *low = record + group / 4 * 4 + group % 2 * 2, *high = record + 8 + group / 4 * 2;
        const u32 steps = ((const u16 *)(record + 12))[group];
        return {{low[0], low[1]}, {high[0], high[1]}, {block_scales(weight, dtype)[block], steps}};
    } else if constexpr (dtype == Q5_K) {
        const uint4 *low = record + 3 + group / 2 * 2;
        return {{low[0], low[1]}, {record[1], record[2]}, record[0]};
    } else {
        const uint4 *low = record + 1 + group / 2 * 2;
        return {{low[0], low[1]}, {}, record[0]};
    }
}

DEVICE u32 word_of(const uint4 &v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// Values 4i to 4i + 3 of a group. Integers that are centred on zero move to the top of their bytes, where
// flipping one bit takes their bias off. That makes Q5_0's 8 times too large, and Q6_K's 4 times.
template <int dtype>
DEVICE u32 unpack_word(const Packed &packed, int group, int i) {
    const u32 ONES = 0x01010101, NIBBLES = 15 * ONES;
    if constexpr (dtype == Q5_0) {
        const u32 low = word_of(packed.low[0], i % 4) >> i / 4 * 4 & NIBBLES;
        const u32 high = (packed.head.y >> 4 * i & 15) * 0x00204081 & ONES;  // Bit k goes to byte k.
        return (low << 3 | high << 7) ^ 128 * ONES;
    }
    const u32 low = word_of(packed.low[i / 4], i % 4), high = word_of(packed.high[i / 4], i % 4);
    if constexpr (dtype == Q6_K)
        return ((low >> (group & 2) * 2 & NIBBLES) << 2 | (high >> group % 4 * 2 & 3 * ONES) << 6) ^
               128 * ONES;
    else
        return (low >> group % 2 * 4 & NIBBLES) | (high >> group & ONES) << 4;
}

template <int dtype>
DEVICE Unpacked unpack_group(const Packed &packed, u64 index) {
    const int group = index % 8;
    const auto word = [&](int i) { return unpack_word<dtype>(packed, group, i); };
    const float scale = half_to_float((u16)packed.head.x);
    const u32 steps = packed.head.y;
    Factors factors = {scale / 8, 0};  // As a conditional in the list below, this crashes NVRTC 13.0.
    if (has_minima(dtype)) factors = ranged_factors(packed.head, group);
    if (dtype == Q6_K) factors = {scale / 4 * (signed char)steps, scale / 4 * (signed char)(steps >> 8)};
    return {{{word(0), word(1), word(2), word(3)}, {word(4), word(5), word(6), word(7)}}, factors};
}

// A group's product with a block of activations, from the dots of their integers. Only Q6_K needs those of
// the two halves apart.
template <int dtype>
DEVICE float scaled_dots(int first, int last, const Factors &factors, float x_scale, float x_sum) {
    if (dtype == Q6_K) return (first * factors.scale + last * factors.other) * x_scale;
    const float product = (first + last) * (factors.scale * x_scale);
    return has_minima(dtype) ? product + factors.other * x_sum : product;
}
