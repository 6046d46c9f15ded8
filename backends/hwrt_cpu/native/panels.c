#include "panels.h"

#include <stddef.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { FACTOR = sizeof(uint16_t) };

// Exchanges the bits under `mask` with those `distance` above them.
INLINE uint32_t exchange(uint32_t bits, uint32_t mask, int distance) {
    const uint32_t differing = (bits ^ bits >> distance) & mask;
    return bits ^ differing ^ differing << distance;
}

// Moves bit 4q + k to 8k + q, or back. Each step exchanges two binary digits of a bit's position.
INLINE uint32_t transpose_bits(uint32_t bits, bool pack) {
    static const struct {
        uint32_t mask;
        int distance;
    } steps[] = {{0x22222222, 1}, {0x0A0A0A0A, 3}, {0x00CC00CC, 6}, {0x0000F0F0, 12}};
    for (int i = 0; i < 4; i++)
        bits = exchange(bits, steps[pack ? i : 3 - i].mask, steps[pack ? i : 3 - i].distance);
    return bits;
}

typedef struct {
    char *panel, *plain;
    int lane;
    bool pack;
} Row;

// Copies the pieces of `size` bytes that make up bytes [first, end) of the row, with some bits flipped.
INLINE void copy_pieces(Row row, int64_t first, int64_t end, int size, uint32_t flip) {
    for (int64_t at = first; at < end; at += size) {
        char *packed = row.panel + at * LANES + row.lane * size;
        uint32_t piece = 0;
        memcpy(&piece, row.pack ? row.plain + at : packed, (size_t)size);
        piece ^= flip;
        memcpy(row.pack ? packed : row.plain + at, &piece, (size_t)size);
    }
}

INLINE void copy_records(Row row, DType dtype, int64_t bytes) {
    const int64_t record = bytes_of(dtype, record_size(dtype));
    for (int64_t start = 0; start < bytes; start += record) {
        const int64_t first = start + (dtype == Q6_K ? 0 : has_offsets(dtype) ? 2 * FACTOR : FACTOR);
        const int64_t end = start + record - (dtype == Q6_K ? FACTOR : 0);
        copy_pieces(row, start, first, FACTOR, 0);
        copy_pieces(row, first, end, QUAD, dtype == Q8_0 ? 0x01010101u * Q8_BIAS : 0);
        copy_pieces(row, end, start + record, FACTOR, 0);
        if (dtype == Q5_0) {
            char *high = row.pack ? row.panel + first * LANES + row.lane * QUAD : row.plain + first;
            uint32_t bits;
            memcpy(&bits, high, sizeof bits);
            bits = transpose_bits(bits, row.pack);
            memcpy(high, &bits, sizeof bits);
        }
    }
}

INLINE void copy_row(Row row, DType dtype, int64_t column, int64_t count) {
    const int64_t bytes = bytes_of(dtype, count);
    row.panel += bytes_of(dtype, column) * LANES;
    switch (dtype) {
    case F32: copy_pieces(row, 0, bytes, 4, 0); break;
    case F16:
    case BF16: copy_pieces(row, 0, bytes, 2, 0); break;
    case Q8_0: copy_records(row, Q8_0, bytes); break;
    case Q4_0: copy_records(row, Q4_0, bytes); break;
    default: copy_records(row, dtype, bytes);
    }
}

void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain) {
    copy_row((Row){panel, (char *)plain, lane, true}, dtype, column, count);
}

void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain) {
    copy_row((Row){(char *)panel, plain, lane, false}, dtype, column, count);
}
