// Projections of many rows, on tensor cores. The activations come from round_rows.
//
// A block multiplies 64 rows of activations by some rows of weights, of which each of its four warps takes
// `across` tiles of 8. For a gated product half of a warp's are the gate's and half are the same rows of
// the up weight's.
//
// The depth goes through shared memory in stages of two pieces, three stages in flight. A piece is the
// 32 bytes of a row that one tile multiplies, which for Q8_0 is one block. A lane reads its 8 bytes of a
// piece in one load: that reorders the depth, but alike in both operands, and meets no bank conflict.
// A block of Q4_0 fills only half of its piece, and becomes int8 on its way from there to the registers.
// Q5_0 and the K formats become int8 before that, on their way into shared memory.
//
// The sums leave through shared memory too, so that each thread finishes one column and stores coalesce.
#pragma once

#include "projection.cuh"
#include "unpacking.cuh"

enum { TILE_ROWS = BAND_ROWS, THREADS = 128, STAGES = 3, PIECES = 2, PIECE_BYTES = 32 };

// The output column of one of a block's rows of weights, where a warp has two halves of `half` rows.
DEVICE i64 column_of(const Strip &strip, int line, int half) {
    return strip.column + (strip.gated ? line / (2 * half) * half + line % half : line);
}
DEVICE i64 clamped(i64 index, i64 count) { return index < count ? index : count - 1; }

// The rows that a block multiplies: neighbours, or a band of routes. Lines past `count` repeat the last.
struct Rows {
    int count, expert;
    const u32 *of_x, *of_out;  // for each line
};

// The whole block must call it.
DEVICE Rows find_rows(const Step &step, const Tensor &x, u32 index) {
    __shared__ u32 of_x[TILE_ROWS], of_out[TILE_ROWS];
    const Tensor table = operand(step, BANDS);
    const Band *band = table.dtype == ABSENT ? nullptr : (const Band *)table.data + index;
    const int count =
        band ? band->count : (int)at_most(x.size / x.last() - (i64)index * TILE_ROWS, TILE_ROWS);
    if (count > 0 && threadIdx.x < TILE_ROWS) {
        const u32 line = (u32)clamped(threadIdx.x, count),
                  row = band ? band->routes[line] : index * TILE_ROWS + line;
        of_x[threadIdx.x] = row / (u32)step.options[ROUTES_A_ROW], of_out[threadIdx.x] = row;
    }
    __syncthreads();
    return {count, band ? band->expert : 0, of_x, of_out};
}

// Brings a block's `lines` rows of weights into a stage, for the formats that no plain copy can. A thread
// reads its groups before a turn's products and unpacks them after, so it does not wait for memory.
template <int dtype, int lines>
struct Unpacker {
    enum { EACH = lines * PIECES / THREADS };
    Tensor weights[EACH];
    i64 starts[EACH];  // the first group of each row
    Packed packed[EACH];

    __device__ static int line(int i) { return i * (THREADS / PIECES) + threadIdx.x / PIECES; }
    __device__ static int within() { return threadIdx.x % PIECES; }

    // Pieces past the end repeat the last one, and are never multiplied.
    __device__ void read(i64 turn, i64 pieces) {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            packed[i] = read_group<dtype>(weights[i], starts[i] + clamped(turn * PIECES + within(), pieces));
    }

    __device__ void store(i64 turn, uint4 (&stage)[PIECES][TILE_ROWS + lines][2],
                          Factors (&factors)[PIECES][lines]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const Unpacked group = unpack_group<dtype>(packed[i], turn * PIECES + within());
            uint4 *to = stage[within()][TILE_ROWS + line(i)];
            to[0] = group.bytes[0], to[1] = group.bytes[1], factors[within()][line(i)] = group.factors;
        }
    }
};

// Adds one tile's product to `sum`, given the factors of a thread's two columns, and the scales and sums of
// its two rows.
template <class Format, int dtype>
DEVICE void multiply_groups(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2],
                            const Factors (&factors)[2], const float (&x_scales)[2],
                            const float (&x_sums)[2]) {
    // The halves of a group of Q6_K have a scale each, so each is multiplied with zeros for the other.
    const bool in_last = dtype == Q6_K && lane_index() % 4 >= 2;
    int first[4] = {}, last[4] = {};
    Format::multiply(first, a, {in_last ? 0 : b[0], in_last ? 0 : b[1]});
    if (dtype == Q6_K) Format::multiply(last, a, {in_last ? b[0] : 0, in_last ? b[1] : 0});
#pragma unroll
    for (int i = 0; i < 4; i++)
        sum[i] += scaled_dots<dtype>(first[i], last[i], factors[i % 2], x_scales[i / 2], x_sums[i / 2]);
}

// Adds the biases, applies the gate and stores. `sums` has a column for each of the block's rows of weights.
template <int half, int stride>
DEVICE void finish(const Step &step, const Strip &strip, const Rows &rows, const float (*sums)[stride]) {
    const int columns = strip.gated ? 4 * half : 8 * half, own = threadIdx.x % columns;
    const int at = strip.gated ? own / half * 2 * half + own % half : own;
    const i64 column = strip.column + own;
    const float bias = bias_of(step, strip, false, rows.expert, column);
    const float up_bias = strip.gated ? bias_of(step, strip, true, rows.expert, column) : 0;
#pragma unroll 4
    for (int line = threadIdx.x / columns; line < rows.count; line += THREADS / columns) {
        const float value = sums[line][at] + bias;
        emit(strip, rows.of_out[line], column,
             strip.gated ? gated_output(step, value, sums[line][at + half] + up_bias) : value);
    }
}

template <class Format, int dtype, int across>
DEVICE void project(const Step &step) {
    constexpr bool packed = dtype == Q4_0, quantized = in_blocks(dtype), unpacks = needs_unpacking(dtype);
    constexpr int HALF = 4 * across, TILE_WEIGHTS = 8 * HALF, LINES = TILE_ROWS + TILE_WEIGHTS;
    constexpr int LOADS = (unpacks ? TILE_ROWS : LINES) * PIECES * 2 / THREADS;
    __shared__ uint4 stages[STAGES][PIECES][LINES][2];
    __shared__ Factors staged_factors[STAGES][PIECES][unpacks ? TILE_WEIGHTS : 1];
    const Tensor x = operand(step, X), scales = operand(step, X_SCALES);
    const u32 bands = (u32)ceil_div(step.options[MOST_ROWS], TILE_ROWS);
    const Strip strip =
        find_strip(step, blockIdx.x / bands, step.options[GATED] ? TILE_WEIGHTS / 2 : TILE_WEIGHTS);
    const Rows rows = find_rows(step, x, blockIdx.x % bands);
    const i64 row_bytes = x.last() * (quantized ? 1 : 2), pieces = row_bytes / PIECE_BYTES;
    if (rows.count <= 0 || strip.column >= strip.width) return;
    if (rows.expert == NO_EXPERT) {
        const int columns = strip.gated ? TILE_WEIGHTS / 2 : TILE_WEIGHTS;
        for (int i = threadIdx.x; i < rows.count * columns; i += THREADS)
            emit(strip, rows.of_out[i / columns], strip.column + i % columns, 0);
        return;
    }
    const auto weight_row = [&](int line) {
        return rows.expert * strip.width + clamped(column_of(strip, line, HALF), strip.width);
    };

    // Four threads copy a line's 64 bytes. Lines past an edge repeat the last one, and are never stored.
    const int part = threadIdx.x % 4;
    const uint4 *sources[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const int line = i * (THREADS / 4) + threadIdx.x / 4, of_weights = line - TILE_ROWS;
        sources[i] = (const uint4 *)(line < TILE_ROWS
                                         ? x.data + rows.of_x[line] * row_bytes
                                         : (of_weights / HALF % 2 ? strip.second.data : strip.first.data) +
                                               weight_row(of_weights) * (packed ? row_bytes / 2 : row_bytes));
    }
    Unpacker<dtype, TILE_WEIGHTS> unpacker;
#pragma unroll
    for (int i = 0; unpacks && i < unpacker.EACH; i++) {
        unpacker.weights[i] = strip.first;  // The two differ only in their address.
        if (unpacker.line(i) / HALF % 2) unpacker.weights[i].data = strip.second.data;
        unpacker.starts[i] = weight_row(unpacker.line(i)) * pieces;
    }
    const auto fetch = [&](i64 turn) {
        const bool wanted = turn * PIECES + part / 2 < pieces;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const bool halved = packed && i * (THREADS / 4) >= TILE_ROWS;
            if (halved && part % 2) continue;
            start_copy(&stages[turn % STAGES][part / 2][i * (THREADS / 4) + threadIdx.x / 4][part % 2],
                       sources[i] + (wanted ? (4 * turn + part) >> halved : 0), wanted);
        }
        commit_copies();
        if constexpr (unpacks) unpacker.read(turn, pieces);
    };
    const auto finish_fetch = [&](i64 turn) {
        if constexpr (unpacks) unpacker.store(turn, stages[turn % STAGES], staged_factors[turn % STAGES]);
    };

    const int g = lane_index() / 4, t = lane_index() % 4, own = threadIdx.x / WARP * 2 * HALF;
    const int live_tiles = (int)ceil_div(rows.count, 16);
    float sum[4][across][4] = {};  // by 16 rows, by 8 weights, and as the tile primitive has them
    for (int turn = 0; turn < STAGES - 1; turn++) fetch(turn), finish_fetch(turn);
    for (i64 turn = 0; turn * PIECES < pieces; turn++) {
        await_copies<STAGES - 2>();
        __syncthreads();  // This turn's stage is whole, and everyone has left the one that is refilled next.
        fetch(turn + STAGES - 1);
#pragma unroll
        for (int within = 0; within < PIECES; within++) {
            const i64 piece = turn * PIECES + within;
            if (piece >= pieces) break;
            const uint2(*lines)[4] = (const uint2(*)[4])stages[turn % STAGES][within];
            u32 b[across][2];
            Factors factors[across][2];
#pragma unroll
            for (int n = 0; n < across; n++) {
                const uint2 words = lines[TILE_ROWS + own + 8 * n + g][packed ? t % 2 : t];
                b[n][0] = packed ? nibbles_as_bytes(words.x, t / 2) : words.x;
                b[n][1] = packed ? nibbles_as_bytes(words.y, t / 2) : words.y;
#pragma unroll
                for (int i = 0; quantized && i < 2; i++) {
                    const int line = own + 8 * n + 2 * t + i;
                    if constexpr (unpacks)
                        factors[n][i] = staged_factors[turn % STAGES][within][line];
                    else
                        factors[n][i] = {
                            half_to_float(block_scales(n < across / 2 ? strip.first : strip.second,
                                                       dtype)[weight_row(line) * pieces + piece])};
                }
            }
#pragma unroll
            for (int m = 0; m < 4; m++) {
                if (m >= live_tiles) break;
                const uint2 upper = lines[16 * m + g][t], lower = lines[16 * m + 8 + g][t];
                const u32 a[4] = {upper.x, lower.x, upper.y, lower.y};
                float x_scales[2], x_sums[2];
#pragma unroll
                for (int i = 0; quantized && i < 2; i++) {
                    const i64 block = rows.of_x[16 * m + g + 8 * i] * pieces + piece;
                    x_scales[i] = scales.floats()[block],
                    x_sums[i] = has_minima(dtype) ? block_sums(scales)[block] : 0;
                }
#pragma unroll
                for (int n = 0; n < across; n++) {
                    if constexpr (quantized)
                        multiply_groups<Format, dtype>(sum[m][n], a, b[n], factors[n], x_scales, x_sums);
                    else
                        Format::multiply(sum[m][n], a, b[n]);
                }
            }
        }
        finish_fetch(turn + STAGES - 1);
    }
    await_copies<0>();
    __syncthreads();  // Every copy has landed, and everyone has left the stages.

    constexpr int STRIDE = TILE_WEIGHTS + 8;  // The padding spreads a tile's rows over the banks.
    static_assert(sizeof(float[TILE_ROWS][STRIDE]) <= sizeof(stages), "the sums must fit in the stages");
    const auto sums = (float (*)[STRIDE])stages;
#pragma unroll
    for (int each = 0; each < 4 * 2; each++) {
        const int m = each / 2, lower = each % 2, line = 16 * m + g + 8 * lower;
        const float unit = packed ? 1.0f / NIBBLE_GAIN : quantized ? 1 : scales.floats()[rows.of_x[line]];
#pragma unroll
        for (int n = 0; n < across; n++)
            *(float2 *)&sums[line][own + 8 * n + 2 * t] = {sum[m][n][2 * lower] * unit,
                                                           sum[m][n][2 * lower + 1] * unit};
    }
    __syncthreads();
    finish<HALF>(step, strip, rows, sums);
}
