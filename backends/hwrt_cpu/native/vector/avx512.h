// The primitives on AVX-512 (F and BW). Without VNNI, bytes are multiplied as avx2.h describes.
#pragma once

#include "x86.h"

enum { PANELS_AT_ONCE = 2 };

typedef __m512 vf;
typedef __m512i vi;

INLINE vf vf_splat(float x) { return _mm512_set1_ps(x); }
INLINE vf vf_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE vf vf_load_f16(const uint16_t *from) { return _mm512_cvtph_ps(load_256(from)); }
INLINE vf vf_load_bf16(const uint16_t *from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16));
}
INLINE void vf_store(float *to, vf x) { _mm512_storeu_ps(to, x); }
INLINE void vf_store_f16(uint16_t *to, vf x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE __mmask16 first_lanes(int count) { return (__mmask16)((1u << count) - 1); }
INLINE vf vf_load_few(const float *from, int count, float fill) {
    return _mm512_mask_loadu_ps(vf_splat(fill), first_lanes(count), from);
}
INLINE void vf_store_few(float *to, int count, vf x) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }

INLINE vf vf_settled(vf x) {
    __asm__ volatile("" : "+v"(x));
    return x;
}

INLINE vf vf_evens(vf a, vf b) {
    return _mm512_permutex2var_ps(
        a, _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30), b);
}

INLINE vf vf_odds(vf a, vf b) {
    return _mm512_permutex2var_ps(
        a, _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31), b);
}

INLINE vf vf_one_after(vf a, vf b) { return (vf)_mm512_alignr_epi32((vi)b, (vi)a, 1); }
INLINE vf vf_one_before(vf a, vf b) { return (vf)_mm512_alignr_epi32((vi)b, (vi)a, LANES - 1); }

INLINE vf vf_add(vf a, vf b) { return _mm512_add_ps(a, b); }
INLINE vf vf_sub(vf a, vf b) { return _mm512_sub_ps(a, b); }
INLINE vf vf_mul(vf a, vf b) { return _mm512_mul_ps(a, b); }
INLINE vf vf_div(vf a, vf b) { return _mm512_div_ps(a, b); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf vf_max_or_nan(vf a, vf b) {
    return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b);
}
INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float vf_sum(vf x) { return _mm512_reduce_add_ps(x); }
INLINE float vf_largest(vf x) { return _mm512_reduce_max_ps(x); }

INLINE vf vf_power_of_two(vf rounded) {
    const vi exponent = _mm512_add_epi32(_mm512_castps_si512(rounded), _mm512_set1_epi32(127));
    return _mm512_castsi512_ps(_mm512_slli_epi32(exponent, 23));
}

INLINE vi vi_splat(int32_t x) { return _mm512_set1_epi32(x); }
INLINE vi vi_load(const void *from) { return _mm512_loadu_si512(from); }
INLINE vi vi_and(vi a, vi b) { return _mm512_and_si512(a, b); }
INLINE vi vi_or(vi a, vi b) { return _mm512_or_si512(a, b); }
INLINE vi vi_xor(vi a, vi b) { return _mm512_xor_si512(a, b); }
INLINE vi vi_shift_left(vi x, int bits) { return _mm512_slli_epi32(x, (unsigned)bits); }
INLINE vi vi_shift_right(vi x, int bits) { return _mm512_srai_epi32(x, (unsigned)bits); }
INLINE vf vi_to_floats(vi x) { return _mm512_cvtepi32_ps(x); }

INLINE vi splat_four_bytes(const void *from) { return vi_splat(four_bytes(from)); }

INLINE void vf_store_bytes(int8_t *to, vf x) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}

INLINE void vi_store(void *to, vi x) { _mm512_storeu_si512(to, x); }
INLINE vi vi_add(vi a, vi b) { return _mm512_add_epi32(a, b); }
INLINE void vf_store_rounded(uint8_t *to, vf x, int32_t added) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8(vi_add(_mm512_cvtps_epi32(x), vi_splat(added))));
}
INLINE vi vf_to_integers(vf whole) { return _mm512_cvtps_epi32(whole); }
INLINE vf vf_load_bytes(const uint8_t *from) { return vi_to_floats(_mm512_cvtepu8_epi32(load_128(from))); }

#ifdef __AVX512VNNI__

typedef __m512i vq;
typedef int8_t Activation;

INLINE void vf_store_activations(Activation *to, vf x) { vf_store_bytes(to, x); }
INLINE vq vq_load(const uint8_t *from) { return _mm512_loadu_si512(from); }
INLINE vi vi_dot(vi sum, vq w, const Activation *a) {
    sum = _mm512_dpbusd_epi32(sum, w, splat_four_bytes(a));
    __asm__ volatile("" : "+v"(sum));
    return sum;
}

INLINE vi vi_dot_small(vi narrow, vi w, const int8_t *quad) { return vi_dot(narrow, w, quad); }
INLINE int32_t narrow_sum(int32_t front, int32_t back) { return front + back; }
INLINE vi vi_widen(vi narrow) { return narrow; }

INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *quad) {
    __asm__("vpdpbusd %2, %1, %0"
            : "+v"(sum)
            : "v"(splat_four_bytes(quad)), "v"(w));  // The intrinsic copies sums.
    return sum;
}

#else

typedef struct {
    vi even, odd;
} vq;
typedef int16_t Activation;

INLINE void vf_store_activations(Activation *to, vf x) {
    const __m256i ordered = _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x));
    _mm256_storeu_si256((__m256i *)to, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(ordered, 0xD8), 0xD8));
}

INLINE vq vq_load(const uint8_t *from) {
    const vi bytes = _mm512_loadu_si512(from);
    return (vq){_mm512_and_si512(bytes, _mm512_set1_epi16(0xFF)), _mm512_srli_epi16(bytes, 8)};
}

INLINE vi vi_dot(vi sum, vq w, const Activation *a) {
    sum = _mm512_add_epi32(sum, _mm512_madd_epi16(w.even, splat_four_bytes(a)));
    sum = _mm512_add_epi32(sum, _mm512_madd_epi16(w.odd, splat_four_bytes(a + 2)));
    __asm__ volatile("" : "+v"(sum));  // Else the compiler reorders the sums, and spills them.
    return sum;
}

INLINE vi vi_dot_small(vi narrow, vi w, const int8_t *quad) {
    narrow = _mm512_add_epi16(narrow, _mm512_maddubs_epi16(w, splat_four_bytes(quad)));
    __asm__ volatile("" : "+v"(narrow));
    return narrow;
}

INLINE int32_t narrow_sum(int32_t front, int32_t back) { return two_words(front, back); }
INLINE vi vi_widen(vi narrow) { return _mm512_madd_epi16(narrow, _mm512_set1_epi16(1)); }

#define SATURATES_PAIRS

INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *quad) {
    sum = vi_add(sum, vi_widen(_mm512_maddubs_epi16(splat_four_bytes(quad), w)));
    __asm__ volatile("" : "+v"(sum));
    return sum;
}

INLINE bool vi_has_large_pairs(vi w) {
    const vi sums = _mm512_abs_epi16(_mm512_maddubs_epi16(_mm512_set1_epi8(1), w));
    return _mm512_cmpgt_epi16_mask(sums, _mm512_set1_epi16(128));
}

#endif
