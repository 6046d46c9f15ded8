// RaggedAttention, DisentangledAttention and RaggedPool, in float32 on the ordinary cores.
//
// A first kernel finds where each row's sequence starts and ends. Then a block takes one head of 64 queries
// of one sequence, and 64 columns of their output, and goes through that sequence's keys 64 at a time with an
// online softmax. No square spans two sequences, so not even a NaN passes from one to another.
// With a window or a causal mask, the block goes only through the keys that one of its queries sees.
#include "weighing.cuh"

enum { SEQUENCES, SPANS, Q, K, V, OUT, BIAS };             // the operands of attention
enum { DISTANCE_QUERIES = BIAS, DISTANCE_KEYS, BUCKETS };  // those of DisentangledAttention
enum { HEADS, BEHIND, AHEAD };  // options; the last two are how far a masked query sees each way
enum Kind { PLAIN, MASKED, DISENTANGLED };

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

// Where a distance is in a table of `size` entries that is centred on a distance of 0.
DEVICE i64 entry_for(i64 distance, i64 size) {
    const i64 reach = size / 2;
    return reach + at_most(-at_most(-distance, reach), reach);
}

DEVICE float distance_bias(const Tensor &bias, i64 head, i64 distance) {
    return bias.dtype == ABSENT ? 0 : load(bias, head * bias.last() + entry_for(distance, bias.last()));
}

// One head of the rows of a table that stand for 64 neighbouring distances, as a factor.
struct DistanceLines {
    const Tensor &table;
    const i64 *starts;  // of each line's row, or -1
    i64 column;

    __device__ Share share() const { return {true}; }
    __device__ void fetch(i64 k, float (&to)[EACH]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const i64 start = starts[share().line(i)];
            if (start >= 0) to[i] = load(table, start + column + k);
        }
    }
};

// Adds DeBERTa's two terms to a square whose first key is `distance` after its first query. A square has 127
// distances. So the queries, and then the keys, are multiplied by those in two halves, and each score picks
// its own product. The whole block must call it.
DEVICE void add_distance_terms(const Step &step, Slices<float> &slices, float (*products)[SIDE + 1],
                               const Lines<float> &queries, const Lines<float> &keys, i64 distance,
                               i64 column, i64 dim, float (&scores)[EACH][EACH]) {
    __shared__ i64 starts[2 * SIDE];
    if (threadIdx.x < 2 * SIDE) {
        const Tensor buckets = operand(step, BUCKETS), table = operand(step, DISTANCE_KEYS);
        const i64 bucket =
            load_integer(buckets, entry_for(distance - (SIDE - 1) + threadIdx.x, buckets.size));
        starts[threadIdx.x] = bucket >= 0 && bucket < table.rows ? bucket * table.last() : -1;
    }
    __syncthreads();
#pragma unroll 1
    for (int turn = 0; turn < 4; turn++) {
        const bool of_keys = turn / 2;
        const int first = turn % 2 * SIDE;
        const Tensor table = operand(step, of_keys ? DISTANCE_QUERIES : DISTANCE_KEYS),
                     rows = operand(step, of_keys ? K : Q);
        const Lines<float> content{rows, of_keys ? keys.start : queries.start,
                                   of_keys ? keys.count : queries.count, queries.line_stride, 1};
        float sums[EACH][EACH] = {};
        // Its barriers also keep the stores below from the reads of the turn before.
        add_square(slices, content, DistanceLines{table, starts + first, column}, content.count, 0, dim,
                   sums);
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++)
            products[own_row() + i / EACH][own_column() + i % EACH] = sums[i / EACH][i % EACH];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++) {
            const int query = own_row() + i / EACH, key = own_column() + i % EACH;
            const int at = key - query + SIDE - 1 - first;
            if (at >= 0 && at < SIDE) scores[i / EACH][i % EACH] += products[of_keys ? key : query][at];
        }
    }
    __syncthreads();  // The products' place is free again.
}

// The masked kind also allows for KV heads that several heads share.
template <Kind kind>
DEVICE void attend(const Step &step) {
    __shared__ Slices<float> slices;
    __shared__ float weights[SIDE][SIDE + 1];
    __shared__ bool has_withheld;
    const Tensor q = operand(step, Q), k = operand(step, K), v = operand(step, V), bias = operand(step, BIAS),
                 out = operand(step, OUT);
    const i64 *spans = (const i64 *)operand(step, SPANS).data;
    const i64 width = out.last(), heads = step.options[HEADS], dim = width / heads,
              parts = ceil_div(dim, SIDE);
    const i64 kv_width = kind == MASKED ? k.last() : width;

    for (i64 item = blockIdx.x; item < out.rows * heads * parts; item += gridDim.x) {
        const i64 top = item / parts / heads, head = item / parts % heads, left = item % parts * SIDE;
        i64 first = spans[2 * top], end = spans[2 * top + 1], kv_column = head * dim;
        const i64 live = at_most(end - top, SIDE);
        if ((top - first) % SIDE) continue;  // The row is inside another item's band.
        if (kind == MASKED) {
            first = top - at_most(top - first, step.options[BEHIND]);
            end = at_most(end, top + live + step.options[AHEAD]);
            kv_column = head / (width / kv_width) * dim;
            __syncthreads();  // The last item has read the flag.
            if (threadIdx.x == 0) has_withheld = false;
        }

        float sums[EACH][EACH] = {}, largest[EACH], totals[EACH] = {};
#pragma unroll
        for (int i = 0; i < EACH; i++) largest[i] = -infinity();
        for (i64 start = first; start < end; start += SIDE) {
            const i64 count = at_most(end - start, SIDE);
            float scores[EACH][EACH] = {};
            const Lines<float> queries{q, top * width + head * dim, live, width, 1},
                keys{k, start * kv_width + kv_column, count, kv_width, 1};
            add_square(slices, queries, keys, live, 0, dim, scores);
            if (kind == DISENTANGLED)
                add_distance_terms(step, slices, weights, queries, keys, start - top, kv_column, dim, scores);
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const int row = own_row() + i;
                float peak = largest[i];
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    const i64 key = start + own_column() + j, distance = key - top - row;
                    const bool seen = key < end && (kind != MASKED || (-distance <= step.options[BEHIND] &&
                                                                       distance <= step.options[AHEAD]));
                    scores[i][j] = seen ? scores[i][j] * (float)step.parameters[0] +
                                              (kind == DISENTANGLED ? 0 : distance_bias(bias, head, distance))
                                        : -infinity();
                    peak = fmaxf(peak, scores[i][j]);
                }
                peak = warp_reduce<Max>(peak, SIDE / EACH);
                const float kept = expf(largest[i] - shift_for(peak));
                largest[i] = peak, totals[i] *= kept;
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    const float weight = expf(scores[i][j] - shift_for(peak));
                    totals[i] += weight, sums[i][j] *= kept;
                    weights[row][own_column() + j] = kind == MASKED ? marked(weight, scores[i][j]) : weight;
                }
            }
            __syncthreads();  // The weights are whole.
            const Lines<float> values{v, start * kv_width + kv_column + left, dim - left, 1, kv_width};
            add_square(slices, Weights{weights}, Values{values, kind == MASKED, has_withheld}, live, 0, count,
                       sums);
            if (kind == MASKED && has_withheld) add_withheld(values, weights, count, sums);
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

KERNEL(attend_within, SQUARE_THREADS) { attend<PLAIN>(step); }
KERNEL(attend_masked, SQUARE_THREADS) { attend<MASKED>(step); }

KERNEL(attend_disentangled, SQUARE_THREADS) {
    const Tensor buckets = operand(step, BUCKETS);
    for (i64 i = thread_index(); i < buckets.size; i += thread_count())
        in_range(step, load_integer(buckets, i), operand(step, DISTANCE_KEYS).rows);
    attend<DISENTANGLED>(step);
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
