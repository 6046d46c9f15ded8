// Projections of many rows, on tensor cores. The activations come from round_rows.
//
// A block multiplies 64 rows of activations by 128 rows of weights, and each of its four warps takes 32
// of those. For a gated product a warp takes 16 of the gate's and the same 16 of the up weight's, so
// both factors of an output end up in one thread.
//
// The depth goes through shared memory in stages of two pieces, three stages in flight. A piece is the
// 32 bytes of a row that one tile multiplies, which for Q8_0 is one block. A lane reads its 8 bytes of a
// piece in one load: that reorders the depth, but alike in both operands, and meets no bank conflict.
#include "projection.cuh"

enum { TILE_ROWS = 64, TILE_WEIGHTS = 128, THREADS = 128, STAGES = 3, PIECES = 2, PIECE_BYTES = 32 };
enum { LINES = TILE_ROWS + TILE_WEIGHTS, LOADS = LINES * PIECES * 2 / THREADS };

typedef uint4 Stage[PIECES][LINES][2];

// The output column of one of a block's 128 rows of weights.
DEVICE i64 column_of(const Strip &strip, int line) {
    return strip.column + (strip.gated ? line / 32 * 16 + line % 16 : line);
}
DEVICE Tensor weight_of(const Strip &strip, int line) { return line % 32 < 16 ? strip.first : strip.second; }
DEVICE i64 clamped(i64 index, i64 count) { return index < count ? index : count - 1; }

template <class Format, bool quantized>
DEVICE void project(const Step &step) {
    __shared__ Stage stages[STAGES];
    const Tensor x = operand(step, X), scales = operand(step, X_SCALES);
    const u32 bands = (u32)ceil_div(step.options[MOST_ROWS], TILE_ROWS);
    const Strip strip =
        find_strip(step, blockIdx.x / bands, step.options[GATED] ? TILE_WEIGHTS / 2 : TILE_WEIGHTS);
    const i64 rows = x.size / x.last(), band = (i64)(blockIdx.x % bands) * TILE_ROWS;
    const i64 row_bytes = x.last() * (quantized ? 1 : 2), pieces = row_bytes / PIECE_BYTES;
    if (band >= rows || strip.column >= strip.width) return;

    // Four threads copy a line's 64 bytes. Lines past an edge repeat the last one, and are never stored.
    const int part = threadIdx.x % 4;
    const uint4 *sources[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const int line = i * (THREADS / 4) + threadIdx.x / 4, of_weights = line - TILE_ROWS;
        sources[i] =
            (const uint4 *)(line < TILE_ROWS
                                ? x.data + clamped(band + line, rows) * row_bytes
                                : weight_of(strip, of_weights).data +
                                      clamped(column_of(strip, of_weights), strip.width) * row_bytes);
    }
    const auto fetch = [&](i64 turn) {
        const bool wanted = turn * PIECES + part / 2 < pieces;
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            start_copy(&stages[turn % STAGES][part / 2][i * (THREADS / 4) + threadIdx.x / 4][part % 2],
                       sources[i] + (wanted ? 4 * turn + part : 0), wanted);
        commit_copies();
    };

    const int g = lane_index() / 4, t = lane_index() % 4, own = threadIdx.x / WARP * 32;
    const int live_tiles = (int)ceil_div(rows - band < TILE_ROWS ? rows - band : TILE_ROWS, 16);
    float sum[4][4][4] = {};  // by 16 rows, by 8 weights, and as the tile primitive has them
    for (int turn = 0; turn < STAGES - 1; turn++) fetch(turn);
    for (i64 turn = 0; turn * PIECES < pieces; turn++) {
        await_copies<STAGES - 2>();
        __syncthreads();  // This turn's stage is whole, and everyone has left the one that is refilled next.
        fetch(turn + STAGES - 1);
#pragma unroll
        for (int within = 0; within < PIECES; within++) {
            const i64 piece = turn * PIECES + within;
            if (piece >= pieces) break;
            const uint2(*lines)[4] = (const uint2(*)[4])stages[turn % STAGES][within];
            u32 b[4][2];
            float weight_scales[4][2];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const uint2 words = lines[TILE_ROWS + own + 8 * n + g][t];
                b[n][0] = words.x, b[n][1] = words.y;
#pragma unroll
                for (int i = 0; quantized && i < 2; i++) {
                    const i64 column = clamped(column_of(strip, own + 8 * n + 2 * t + i), strip.width);
                    weight_scales[n][i] = half_to_float(
                        block_scales(n < 2 ? strip.first : strip.second)[column * pieces + piece]);
                }
            }
#pragma unroll
            for (int m = 0; m < 4; m++) {
                if (m >= live_tiles) break;
                const uint2 upper = lines[16 * m + g][t], lower = lines[16 * m + 8 + g][t];
                const u32 a[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    if constexpr (quantized) {
                        int dots[4] = {};
                        Format::multiply(dots, a, b[n]);
#pragma unroll
                        for (int i = 0; i < 4; i++) {
                            const i64 row = clamped(band + 16 * m + g + i / 2 * 8, rows);
                            sum[m][n][i] +=
                                dots[i] * (scales.floats()[row * pieces + piece] * weight_scales[n][i % 2]);
                        }
                    } else {
                        Format::multiply(sum[m][n], a, b[n]);
                    }
                }
            }
        }
    }
    await_copies<0>();

#pragma unroll
    for (int each = 0; each < 4 * 4 * 4; each++) {
        const int m = each / 16, n = each / 4 % 4, i = each % 4;
        const i64 row = band + 16 * m + g + i / 2 * 8;
        if (row >= rows || (strip.gated && n >= 2)) continue;
        const float unit = quantized ? 1 : scales.floats()[row], value = sum[m][n][i] * unit;
        emit(strip, row, column_of(strip, own + 8 * n + 2 * t + i % 2),
             strip.gated ? sigmoid_weighted(value) * (sum[m][n | 2][i] * unit) : value);
    }
}

KERNEL(project_tiles_float16, THREADS) { project<HalfTile, false>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(project_tiles_bfloat16, THREADS) { project<BfloatTile, false>(step); }
#endif
KERNEL(project_tiles_q8_0, THREADS) { project<ByteTile, true>(step); }
