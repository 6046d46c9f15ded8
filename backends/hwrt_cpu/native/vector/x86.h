// The primitives that AVX2 and AVX-512 share.
#pragma once

#include <immintrin.h>

enum { VQ_BIAS = Q8_BIAS, BYTE_DTYPE = U8 };

INLINE __m128i load_128(const void *from) { return _mm_loadu_si128((const __m128i *)from); }
INLINE __m256i load_256(const void *from) { return _mm256_loadu_si256((const __m256i *)from); }

INLINE int32_t four_bytes(const void *from) {
    int32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return bytes;
}

INLINE int32_t two_words(int32_t low, int32_t high) {
    return (int32_t)((uint16_t)low | (uint32_t)high << 16);
}

INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// Volatile, like the sums around it, so that it stays among them. The compiler would gather a tile's
// prefetches into one burst, which is more than the processor can have in flight.
INLINE void prefetch(const void *at, int64_t bytes) {
    __asm__ volatile("prefetcht0 %a0" : : "p"((uintptr_t)at + (uintptr_t)bytes));
}

// Each half of a register is a 4 × 4 transpose of its own, so nothing crosses between halves.
INLINE void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    UNROLL for (int half = 0; half < 2; half++, from += 4, to += 4 * to_stride) {
        __m256 rows[4];
        UNROLL for (int r = 0; r < 4; r++)
            rows[r] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from + r * from_stride)),
                                           _mm_loadu_ps(from + (r + 4) * from_stride), 1);
        const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpacklo_ps(rows[2], rows[3]);
        const __m256 c = _mm256_unpackhi_ps(rows[0], rows[1]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(to, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(to + to_stride, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps(to + 2 * to_stride, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(to + 3 * to_stride, _mm256_shuffle_ps(c, d, 0xEE));
    }
}
