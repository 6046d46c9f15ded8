// The primitives on 64-bit ARM, with the dot-product instructions. A vector is four registers.
//
// `sdot` multiplies signed bytes by signed bytes, so `vq_load` takes the bias off Q8_0's weights. Those of
// the other formats are below 64, and mean the same as signed bytes.
#pragma once

#include <arm_neon.h>

enum { PANELS_AT_ONCE = 1, VQ_BIAS = 0, BYTE_DTYPE = I8 };

typedef struct {
    float32x4_t part[4];
} vf;
typedef struct {
    int32x4_t part[4];
} vi;
typedef vi vq;
typedef int8_t Activation;

#define EACH_PART(type, value)                              \
    type r;                                                 \
    UNROLL for (int i = 0; i < 4; i++) r.part[i] = (value); \
    return r

INLINE vf vf_splat(float x) { EACH_PART(vf, vdupq_n_f32(x)); }
INLINE vf vf_load(const float *from) { EACH_PART(vf, vld1q_f32(from + 4 * i)); }

INLINE float32x4_t widen_f16(uint16x8_t bits, bool high) {
    const float16x8_t halves = vreinterpretq_f16_u16(bits);
    return high ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
}

INLINE float32x4_t widen_bf16(uint16x8_t bits, bool high) {
    return vreinterpretq_f32_u32(high ? vshll_high_n_u16(bits, 16) : vshll_n_u16(vget_low_u16(bits), 16));
}

INLINE vf vf_load_f16(const uint16_t *from) { EACH_PART(vf, widen_f16(vld1q_u16(from + i / 2 * 8), i % 2)); }
INLINE vf vf_load_bf16(const uint16_t *from) {
    EACH_PART(vf, widen_bf16(vld1q_u16(from + i / 2 * 8), i % 2));
}

INLINE void vf_store(float *to, vf x) {
    UNROLL for (int i = 0; i < 4; i++) vst1q_f32(to + 4 * i, x.part[i]);
}

INLINE void vf_store_f16(uint16_t *to, vf x) {
    UNROLL for (int i = 0; i < 4; i += 2)
        vst1q_u16(to + 4 * i, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.part[i]), x.part[i + 1])));
}

// NEON has no masks, so a few floats move in pieces of fixed sizes.
INLINE void copy_few(float *to, const float *from, int count) {
    UNROLL for (int size = LANES / 2; size; size /= 2)
        if (count & size) memcpy(to, from, size * sizeof(float)), to += size, from += size;
}

INLINE vf vf_load_few(const float *from, int count, float fill) {
    float lanes[LANES];
    vf_store(lanes, vf_splat(fill));
    copy_few(lanes, from, count);
    return vf_load(lanes);
}

INLINE void vf_store_few(float *to, int count, vf x) {
    float lanes[LANES];
    vf_store(lanes, x);
    copy_few(to, lanes, count);
}

INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

INLINE vf vf_add(vf a, vf b) { EACH_PART(vf, vaddq_f32(a.part[i], b.part[i])); }
INLINE vf vf_sub(vf a, vf b) { EACH_PART(vf, vsubq_f32(a.part[i], b.part[i])); }
INLINE vf vf_mul(vf a, vf b) { EACH_PART(vf, vmulq_f32(a.part[i], b.part[i])); }
INLINE vf vf_div(vf a, vf b) { EACH_PART(vf, vdivq_f32(a.part[i], b.part[i])); }
INLINE vf vf_fma(vf a, vf b, vf c) { EACH_PART(vf, vfmaq_f32(c.part[i], a.part[i], b.part[i])); }

// ARM's own maximum and minimum give NaN if either is, so these two compare and select.
INLINE vf vf_max(vf a, vf b) { EACH_PART(vf, vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), a.part[i], b.part[i])); }
INLINE vf vf_min(vf a, vf b) { EACH_PART(vf, vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i])); }
INLINE vf vf_max_or_nan(vf a, vf b) { EACH_PART(vf, vmaxq_f32(a.part[i], b.part[i])); }

INLINE vf vf_settled(vf x) {
    UNROLL for (int i = 0; i < 4; i++) __asm__ volatile("" : "+w"(x.part[i]));
    return x;
}

INLINE vf vf_one_after(vf a, vf b) {
    EACH_PART(vf, vextq_f32(a.part[i], (i < 3 ? a : b).part[(i + 1) % 4], 1));
}

INLINE vf vf_one_before(vf a, vf b) { EACH_PART(vf, vextq_f32((i ? b : a).part[(i + 3) % 4], b.part[i], 3)); }

INLINE vf vf_evens(vf a, vf b) {
    return (vf){{vuzp1q_f32(a.part[0], a.part[1]), vuzp1q_f32(a.part[2], a.part[3]),
                 vuzp1q_f32(b.part[0], b.part[1]), vuzp1q_f32(b.part[2], b.part[3])}};
}

INLINE vf vf_odds(vf a, vf b) {
    return (vf){{vuzp2q_f32(a.part[0], a.part[1]), vuzp2q_f32(a.part[2], a.part[3]),
                 vuzp2q_f32(b.part[0], b.part[1]), vuzp2q_f32(b.part[2], b.part[3])}};
}

INLINE float32x4_t power_of_two(float32x4_t rounded) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vaddq_u32(vreinterpretq_u32_f32(rounded), vdupq_n_u32(127)), 23));
}

INLINE vf vf_power_of_two(vf rounded) { EACH_PART(vf, power_of_two(rounded.part[i])); }

INLINE float vf_sum(vf x) {
    return vaddvq_f32(vaddq_f32(vaddq_f32(x.part[0], x.part[1]), vaddq_f32(x.part[2], x.part[3])));
}

INLINE float vf_largest(vf x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.part[0], x.part[1]), vmaxq_f32(x.part[2], x.part[3])));
}

INLINE int8x16_t low_halves(float32x4_t a, float32x4_t b) {
    return vreinterpretq_s8_s16(
        vuzp1q_s16(vreinterpretq_s16_s32(vcvtq_s32_f32(a)), vreinterpretq_s16_s32(vcvtq_s32_f32(b))));
}

INLINE void vf_store_bytes(int8_t *to, vf x) {
    vst1q_s8(to, vuzp1q_s8(low_halves(x.part[0], x.part[1]), low_halves(x.part[2], x.part[3])));
}

INLINE void vf_store_activations(Activation *to, vf x) { vf_store_bytes(to, x); }

INLINE vi vi_splat(int32_t x) { EACH_PART(vi, vdupq_n_s32(x)); }
INLINE vf vi_to_floats(vi x) { EACH_PART(vf, vcvtq_f32_s32(x.part[i])); }
INLINE vi vi_load(const void *from) { EACH_PART(vi, vreinterpretq_s32_s8(vld1q_s8((const int8_t *)from + 16 * i))); }
INLINE vi vi_and(vi a, vi b) { EACH_PART(vi, vandq_s32(a.part[i], b.part[i])); }
INLINE vi vi_or(vi a, vi b) { EACH_PART(vi, vorrq_s32(a.part[i], b.part[i])); }
INLINE vi vi_xor(vi a, vi b) { EACH_PART(vi, veorq_s32(a.part[i], b.part[i])); }
INLINE vi vi_shift_left(vi x, int bits) { EACH_PART(vi, x.part[i] << bits); }
INLINE vi vi_shift_right(vi x, int bits) { EACH_PART(vi, x.part[i] >> bits); }

INLINE vq vq_load(const uint8_t *from) {
    EACH_PART(vq, vreinterpretq_s32_u8(veorq_u8(vld1q_u8(from + 16 * i), vdupq_n_u8(Q8_BIAS))));
}

INLINE vi vi_dot(vi sum, vq w, const Activation *a) {
    uint32_t quad;
    memcpy(&quad, a, sizeof quad);
    const int8x8_t bytes = vcreate_s8(quad);
    UNROLL for (int i = 0; i < 4; i++) {
        sum.part[i] = vdotq_lane_s32(sum.part[i], vreinterpretq_s8_s32(w.part[i]), bytes, 0);
        __asm__ volatile("" : "+w"(sum.part[i]));  // Else the compiler unpacks a whole block first, and spills it.
    }
    return sum;
}

INLINE vi vi_dot_small(vi narrow, vi w, const int8_t *a) { return vi_dot(narrow, w, a); }
INLINE int32_t narrow_sum(int32_t front, int32_t back) { return front + back; }
INLINE vi vi_widen(vi narrow) { return narrow; }

INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *a) { return vi_dot(sum, w, (const int8_t *)a); }
INLINE void vi_store(void *to, vi x) {
    UNROLL for (int i = 0; i < 4; i++) vst1q_s8((int8_t *)to + 16 * i, vreinterpretq_s8_s32(x.part[i]));
}
INLINE vi vi_add(vi a, vi b) {
    EACH_PART(vi, vreinterpretq_s32_u32(vaddq_u32(vreinterpretq_u32_s32(a.part[i]), vreinterpretq_u32_s32(b.part[i]))));
}

INLINE void vf_store_rounded(uint8_t *to, vf x, int32_t added) {
    UNROLL for (int i = 0; i < 4; i++) x.part[i] = vaddq_f32(vrndnq_f32(x.part[i]), vdupq_n_f32((float)added));
    vf_store_bytes((int8_t *)to, x);
}

INLINE vi vf_to_integers(vf whole) { EACH_PART(vi, vcvtq_s32_f32(whole.part[i])); }

INLINE vf vf_load_bytes(const uint8_t *from) {
    const uint8x16_t bytes = vld1q_u8(from);
    const uint16x8_t words[2] = {vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)};
    EACH_PART(vf, vcvtq_f32_u32(i % 2 ? vmovl_high_u16(words[i / 2]) : vmovl_u16(vget_low_u16(words[i / 2]))));
}

INLINE void transpose_4x4(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    float32x4_t rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = vld1q_f32(from + r * from_stride);
    const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        vst1q_f32(to + 2 * half * to_stride, vzip1q_f32(even.val[half], odd.val[half]));
        vst1q_f32(to + (2 * half + 1) * to_stride, vzip2q_f32(even.val[half], odd.val[half]));
    }
}

INLINE void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    UNROLL for (int row = 0; row < 8; row += 4)
        UNROLL for (int column = 0; column < 8; column += 4)
            transpose_4x4(from + row * from_stride + column, from_stride, to + column * to_stride + row, to_stride);
}

INLINE void prefetch(const void *at, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)at + (uintptr_t)bytes));
}
