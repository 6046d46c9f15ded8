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

// GGUF gives each of 32 bytes a field of `bits` bits from each of several blocks. This gives each block a
// part of those bytes, with a field from each of several quads. Doing it twice changes nothing.
INLINE void transpose_fields(uint8_t *bytes, int count, int bits) {
    for (uint8_t *run = bytes; run < bytes + count; run += BLOCK)
        for (int width = 4; width >= bits; width /= 2) {
            const uint8_t mask = width == 4 ? 0x0F : width == 2 ? 0x33 : 0x55;
            const int apart = width * QUAD;
            for (uint8_t *first = run; first < run + BLOCK; first += 2 * apart)
                for (int i = 0; i < apart; i++) {
                    const uint8_t differing = (first[i] >> width ^ first[i + apart]) & mask;
                    first[i] ^= (uint8_t)(differing << width), first[i + apart] ^= differing;
                }
        }
}

// Between GGUF's order of bits and a panel's.
INLINE void recode(DType dtype, void *record, bool pack) {
    Q8Record *q8 = record;
    Q5Record *q5 = record;
    Q4KRecord *q4k = record;
    Q5KRecord *q5k = record;
    Q6KRecord *q6k = record;
    uint32_t high;
    switch (dtype) {
    case Q8_0:
        for (int k = 0; k < BLOCK; k++) q8->values[k] ^= (int8_t)-Q8_BIAS;
        break;
    case Q5_0:
        memcpy(&high, q5->high, sizeof high);
        high = transpose_bits(high, pack);
        memcpy(q5->high, &high, sizeof high);
        break;
    case Q4_K: transpose_fields(q4k->values, sizeof q4k->values, 4); break;
    case Q5_K:
        transpose_fields(q5k->values, sizeof q5k->values, 4);
        transpose_fields(q5k->high, sizeof q5k->high, 1);
        break;
    case Q6_K:
        transpose_fields(q6k->values, sizeof q6k->values, 4);
        transpose_fields(q6k->high, sizeof q6k->high, 2);
        break;
    default: break;
    }
}

typedef struct {
    char *panel, *plain;
    int lane;
    bool pack;
} Row;

// Copies the pieces of `size` bytes that make up bytes [first, end) of the row.
INLINE void copy_pieces(Row row, int64_t first, int64_t end, int size) {
    for (int64_t at = first; at < end; at += size) {
        char *packed = row.panel + at * LANES + row.lane * size;
        memcpy(row.pack ? packed : row.plain + at, row.pack ? row.plain + at : packed, (size_t)size);
    }
}

INLINE void copy_records(Row row, DType dtype, int64_t bytes) {
    const int64_t size = bytes_of(dtype, record_size(dtype));
    const int64_t first = dtype == Q6_K ? 0 : has_offsets(dtype) ? 2 * FACTOR : FACTOR;  // of the quads
    const int64_t end = dtype == Q6_K ? size - FACTOR : size;
    for (int64_t start = 0; start < bytes; start += size) {
        Q6KRecord largest;
        const Row record = {row.panel + start * LANES, (char *)&largest, row.lane, row.pack};
        if (row.pack) recode(dtype, memcpy(record.plain, row.plain + start, (size_t)size), true);
        copy_pieces(record, 0, first, FACTOR);
        copy_pieces(record, first, end, QUAD);
        copy_pieces(record, end, size, FACTOR);
        if (!row.pack)
            recode(dtype, record.plain, false), memcpy(row.plain + start, record.plain, (size_t)size);
    }
}

// `flip` has the bits that change in each byte.
INLINE void copy_bytes(Row row, int64_t count, uint32_t flip) {
    for (int64_t at = 0; at + QUAD <= count; at += QUAD) {
        char *packed = row.panel + at * LANES + row.lane * QUAD;
        uint32_t quad;
        memcpy(&quad, row.pack ? row.plain + at : packed, QUAD);
        quad ^= flip * 0x01010101;
        memcpy(row.pack ? packed : row.plain + at, &quad, QUAD);
    }
    for (int64_t at = count / QUAD * QUAD; at < count; at++) {
        char *packed = row.panel + at * LANES + row.lane;
        *(row.pack ? packed : row.plain + at) = (char)(*(row.pack ? row.plain + at : packed) ^ (char)flip);
    }
}

INLINE void copy_row(Row row, DType dtype, int64_t column, int64_t count) {
    const int64_t bytes = bytes_of(dtype, count);
    row.panel += bytes_of(dtype, column) * LANES;
    switch (dtype) {
    case F32: copy_pieces(row, 0, bytes, 4); break;
    case Q8_0: copy_records(row, Q8_0, bytes); break;
    case Q4_0: copy_records(row, Q4_0, bytes); break;
    case Q5_0: copy_records(row, Q5_0, bytes); break;
    case Q4_K: copy_records(row, Q4_K, bytes); break;
    case Q5_K: copy_records(row, Q5_K, bytes); break;
    case Q6_K: copy_records(row, Q6_K, bytes); break;
    case I8: copy_bytes(row, bytes, 0); break;
    case U8: copy_bytes(row, bytes, 0x80); break;
    default: copy_pieces(row, 0, bytes, 2);
    }
}

void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain) {
    copy_row((Row){panel, (char *)plain, lane, true}, dtype, column, count);
}

void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain) {
    copy_row((Row){(char *)panel, plain, lane, false}, dtype, column, count);
}
