// The primitives on AVX2, with FMA and F16C. A vector is two registers. With AVX-VNNI, only
// `vi_dot_bytes` differs.
//
// The byte multiply of AVX2 adds two neighbouring products in 16 bits, and saturates. Against Q8_0's weights
// it is exact only while two neighbouring activations sum to within ±128, so they are rounded to keep that.
#pragma once

#include "x86.h"

enum { PANELS_AT_ONCE = 1 };
#define BOUNDS_PAIRS

typedef struct {
    __m256 low, high;
} vf;
typedef struct {
    __m256i low, high;
} vi;
typedef vi vq;
typedef int8_t Activation;

#define BOTH(operation, a, b) {operation(a.low, b.low), operation(a.high, b.high)}

INLINE __m256 widen_bf16(const uint16_t *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
}

INLINE __m256 power_of_two(__m256 rounded) {
    const __m256i exponent = _mm256_add_epi32(_mm256_castps_si256(rounded), _mm256_set1_epi32(127));
    return _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
}

INLINE vf vf_splat(float x) { return (vf){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE vf vf_load(const float *from) { return (vf){_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
INLINE vf vf_load_f16(const uint16_t *from) {
    return (vf){_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
INLINE vf vf_load_bf16(const uint16_t *from) { return (vf){widen_bf16(from), widen_bf16(from + 8)}; }
INLINE void vf_store(float *to, vf x) { _mm256_storeu_ps(to, x.low), _mm256_storeu_ps(to + 8, x.high); }

INLINE void vf_store_f16(uint16_t *to, vf x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128((__m128i *)(to + 8), _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

INLINE __m256 load_few(const float *from, int count, float fill) {
    const __m256i mask =
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    return _mm256_blendv_ps(_mm256_set1_ps(fill), _mm256_maskload_ps(from, mask), _mm256_castsi256_ps(mask));
}

INLINE vf vf_load_few(const float *from, int count, float fill) {
    if (count <= 8) return (vf){load_few(from, count, fill), _mm256_set1_ps(fill)};
    return (vf){_mm256_loadu_ps(from), load_few(from + 8, count - 8, fill)};
}

// In pieces, since a masked store is slow on AMD's processors.
INLINE void vf_store_few(float *to, int count, vf x) {
    if (count & 8) _mm256_storeu_ps(to, x.low), to += 8, x.low = x.high;
    __m128 rest = _mm256_castps256_ps128(x.low);
    if (count & 4) _mm_storeu_ps(to, rest), to += 4, rest = _mm256_extractf128_ps(x.low, 1);
    if (count & 2) _mm_storel_pi((__m64 *)to, rest), to += 2, rest = _mm_movehl_ps(rest, rest);
    if (count & 1) _mm_store_ss(to, rest);
}

INLINE __m256 max_or_nan(__m256 a, __m256 b) {
    return _mm256_or_ps(_mm256_max_ps(a, b), _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
}

INLINE __m256 evens(vf x) {
    return _mm256_castpd_ps(
        _mm256_permute4x64_pd(_mm256_castps_pd(_mm256_shuffle_ps(x.low, x.high, 0x88)), 0xD8));
}

INLINE __m256 odds(vf x) {
    return _mm256_castpd_ps(
        _mm256_permute4x64_pd(_mm256_castps_pd(_mm256_shuffle_ps(x.low, x.high, 0xDD)), 0xD8));
}

INLINE __m256 one_after(__m256 a, __m256 b) {
    return (__m256)_mm256_alignr_epi8((__m256i)_mm256_permute2f128_ps(a, b, 0x21), (__m256i)a, 4);
}

INLINE __m256 one_before(__m256 a, __m256 b) {
    return (__m256)_mm256_alignr_epi8((__m256i)b, (__m256i)_mm256_permute2f128_ps(a, b, 0x21), 12);
}

INLINE vf vf_settled(vf x) {
    __asm__ volatile("" : "+x"(x.low), "+x"(x.high));
    return x;
}

INLINE vf vf_evens(vf a, vf b) { return (vf){evens(a), evens(b)}; }
INLINE vf vf_odds(vf a, vf b) { return (vf){odds(a), odds(b)}; }
INLINE vf vf_one_after(vf a, vf b) { return (vf){one_after(a.low, a.high), one_after(a.high, b.low)}; }
INLINE vf vf_one_before(vf a, vf b) { return (vf){one_before(a.high, b.low), one_before(b.low, b.high)}; }
INLINE vf vf_add(vf a, vf b) { return (vf)BOTH(_mm256_add_ps, a, b); }
INLINE vf vf_sub(vf a, vf b) { return (vf)BOTH(_mm256_sub_ps, a, b); }
INLINE vf vf_mul(vf a, vf b) { return (vf)BOTH(_mm256_mul_ps, a, b); }
INLINE vf vf_div(vf a, vf b) { return (vf)BOTH(_mm256_div_ps, a, b); }
INLINE vf vf_max(vf a, vf b) { return (vf)BOTH(_mm256_max_ps, a, b); }
INLINE vf vf_min(vf a, vf b) { return (vf)BOTH(_mm256_min_ps, a, b); }
// The sum of each two neighbours, twice and in some order.
INLINE vf vf_pair_sums(vf x) {
    const __m256 sums = _mm256_hadd_ps(x.low, x.high);
    return (vf){sums, sums};
}
INLINE vf vf_max_or_nan(vf a, vf b) { return (vf)BOTH(max_or_nan, a, b); }
INLINE vf vf_fma(vf a, vf b, vf c) {
    return (vf){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
INLINE vf vf_power_of_two(vf rounded) { return (vf){power_of_two(rounded.low), power_of_two(rounded.high)}; }

INLINE float vf_sum(vf x) {
    const __m256 eight = _mm256_add_ps(x.low, x.high);
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE float vf_largest(vf x) {
    const __m256 eight = _mm256_max_ps(x.low, x.high);
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE __m256i to_words(vf x) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(_mm256_cvtps_epi32(x.low), _mm256_cvtps_epi32(x.high)),
                                    0xD8);
}

INLINE void vf_store_bytes(int8_t *to, vf x) {
    const __m256i words = to_words(x);
    _mm_storeu_si128((__m128i *)to,
                     _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

INLINE void vf_store_activations(Activation *to, vf x) { vf_store_bytes(to, x); }

INLINE vi vi_splat(int32_t x) { return (vi){_mm256_set1_epi32(x), _mm256_set1_epi32(x)}; }
INLINE vf vi_to_floats(vi x) { return (vf){_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }

INLINE vq vq_load(const uint8_t *from) { return (vq){load_256(from), load_256(from + 32)}; }

INLINE vi vi_dot(vi sum, vq w, const Activation *quad) {
    const vi a = vi_splat(four_bytes(quad)), ones = vi_splat(0x00010001);
    const vi pairs = BOTH(_mm256_maddubs_epi16, w, a), products = BOTH(_mm256_madd_epi16, pairs, ones);
    sum = (vi)BOTH(_mm256_add_epi32, sum, products);
    __asm__ volatile(""
                     : "+x"(sum.low),
                       "+x"(sum.high));  // Else the compiler reorders the sums, and spills them.
    return sum;
}

INLINE vi vi_load(const void *from) { return (vi){load_256(from), load_256((const char *)from + 32)}; }
INLINE vi vi_and(vi a, vi b) { return (vi)BOTH(_mm256_and_si256, a, b); }
INLINE vi vi_or(vi a, vi b) { return (vi)BOTH(_mm256_or_si256, a, b); }
INLINE vi vi_xor(vi a, vi b) { return (vi)BOTH(_mm256_xor_si256, a, b); }
INLINE vi vi_shift_left(vi x, int bits) {
    return (vi){_mm256_slli_epi32(x.low, bits), _mm256_slli_epi32(x.high, bits)};
}
INLINE vi vi_shift_right(vi x, int bits) {
    return (vi){_mm256_srai_epi32(x.low, bits), _mm256_srai_epi32(x.high, bits)};
}

INLINE vi vi_dot_small(vi narrow, vi w, const int8_t *quad) {
    const vi a = vi_splat(four_bytes(quad)), products = BOTH(_mm256_maddubs_epi16, w, a);
    narrow = (vi)BOTH(_mm256_add_epi16, narrow, products);
    __asm__ volatile("" : "+x"(narrow.low), "+x"(narrow.high));
    return narrow;
}

INLINE int32_t narrow_sum(int32_t front, int32_t back) { return two_words(front, back); }

INLINE vi vi_widen(vi narrow) {
    const vi ones = vi_splat(0x00010001);
    return (vi)BOTH(_mm256_madd_epi16, narrow, ones);
}

INLINE void vi_store(void *to, vi x) {
    _mm256_storeu_si256((__m256i *)to, x.low), _mm256_storeu_si256((__m256i *)((char *)to + 32), x.high);
}
INLINE vi vi_add(vi a, vi b) { return (vi)BOTH(_mm256_add_epi32, a, b); }
INLINE void vf_store_rounded(uint8_t *to, vf x, int32_t added) {
    const __m256i words = _mm256_and_si256(_mm256_add_epi16(to_words(x), _mm256_set1_epi16((int16_t)added)),
                                           _mm256_set1_epi16(0xFF));
    _mm_storeu_si128((__m128i *)to,
                     _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
INLINE vi vf_to_integers(vf whole) {
    return (vi){_mm256_cvtps_epi32(whole.low), _mm256_cvtps_epi32(whole.high)};
}
INLINE vf vf_load_bytes(const uint8_t *from) {
    return vi_to_floats(
        (vi){_mm256_cvtepu8_epi32(_mm_loadu_si64(from)), _mm256_cvtepu8_epi32(_mm_loadu_si64(from + 8))});
}

#ifdef __AVXVNNI__

INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *quad) {
    const __m256i a = _mm256_set1_epi32(four_bytes(quad));
    __asm__("%{vex%} vpdpbusd %2, %1, %0"
            : "+x"(sum.low)
            : "x"(a), "x"(w.low));  // The intrinsic copies sums.
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.high) : "x"(a), "x"(w.high));
    return sum;
}

#else

#define SATURATES_PAIRS

INLINE vi vi_dot_bytes(vi sum, vi w, const uint8_t *quad) {
    const vi a = vi_splat(four_bytes(quad));
    sum = vi_add(sum, vi_widen((vi)BOTH(_mm256_maddubs_epi16, a, w)));
    __asm__ volatile("" : "+x"(sum.low), "+x"(sum.high));
    return sum;
}

INLINE bool vi_has_large_pairs(vi w) {
    const vi ones = vi_splat(0x01010101), sums = BOTH(_mm256_maddubs_epi16, ones, w);
    const __m256i largest = _mm256_max_epi16(_mm256_abs_epi16(sums.low), _mm256_abs_epi16(sums.high));
    return _mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, _mm256_set1_epi16(128)));
}

#endif
