// ScaledDotProductAttention and MultiHeadAttention, in float32 on the ordinary cores.
//
// The queries of all the heads that share a KV head are the rows of one matrix. A block takes 64 of them and
// one or two strips of 64 columns of the output, and goes through the keys 64 at a time with an online
// softmax. So only one square of scores exists at once, in shared memory.
//
// Where that makes too few blocks, SPLITS of them share the keys. Each leaves a partial for each query (the
// weighted values, the largest score, the sum of the weights) for merge_attention.
#include "walks.cuh"
#include "weighing.cuh"

enum { Q, K, V, MASK, OUT, PARTIALS };  // operands; the walk has the mask's strides for the queries
enum { CAUSAL, MASK_STRIDE, SPLITS, HEADS, SOFTMAX };  // options; the stride is the mask's along the keys
enum { SCALE, FILL_LIMIT };  // parameters; an entry of the mask up to the limit replaces its score
enum { SAFE_SOFTMAX, PLAIN_SOFTMAX, NAN_TO_ZERO };  // as in `hwrt/bricks/attention.py`

// Which line of its operand holds this row of a matrix, where `heads` matrices lie side by side.
DEVICE i64 place_of(i64 matrix, i64 row, i64 rows, i64 heads) {
    return (matrix / heads * rows + row) * heads + matrix % heads;
}

DEVICE float masked(float score, const Tensor &mask, i64 at, float fill_limit) {
    if (mask.dtype == ABSENT) return score;
    if (mask.dtype == BOOL) return mask.data[at] ? score : -infinity();
    const float entry = load(mask, at);
    return entry <= fill_limit ? entry : score + entry;
}

// A NaN among a query's weights is kept in their `total` alone.
DEVICE float output_of(const Step &step, float sum, float total) {
    if (step.options[SOFTMAX] == NAN_TO_ZERO && total != total) return sum * 0;
    const bool has_keys = operand(step, K).size;
    return step.options[SOFTMAX] == PLAIN_SOFTMAX && has_keys ? sum / total : weighted_mean(sum, total);
}

template <int strips>
DEVICE void attend(const Step &step) {
    __shared__ Slices<float> slices;
    __shared__ float weights[SIDE][SIDE + 1];
    __shared__ bool has_withheld;
    __shared__ i64 mask_rows[SIDE],
        ends[SIDE];  // for each query: where its mask starts, and where its keys end
    const Tensor q = operand(step, Q), k = operand(step, K), v = operand(step, V), mask = operand(step, MASK),
                 out = operand(step, OUT), partials = operand(step, PARTIALS);
    const i64 heads = step.options[HEADS];
    const i64 matrices = k.span(0, k.rank - 2) * heads, keys = k.dim(k.rank - 2), queries = q.dim(q.rank - 2);
    if (!out.size || !matrices) return;
    const i64 dim = q.last() / heads, width = v.last() / heads, rows = out.size / width / matrices,
              splits = step.options[SPLITS];
    const i64 bands = ceil_div(rows, SIDE), parts = ceil_div(width, strips * SIDE);
    const bool causal = step.options[CAUSAL], is_safe = step.options[SOFTMAX] == SAFE_SOFTMAX;
    const float scale = (float)step.parameters[SCALE], fill_limit = (float)step.parameters[FILL_LIMIT];

    for (i64 item = blockIdx.x; item < matrices * bands * parts * splits; item += gridDim.x) {
        const i64 split = item % splits, left = item / splits % parts * strips * SIDE,
                  band = item / splits / parts;
        // Later queries see more keys, so they start first.
        const i64 matrix = band / bands, top = (bands - 1 - band % bands) * SIDE;
        const i64 first_row = matrix * rows + top, live = at_most(rows - top, SIDE);
        const i64 end = causal ? at_most(at_most(top % queries + live, queries), keys) : keys;
        __syncthreads();  // The last item has read these.
        if (threadIdx.x == 0) has_withheld = false;
        if (threadIdx.x < SIDE) {
            mask_rows[threadIdx.x] = offset_of(step.walk, first_row + threadIdx.x);
            ends[threadIdx.x] = threadIdx.x >= live ? 0
                                : causal            ? at_most((top + threadIdx.x) % queries + 1, keys)
                                                    : keys;
        }

        float sums[strips][EACH][EACH] = {}, largest[EACH], totals[EACH] = {};
#pragma unroll
        for (int i = 0; i < EACH; i++) largest[i] = -infinity();
        for (i64 start = split * SIDE; start < end; start += splits * SIDE) {
            const i64 first_key = place_of(matrix, start, keys, heads), count = at_most(end - start, SIDE);
            float scores[EACH][EACH] = {};
            add_square(slices,
                       Lines<float>{q, place_of(matrix, top, rows, heads) * dim, live, heads * dim, 1},
                       Lines<float>{k, first_key * dim, count, heads * dim, 1}, live, 0, dim, scores);
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const int row = own_row() + i;
                float peak = largest[i];
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    const i64 key = start + own_column() + j;
                    scores[i][j] = key < ends[row]
                                       ? masked(scores[i][j] * scale, mask,
                                                mask_rows[row] + key * step.options[MASK_STRIDE], fill_limit)
                                       : -infinity();
                    peak = fmaxf(peak, scores[i][j]);
                }
                peak = warp_reduce<Max>(peak, SIDE / EACH);
                const float kept = fading(largest[i], peak);
                largest[i] = peak, totals[i] *= kept;
#pragma unroll
                for (int j = 0; j < EACH; j++) {
                    const float weight = expf(scores[i][j] - shift_for(peak));
                    totals[i] += weight;
                    weights[row][own_column() + j] = marked(weight, scores[i][j]);
#pragma unroll
                    for (int strip = 0; strip < strips; strip++) sums[strip][i][j] *= kept;
                }
            }
            __syncthreads();  // The weights are whole.
#pragma unroll
            for (int strip = 0; strip < strips; strip++) {
                const i64 column = left + strip * SIDE;
                const Lines<float> values{v, first_key * width + column, width - column, 1, heads * width};
                add_square(slices, Weights{weights}, Values{values, is_safe, has_withheld}, live, 0, count,
                           sums[strip]);
                if (has_withheld) add_withheld(values, weights, count, sums[strip]);
            }
        }

#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const float total = warp_reduce<Sum>(totals[i], SIDE / EACH);
            if (own_row() + i >= live) continue;
            const i64 row = place_of(matrix, top + own_row() + i, rows, heads);
            float *to = splits == 1 ? out.floats() + row * width
                                    : partials.floats() + (row * splits + split) * (width + 2);
#pragma unroll
            for (int j = 0; j < strips * EACH; j++) {
                const i64 column = left + j / EACH * SIDE + own_column() + j % EACH;
                const float sum = sums[j / EACH][i][j % EACH];
                if (column < width) to[column] = splits == 1 ? output_of(step, sum, total) : sum;
            }
            if (splits > 1 && left + own_column() == 0) to[width] = largest[i], to[width + 1] = total;
        }
    }
}

KERNEL(attend_narrow, SQUARE_THREADS) { attend<1>(step); }
KERNEL(attend_wide, SQUARE_THREADS) { attend<2>(step); }

// A thread takes one value of the output.
KERNEL(merge_attention, 256) {
    const Tensor out = operand(step, OUT), partials = operand(step, PARTIALS);
    const i64 width = out.last() / step.options[HEADS], splits = step.options[SPLITS], stride = width + 2;
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        const float *partial = partials.floats() + i / width * splits * stride;
        float largest = -infinity(), sum = 0, total = 0;
        for (int split = 0; split < splits; split++)
            largest = fmaxf(largest, partial[split * stride + width]);
        for (int split = 0; split < splits; split++, partial += stride) {
            const float kept = fading(partial[width], largest);
            sum += partial[i % width] * kept, total += partial[width + 1] * kept;
        }
        out.floats()[i] = output_of(step, sum, total);
    }
}
