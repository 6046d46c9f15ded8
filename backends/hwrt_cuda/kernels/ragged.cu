// RaggedAttention and RaggedPool, in float32 on the ordinary cores.
//
// A first kernel finds where each row's sequence starts and ends. Then a block takes one head of 64 queries
// of one sequence, and 64 columns of their output, and goes through that sequence's keys 64 at a time with an
// online softmax. No square spans two sequences, so not even a NaN passes from one to another.
#include "weighing.cuh"

enum { Q, K, V, SEQUENCES, BIAS, OUT, SPANS };  // the operands of attention
enum { HEADS };                                 // and its option

// A warp takes one row, and looks at 32 of its neighbours at a time.
KERNEL(find_spans, 256) {
    const Tensor sequences = operand(step, SEQUENCES), spans = operand(step, SPANS);
    for (i64 row = thread_index() / WARP; row < sequences.size; row += thread_count() / WARP) {
        const i64 own = load_integer(sequences, row);
        for (int side = 0; side < 2; side++) {
            i64 reach = 0;
            for (float same = WARP; same == WARP; reach += (i64)same) {
                const i64 other = row + (2 * side - 1) * (reach + lane_index() + 1);
                const bool ends =
                    other < 0 || other >= sequences.size || load_integer(sequences, other) != own;
                same = -warp_reduce<Max>(-(float)(ends ? lane_index() : WARP));
            }
            if (lane_index() == 0) ((i64 *)spans.data)[2 * row + side] = side ? row + reach + 1 : row - reach;
        }
    }
}

DEVICE float distance_bias(const Tensor &bias, i64 head, i64 distance) {
    if (bias.dtype == ABSENT) return 0;
    const i64 reach = bias.last() / 2;
    return load(bias, head * bias.last() + reach + at_most(-at_most(-distance, reach), reach));
}

KERNEL(attend_within, SQUARE_THREADS) {
    __shared__ Slices<float> slices;
    __shared__ float weights[SIDE][SIDE + 1];
    const Tensor q = operand(step, Q), k = operand(step, K), v = operand(step, V), bias = operand(step, BIAS),
                 out = operand(step, OUT);
    const i64 *spans = (const i64 *)operand(step, SPANS).data;
    const i64 width = out.last(), heads = step.options[HEADS], dim = width / heads,
              parts = ceil_div(dim, SIDE);

    for (i64 item = blockIdx.x; item < out.rows * heads * parts; item += gridDim.x) {
        const i64 top = item / parts / heads, head = item / parts % heads, left = item % parts * SIDE;
        const i64 first = spans[2 * top], end = spans[2 * top + 1], live = at_most(end - top, SIDE);
        if ((top - first) % SIDE) continue;  // The row is inside another item's band.

        float sums[EACH][EACH] = {}, largest[EACH], totals[EACH] = {};
#pragma unroll
        for (int i = 0; i < EACH; i++) largest[i] = -infinity();
        for (i64 start = first; start < end; start += SIDE) {
            const i64 count = at_most(end - start, SIDE);
            float scores[EACH][EACH] = {};
            add_square(slices, Lines<float>{q, top * width + head * dim, live, width, 1},
                       Lines<float>{k, start * width + head * dim, count, width, 1}, live, 0, dim, scores);
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const int row = own_row() + i;
                float peak = largest[i];
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    const i64 key = start + own_column() + j;
                    scores[i][j] = key < end ? scores[i][j] * (float)step.parameters[0] +
                                                   distance_bias(bias, head, key - top - row)
                                             : -infinity();
                    peak = fmaxf(peak, scores[i][j]);
                }
                peak = warp_reduce<Max>(peak, SIDE / EACH);
                const float kept = expf(largest[i] - shift_for(peak));
                largest[i] = peak, totals[i] *= kept;
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    totals[i] += weights[row][own_column() + j] = expf(scores[i][j] - shift_for(peak));
                    sums[i][j] *= kept;
                }
            }
            __syncthreads();  // The weights are whole.
            add_square(slices, Weights{weights},
                       Lines<float>{v, start * width + head * dim + left, dim - left, 1, width}, live, 0,
                       count, sums);
        }

#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const float total = warp_reduce<Sum>(totals[i], SIDE / EACH);
#pragma unroll
            for (int j = 0; j < EACH; j++) {
                const i64 row = own_row() + i, column = left + own_column() + j;
                if (row < live && column < dim)
                    out.floats()[(top + row) * width + head * dim + column] =
                        weighted_mean(sums[i][j], total);
            }
        }
    }
}

// A thread takes one value of the output. Its option is whether it takes the maximum.
KERNEL(pool_rows, 256) {
    const Tensor x = operand(step, 0), starts = operand(step, 1), ends = operand(step, 2),
                 out = operand(step, 3);
    const i64 width = x.last(), columns = width ? width : 1;  // Bounds that pick nothing are still checked.
    const bool is_max = step.options[0];
    for (i64 i = thread_index(); i < starts.size * columns; i += thread_count()) {
        const i64 start = load_integer(starts, i / columns), end = load_integer(ends, i / columns);
        if (!in_range(step, start, x.rows + 1) || !in_range(step, end, x.rows + 1) || !width) continue;
        float folded = start < end ? load(x, start * width + i % width) : 0;
        for (i64 row = start + 1; row < end; row++) {
            const float next = load(x, row * width + i % width);
            folded = is_max ? larger(folded, next) : folded + next;
        }
        out.floats()[i] = is_max || start >= end ? folded : folded / (float)(end - start);
    }
}
