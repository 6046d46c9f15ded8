// Tensors in block formats. `hwrt/values/blocks.py` says what the bits of each record mean.
//
// A tensor is cut into planes, so that every field is aligned. Each plane has its part of all the live
// blocks, and `staging.py` makes them:
//
//   Q8_0, Q4_0   values, then scales
//   Q5_0         values, then fifth bits, then scales
//   Q4_K, Q5_K   whole records, which are multiples of 16 bytes
//   Q6_K         records without their scales, then scales
#pragma once

enum { BLOCK = 32, LONG_BLOCK = 256 };  // the second is that of the K formats

DEVICE constexpr bool in_blocks(int dtype) { return dtype >= Q8_0 && dtype <= Q6_K; }
DEVICE constexpr bool has_minima(int dtype) { return dtype == Q4_K || dtype == Q5_K; }

// What a block has in the first plane.
DEVICE constexpr int leading_bytes(int dtype) {
    return dtype == Q8_0 ? 32 : dtype == Q4_K ? 144 : dtype == Q5_K ? 176 : dtype == Q6_K ? 208 : 16;
}

DEVICE const u32 *fifth_bits(const Tensor &q5_0) { return (const u32 *)(q5_0.data + (q5_0.size >> 1)); }

DEVICE const u16 *block_scales(const Tensor &t, int dtype) {
    const u64 blocks = (u64)t.size / (dtype == Q6_K ? LONG_BLOCK : BLOCK);
    return (const u16 *)(t.data + blocks * (leading_bytes(dtype) + (dtype == Q5_0 ? 4 : 0)));
}

// The low or the high halves of a word of Q4_0, as four int8 values that are NIBBLE_GAIN times too large.
enum { NIBBLE_GAIN = 16 };
DEVICE u32 nibbles_as_bytes(u32 word, bool high) {
    return ((high ? word : word << 4) & 0xF0F0F0F0) ^ 0x80808080;
}

// What turns the integers of a group of 32 into values.
struct alignas(8) Factors {
    float scale;
    float other;  // with minima, what to add to each value; for Q6_K, the scale of the last 16
};

// Those of one of the eight groups of Q4_K or Q5_K, from the first 16 bytes of its record.
DEVICE Factors ranged_factors(const uint4 &head, int group) {
    const int shift = group % 4 * 8;
    const u32 steps = head.y >> shift, minima = head.z >> shift, both = head.w >> shift;
    const u32 step = group < 4 ? steps & 63 : (both & 15) | (steps >> 2 & 48);
    const u32 minimum = group < 4 ? minima & 63 : (both >> 4 & 15) | (minima >> 2 & 48);
    return {half_to_float((u16)head.x) * step, -half_to_float(head.x >> 16) * minimum};
}

// One value. Every kernel may meet one, so it is a call, and keeps their loops over plain dtypes small.
static __device__ __noinline__ float load_from_blocks(char *data, i64 size, int dtype, u64 i) {
    const Tensor t = {data, dtype, 0, 0, size};
    const u64 block = i / (dtype < Q4_K ? BLOCK : LONG_BLOCK);
    const unsigned char *record = (const unsigned char *)data + block * leading_bytes(dtype);
    const int at = i % BLOCK, group = i % LONG_BLOCK / BLOCK;
    if (has_minima(dtype)) {
        const int low = record[leading_bytes(dtype) - 128 + group / 2 * 32 + at] >> group % 2 * 4 & 15;
        const int high = dtype == Q5_K ? record[16 + at] >> group & 1 : 0;
        const Factors factors = ranged_factors(*(const uint4 *)record, group);
        return (low | high << 4) * factors.scale + factors.other;
    }
    const float scale = half_to_float(block_scales(t, dtype)[block]);
    if (dtype == Q8_0) return (signed char)record[at] * scale;
    if (dtype == Q6_K) {
        const int low = record[group / 4 * 64 + group % 2 * 32 + at] >> (group & 2) * 2 & 15;
        const int high = record[128 + group / 4 * 32 + at] >> group % 4 * 2 & 3;
        return ((low | high << 4) - 32) * (scale * (signed char)record[192 + 2 * group + at / 16]);
    }
    const int low = record[at % 16] >> at / 16 * 4 & 15;
    return (dtype == Q4_0 ? low - 8 : (low | (int)(fifth_bits(t)[block] >> at & 1) << 4) - 16) * scale;
}
