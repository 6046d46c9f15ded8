// The primitives in portable C. This is the `scalar` path, and the definition of each primitive.
// It takes AVX-512's tile shapes, so that their logic is tested on every machine.
#pragma once

enum { PANELS_AT_ONCE = 2 };  // how many panels a tile of several rows spans
enum { VQ_BIAS = Q8_BIAS };   // how much of Q8_0's bias is left after `vq_load`

typedef struct {
    float lane[LANES];
} vf;
typedef struct {
    int32_t lane[LANES];
} vi;
typedef struct {
    const uint8_t *bytes;
} vq;                       // a quad of biased weights in each lane
typedef int8_t Activation;  // their order within a quad is up to the instruction set

#define EACH_LANE(type, value)                           \
    type r;                                              \
    for (int i = 0; i < LANES; i++) r.lane[i] = (value); \
    return r

INLINE float from_half(uint16_t half) {
    const uint32_t rest = (uint32_t)(half & 0x7FFF) << 13;
    const uint32_t magnitude = rest >= 0x0F800000 ? rest | 0x7F800000 : bits_of(float_of(rest) * 0x1p112f);
    return float_of(magnitude | (uint32_t)(half & 0x8000) << 16);
}

INLINE uint16_t to_half(float x) {
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, bits = bits_of(fabsf(x));
    if (bits >= 0x47800000) return (uint16_t)(sign | (isnan(x) ? 0x7E00 : 0x7C00));
    if (bits < 0x38800000) return (uint16_t)(sign | (bits_of(fabsf(x) + 0.5f) - bits_of(0.5f)));  // subnormal
    return (uint16_t)(sign | (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13);
}

INLINE vf vf_splat(float x) { EACH_LANE(vf, x); }
INLINE vf vf_load(const float *from) { EACH_LANE(vf, from[i]); }
INLINE vf vf_load_f16(const uint16_t *from) { EACH_LANE(vf, from_half(from[i])); }
INLINE vf vf_load_bf16(const uint16_t *from) { EACH_LANE(vf, float_of((uint32_t)from[i] << 16)); }
INLINE void vf_store(float *to, vf x) { memcpy(to, x.lane, sizeof x.lane); }
INLINE void vf_store_f16(uint16_t *to, vf x) {
    for (int i = 0; i < LANES; i++) to[i] = to_half(x.lane[i]);
}

// For fewer than all lanes.
INLINE vf vf_load_few(const float *from, int count, float fill) { EACH_LANE(vf, i < count ? from[i] : fill); }
INLINE void vf_store_few(float *to, int count, vf x) {
    for (int i = 0; i < count; i++) to[i] = x.lane[i];
}

// One lane of `vf_fma`, which rounds once or twice as the instruction set likes.
INLINE float fused(float a, float b, float c) { return a * b + c; }

INLINE vf vf_add(vf a, vf b) { EACH_LANE(vf, a.lane[i] + b.lane[i]); }
INLINE vf vf_sub(vf a, vf b) { EACH_LANE(vf, a.lane[i] - b.lane[i]); }
INLINE vf vf_mul(vf a, vf b) { EACH_LANE(vf, a.lane[i] * b.lane[i]); }
INLINE vf vf_div(vf a, vf b) { EACH_LANE(vf, a.lane[i] / b.lane[i]); }
INLINE vf vf_fma(vf a, vf b, vf c) { EACH_LANE(vf, fused(a.lane[i], b.lane[i], c.lane[i])); }

// Both give `b` if either is NaN.
INLINE vf vf_max(vf a, vf b) { EACH_LANE(vf, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vf vf_min(vf a, vf b) { EACH_LANE(vf, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }

// The even lanes of `a`, then those of `b`.
INLINE vf vf_evens(vf a, vf b) { EACH_LANE(vf, (i < LANES / 2 ? a : b).lane[2 * i % LANES]); }
INLINE vf vf_odds(vf a, vf b) { EACH_LANE(vf, (i < LANES / 2 ? a : b).lane[2 * i % LANES + 1]); }

// Of `a` followed by `b`, the 16 lanes that start one after `a` does, and those that start one before `b`.
INLINE vf vf_one_after(vf a, vf b) { EACH_LANE(vf, (i + 1 < LANES ? a : b).lane[(i + 1) % LANES]); }
INLINE vf vf_one_before(vf a, vf b) { EACH_LANE(vf, (i ? b : a).lane[(i + LANES - 1) % LANES]); }

// The same value, which the compiler must have ready here. It would reorder an unrolled tile, and spill sums.
INLINE vf vf_settled(vf x) { return x; }

// NaN if either is.
INLINE vf vf_max_or_nan(vf a, vf b) {
    EACH_LANE(vf, a.lane[i] > b.lane[i] || isnan(a.lane[i]) ? a.lane[i] : b.lane[i]);
}

// 2^n, given n + ROUNDER.
INLINE vf vf_power_of_two(vf rounded) { EACH_LANE(vf, float_of((bits_of(rounded.lane[i]) + 127) << 23)); }

INLINE float vf_sum(vf x) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += x.lane[i];
    return sum;
}

INLINE float vf_largest(vf x) {
    float largest = x.lane[0];
    for (int i = 1; i < LANES; i++) largest = x.lane[i] > largest ? x.lane[i] : largest;
    return largest;
}

// Stores lanes that hold whole numbers within ±127.
INLINE void vf_store_activations(Activation *to, vf x) {
    for (int i = 0; i < LANES; i++) to[i] = (Activation)x.lane[i];
}

// The same, as bytes in order.
INLINE void vf_store_bytes(int8_t *to, vf x) { vf_store_activations(to, x); }

INLINE vi vi_splat(int32_t x) { EACH_LANE(vi, x); }
INLINE vf vi_to_floats(vi x) { EACH_LANE(vf, (float)x.lane[i]); }
INLINE vq vq_load(const uint8_t *from) { return (vq){from}; }

// Adds to each lane the dot product of its quad of weights with one quad of activations.
INLINE vi vi_dot(vi sum, vq w, const Activation *a) {
    const uint8_t *b = w.bytes;
    EACH_LANE(
        vi, sum.lane[i] + b[4 * i] * a[0] + b[4 * i + 1] * a[1] + b[4 * i + 2] * a[2] + b[4 * i + 3] * a[3]);
}

INLINE vi vi_load(const void *from) {
    vi x;
    memcpy(x.lane, from, sizeof x.lane);
    return x;
}
INLINE vi vi_and(vi a, vi b) { EACH_LANE(vi, a.lane[i] & b.lane[i]); }
INLINE vi vi_or(vi a, vi b) { EACH_LANE(vi, a.lane[i] | b.lane[i]); }
INLINE vi vi_xor(vi a, vi b) { EACH_LANE(vi, a.lane[i] ^ b.lane[i]); }
INLINE vi vi_shift_left(vi x, int bits) { EACH_LANE(vi, (int32_t)((uint32_t)x.lane[i] << bits)); }
INLINE vi vi_shift_right(vi x, int bits) { EACH_LANE(vi, x.lane[i] >> bits); }

// `vi_dot` for weights below 64, with activations as bytes in order. The sum may be kept narrow: as one
// 16-bit sum for the front two products of each quad and one for the back two. These wrap around, so only
// their final values must fit. A narrow sum starts as `narrow_sum` gives it, and is read through `vi_widen`.
INLINE vi vi_dot_small(vi narrow, vi w, const int8_t *a) {
    return vi_dot(narrow, (vq){(const uint8_t *)w.lane}, a);
}
INLINE int32_t narrow_sum(int32_t front, int32_t back) { return front + back; }
INLINE vi vi_widen(vi narrow) { return narrow; }

// Exact products of bytes: signed weights against activations of the dtype that the instruction set takes.
enum { BYTE_DTYPE = U8 };

// Adds to each lane the dot product of its quad of weights with one quad of activations. The sum wraps
// around. With SATURATES_PAIRS, it is exact only if the front two and the back two weights of a quad sum to
// within ±128.
INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *a) {
    const int8_t *b = (const int8_t *)w.lane;
    EACH_LANE(vi, (int32_t)((uint32_t)sum.lane[i] + (uint32_t)(b[4 * i] * a[0] + b[4 * i + 1] * a[1] +
                                                               b[4 * i + 2] * a[2] + b[4 * i + 3] * a[3])));
}

INLINE void vi_store(void *to, vi x) { memcpy(to, x.lane, sizeof x.lane); }
INLINE vi vi_add(vi a, vi b) { EACH_LANE(vi, (int32_t)((uint32_t)a.lane[i] + (uint32_t)b.lane[i])); }
// Rounds values within ±255, with ties to even, and stores the lowest byte of each plus `added`.
INLINE void vf_store_rounded(uint8_t *to, vf x, int32_t added) {
    for (int i = 0; i < LANES; i++) to[i] = (uint8_t)(bits_of(x.lane[i] + ROUNDER) + (uint32_t)added);
}
INLINE vi vf_to_integers(vf whole) { EACH_LANE(vi, (int32_t)whole.lane[i]); }
INLINE vf vf_load_bytes(const uint8_t *from) { EACH_LANE(vf, (float)from[i]); }

// Strides are in floats.
INLINE void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
}

// Asks for what lies `bytes` beyond `at`. A prefetch never faults.
INLINE void prefetch(const void *at, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)at + (uintptr_t)bytes));
}
