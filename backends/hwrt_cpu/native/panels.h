// The layout of weights.
//
// A panel is 16 rows of a matrix, transposed so that one vector holds a piece of each row. A product
// then keeps one output in each lane and never sums across lanes, which makes a row's bits the same
// in any batch. A panel takes exactly the bytes of its 16 plain rows, so a matrix is packed in place;
// rows after the last whole panel stay plain. A stack is packed matrix by matrix, and the four axes of a
// convolution's weight as one matrix with a row for each filter. The layout is the same for every instruction
// set.
//
//   floats   [column][16 rows]
//   bytes    [quad][16 rows], and then [column][16 rows] for any columns after the last whole quad
//   records  [record][piece][16 rows], where a piece is a float16 factor or a quad of any other bytes
//
// So the piece at byte `at` of a plain row is at `at * LANES`. On the way, bits move within a record until
// each block has quads of its own, which the same shifts take apart for every block. Value k of a block's
// quad q has
//
//   its low four bits   in byte k of the block's quad q % 4 of `values`, from bit q / 4 * 4
//   a fifth bit         in byte k of the block's one quad of `high`, at bit q
//   a fifth and sixth   in byte k of the block's quad q % 2 of `high`, from bit q / 2 * 2
//
// Q8_0's values get Q8_BIAS instead, since x86 multiplies unsigned by signed bytes. For the same reason a
// panel of uint8 holds each value less 128, as int8.
#pragma once

#include <stdbool.h>

#include "program.h"

// A block is 32 values, which in every format have one scale or two. A record is one block, or eight.
enum { LANES = 16, BLOCK = 32, QUAD = 4, QUADS = BLOCK / QUAD, LONG_RECORD = 8 * BLOCK, Q8_BIAS = 128 };

// GGUF's records. `hwrt.values.blocks` says what their fields mean.
typedef struct {
    uint16_t scale;
    int8_t values[BLOCK];
} Q8Record;

typedef struct {
    uint16_t scale;
    uint8_t values[BLOCK / 2];
} Q4Record;

typedef struct {
    uint16_t scale;
    uint8_t high[BLOCK / 8], values[BLOCK / 2];
} Q5Record;

typedef struct {
    uint16_t scale, offset;
    uint8_t groups[12], values[LONG_RECORD / 2];
} Q4KRecord;

typedef struct {
    uint16_t scale, offset;
    uint8_t groups[12], high[LONG_RECORD / 8], values[LONG_RECORD / 2];
} Q5KRecord;

typedef struct {
    uint8_t values[LONG_RECORD / 2], high[LONG_RECORD / 4];
    int8_t groups[16];
    uint16_t scale;
} Q6KRecord;

static inline bool is_float(DType dtype) { return dtype <= Q6_K; }
static inline bool in_blocks(DType dtype) { return dtype >= Q8_0 && dtype <= Q6_K; }
static inline bool has_offsets(DType dtype) { return dtype == Q4_K || dtype == Q5_K; }

// How many values a record of a block format holds.
static inline int record_size(DType dtype) { return dtype >= Q4_K ? LONG_RECORD : BLOCK; }

// The bytes that `count` values take.
static inline int64_t bytes_of(DType dtype, int64_t count) {
    switch (dtype) {
    case Q8_0: return count / BLOCK * (int64_t)sizeof(Q8Record);
    case Q4_0: return count / BLOCK * (int64_t)sizeof(Q4Record);
    case Q5_0: return count / BLOCK * (int64_t)sizeof(Q5Record);
    case Q4_K: return count / LONG_RECORD * (int64_t)sizeof(Q4KRecord);
    case Q5_K: return count / LONG_RECORD * (int64_t)sizeof(Q5KRecord);
    case Q6_K: return count / LONG_RECORD * (int64_t)sizeof(Q6KRecord);
    case I64: return 8 * count;
    case F32:
    case I32:
    case U32: return 4 * count;
    case F16:
    case BF16: return 2 * count;
    default: return count;
    }
}

// Copies `count` columns of one row, from `column` on, between `plain` and lane `lane` of a panel.
// For a block format both are whole records, and for bytes whole quads but at the end of the row.
void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain);
void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain);
