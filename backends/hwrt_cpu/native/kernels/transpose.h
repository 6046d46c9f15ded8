// Turns a block of floats, or of anything else of their size.
#pragma once

#include "../vector/vector.h"

// `from` has `rows` rows of `columns` values. Strides are in floats.
static void transpose(const float *from, int64_t from_stride, float *to, int64_t to_stride, int64_t rows,
                      int64_t columns) {
    const int64_t tiled_rows = rows / 8 * 8, tiled_columns = columns / 8 * 8;
    for (int64_t column = 0; column < tiled_columns; column += 8)
        for (int64_t row = 0; row < tiled_rows; row += 8)
            transpose_8x8(from + row * from_stride + column, from_stride, to + column * to_stride + row,
                          to_stride);
    for (int64_t column = tiled_columns; column < columns; column++)
        for (int64_t row = 0; row < tiled_rows; row++)
            to[column * to_stride + row] = from[row * from_stride + column];
    for (int64_t row = tiled_rows; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
}
