// The layout of weights.
//
// A panel is 16 rows of a matrix, transposed so that one vector holds a piece of each row. A product
// then keeps one output in each lane and never sums across lanes, which makes a row's bits the same
// in any batch. A panel takes exactly the bytes of its 16 plain rows, so a matrix is packed in place;
// rows after the last whole panel stay plain. A stack is packed matrix by matrix. The layout is the same for
// every instruction set.
//
//   floats   [column][16 rows]
//   blocks   [block of 32 columns] Q8Panel or Q4Panel
#pragma once

#include <stdbool.h>

#include "program.h"

enum { LANES = 16, BLOCK = 32, QUAD = 4, Q8_BIAS = 128, Q4_BIAS = 8 };

// GGUF's Q8_0.
typedef struct {
    uint16_t scale;
    int8_t values[BLOCK];
} Q8Block;

// GGUF's Q4_0. The low halves of the bytes are the first 16 values, and the high halves the last 16.
typedef struct {
    uint16_t scale;
    uint8_t values[BLOCK / 2];  // plus Q4_BIAS
} Q4Block;

typedef struct {
    uint16_t scales[LANES];
    uint8_t values[BLOCK / QUAD][LANES][QUAD];  // plus Q8_BIAS: x86 multiplies unsigned by signed bytes
} Q8Panel;

typedef struct {
    uint16_t scales[LANES];
    uint8_t values[BLOCK / 2 / QUAD][LANES][QUAD];  // the bytes of a Q4Block, as they are
} Q4Panel;

static inline bool in_blocks(DType dtype) { return dtype == Q8_0 || dtype == Q4_0; }
static inline bool is_float(DType dtype) { return dtype <= Q4_0; }

// The bytes that `count` values take.
static inline int64_t bytes_of(DType dtype, int64_t count) {
    switch (dtype) {
    case Q8_0: return count / BLOCK * (int64_t)sizeof(Q8Block);
    case Q4_0: return count / BLOCK * (int64_t)sizeof(Q4Block);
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
// For a block format both are multiples of BLOCK.
void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain);
void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain);
