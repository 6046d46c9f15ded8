// Turns a block of floats, or of anything else of their size.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

// A constant count of rows lets the compiler weave them in vectors.
INLINE void interleave(const float *from, int64_t stride, float *restrict to, const int rows,
                       int64_t columns) {
    for (int64_t column = 0; column < columns; column++) UNROLL for (int row = 0; row < rows; row++) to[column * rows + row] = from[row * stride + column];
}

// `from` has `rows` rows of `columns` values. Strides are in floats. The last tiles overlap the ones before.
static void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
    if (to_stride == rows && (rows == 2 || rows == 4)) {
        rows == 2 ? interleave(from, from_stride, to, 2, columns) : interleave(from, from_stride, to, 4, columns);
        return;
    }
    if (rows < 8 || columns < 8) {
        for (int64_t row = 0; row < rows; row++)
            for (int64_t column = 0; column < columns; column++)
                to[column * to_stride + row] = from[row * from_stride + column];
        return;
    }
    for (int64_t across = 0; across < columns; across += 8)
        for (int64_t down = 0; down < rows; down += 8) {
            const int64_t row = min(down, rows - 8), column = min(across, columns - 8);
            transpose_8x8(from + row * from_stride + column, from_stride, to + column * to_stride + row,
                          to_stride);
        }
}
