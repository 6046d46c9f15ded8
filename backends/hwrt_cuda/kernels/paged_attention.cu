// StoreKv and PagedAttention, over the cache that `hwrt.bricks.paged_attention` lays out.
#include "prelude.cuh"

enum { KEYS, VALUES, POSITIONS, SEQUENCES, TABLE, REST };  // operands

struct Cache {
    Tensor keys, values, positions, sequences, table;
    int heads, head_dim, page_size;
};

DEVICE Cache open_cache(const Step &step) {
    const i64 *shape = step.operands[KEYS].shape;
    return {operand(step, KEYS),
            operand(step, VALUES),
            operand(step, POSITIONS),
            operand(step, SEQUENCES),
            operand(step, TABLE),
            (int)shape[1],
            (int)shape[2],
            (int)shape[3]};
}

// A row's position and where its line of the page table starts, or false if either is out of range.
DEVICE bool find_row(const Step &step, const Cache &cache, i64 row, int &position, i64 &line) {
    const i64 sequence = load_integer(cache.sequences, row), at = load_integer(cache.positions, row);
    position = (int)at, line = sequence * cache.table.shape[1];
    return in_range(step, sequence, cache.table.rows) &&
           in_range(step, at, cache.table.shape[1] * cache.page_size);
}

// Where one head's part of the page that holds `position` starts in either pool, or -1.
DEVICE i64 find_page(const Step &step, const Cache &cache, i64 line, int position, int head) {
    const i64 page = load_integer(cache.table, line + position / cache.page_size);
    return in_range(step, page, cache.keys.rows)
               ? (page * cache.heads + head) * cache.head_dim * cache.page_size
               : -1;
}

// Runs once before the stores that share these indices, so that a bad one stops all writing.
KERNEL(check_slots, 256) {
    const Cache cache = open_cache(step);
    for (i64 row = thread_index(), line; row < cache.positions.size; row += thread_count()) {
        int position;
        if (find_row(step, cache, row, position, line)) find_page(step, cache, line, position, 0);
    }
}

DEVICE void store(const Tensor &pool, i64 at, float value) {
    if (pool.dtype == F32)
        pool.floats()[at] = value;
    else
        ((u16 *)pool.data)[at] = narrow(pool.dtype, value);
}

KERNEL(store_kv, 256) {
    const Cache cache = open_cache(step);
    const Tensor k = operand(step, REST), v = operand(step, REST + 1);
    if (step.mailbox->fault.node) return;
    for (i64 i = thread_index(), line; i < k.size; i += thread_count()) {
        const int column = (int)(i % k.shape[1]), d = column % cache.head_dim;
        int position;
        if (!find_row(step, cache, i / k.shape[1], position, line)) continue;
        const i64 page = find_page(step, cache, line, position, column / cache.head_dim),
                  slot = position % cache.page_size;
        if (page < 0) continue;
        store(cache.keys, page + (i64)d * cache.page_size + slot, load(k, i));
        store(cache.values, page + slot * cache.head_dim + d, load(v, i));
    }
}

// A warp takes up to four queries of one row that share a KV head, and one split of the context: every
// `splits`th chunk of 32 positions, with an online softmax. With several splits it leaves a partial for
// each query (head_dim weighted values, the largest score, the sum of the weights) for merge_splits.
enum { QUERIES = 4, MAX_HEAD_DIM = 256, WARPS = 4 };
enum { Q = REST, OUT, PARTIALS };  // operands
enum { SPLITS };                   // options

// Leaves this lane's position's score for each query. A lane reads 8 positions of every eighth
// dimension. The sums over the dimensions then halve what a lane holds at each exchange.
template <int dtype>
DEVICE void score_chunk(const Cache &cache, i64 keys, const float (*queries)[MAX_HEAD_DIM],
                        float (&scores)[QUERIES]) {
    const int within = lane_index() % 8;
    float sums[QUERIES][8] = {};
#pragma unroll 4
    for (int d = within; keys >= 0 && d < cache.head_dim; d += 8) {
        float key[8];
        load_eight<dtype>(cache.keys.data, keys + (i64)d * cache.page_size, key);
#pragma unroll
        for (int i = 0; i < QUERIES * 8; i++) sums[i / 8][i % 8] += queries[i / 8][d] * key[i % 8];
    }
#pragma unroll
    for (int q = 0; q < QUERIES; q++) {
#pragma unroll
        for (int half = 4; half; half /= 2) {
#pragma unroll
            for (int i = 0; i < half; i++) {
                const float low = sums[q][i], high = sums[q][i + half];
                sums[q][i] = (within & half ? high : low) + exchange(within & half ? low : high, half);
            }
        }
        scores[q] = sums[q][0];
    }
}

template <int dtype>
DEVICE void attend(const Step &step) {
    __shared__ float all_queries[WARPS][QUERIES][MAX_HEAD_DIM], all_weights[WARPS][QUERIES][WARP];
    __shared__ i64 all_values[WARPS][WARP];  // where each position's value starts, or -1
    const auto queries = all_queries[threadIdx.x / WARP];
    const auto weights = all_weights[threadIdx.x / WARP];
    i64 *values = all_values[threadIdx.x / WARP];

    const Cache cache = open_cache(step);
    const Tensor q = operand(step, Q), out = operand(step, OUT), partials = operand(step, PARTIALS);
    const int lane = lane_index(), head_dim = cache.head_dim, splits = (int)step.options[SPLITS];
    const int group = (int)q.shape[1] / head_dim / cache.heads, parts = (group + QUERIES - 1) / QUERIES;
    const i64 item = thread_index() / WARP, row = item / splits / parts / cache.heads;
    const int split = (int)(item % splits), part = (int)(item / splits % parts),
              head = (int)(item / splits / parts % cache.heads);
    const int count = min(QUERIES, group - part * QUERIES);
    const i64 first_query = (row * cache.heads + head) * group + part * QUERIES;
    int position;
    i64 line;
    if (row >= q.rows || !find_row(step, cache, row, position, line) || split * WARP > position) return;

    for (int i = 0; i < QUERIES; i++)
        for (int d = lane; d < head_dim; d += WARP)
            queries[i][d] =
                i < count ? load(q, (first_query + i) * head_dim + d) * (float)step.parameters[0] : 0;

    // For the values, `across` lanes span a head, 8 dimensions each, and the warp takes several positions.
    int across = 1;
    while (8 * across < head_dim) across *= 2;
    const int first_dim = lane % across * 8;
    float largest[QUERIES], total[QUERIES] = {}, sums[QUERIES][8] = {};
#pragma unroll
    for (int i = 0; i < QUERIES; i++) largest[i] = -infinity();

    for (int start = split * WARP; start <= position; start += splits * WARP) {
        __syncwarp();  // The queries are written, and the last chunk's weights have been read.
        const int octet = start + lane / 8 * 8, slot = octet % cache.page_size;
        const i64 page = octet <= position ? find_page(step, cache, line, octet, head) : -1;
        const bool seen = page >= 0 && start + lane <= position;
        values[lane] = seen ? page + (i64)(slot + lane % 8) * head_dim : -1;
        float scores[QUERIES];
        score_chunk<dtype>(cache, page < 0 ? -1 : page + slot, queries, scores);
#pragma unroll
        for (int i = 0; i < QUERIES; i++) {
            const float score = seen ? scores[i] : -infinity(),
                        peak = fmaxf(largest[i], warp_reduce<Max>(score));
            const float kept = expf(largest[i] - peak), weight = expf(score - peak);
            weights[i][lane] = weight, total[i] = total[i] * kept + weight, largest[i] = peak;
#pragma unroll
            for (int d = 0; d < 8; d++) sums[i][d] *= kept;
        }
        __syncwarp();
#pragma unroll 4
        for (int at = lane / across; at < WARP; at += WARP / across) {
            if (values[at] < 0 || first_dim >= head_dim) continue;
            float value[8];
            if (head_dim % 8 == 0) {
                load_eight<dtype>(cache.values.data, values[at] + first_dim, value);
            } else {
#pragma unroll
                for (int d = 0; d < 8; d++)
                    value[d] = first_dim + d < head_dim ? load(cache.values, values[at] + first_dim + d) : 0;
            }
#pragma unroll
            for (int i = 0; i < QUERIES * 8; i++) sums[i / 8][i % 8] += weights[i / 8][at] * value[i % 8];
        }
    }

#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
        if (i >= count) break;
        const float weight = warp_reduce<Sum>(total[i]);
        float *to = splits == 1 ? out.floats() + (first_query + i) * head_dim
                                : partials.floats() + ((first_query + i) * splits + split) * (head_dim + 2);
#pragma unroll
        for (int d = 0; d < 8; d++) {
            float sum = sums[i][d];
            for (int apart = across; apart < WARP; apart *= 2) sum += exchange(sum, apart);
            if (lane < across && first_dim + d < head_dim)
                to[first_dim + d] = splits == 1 ? sum / weight : sum;
        }
        if (splits > 1 && lane == 0) to[head_dim] = largest[i], to[head_dim + 1] = weight;
    }
}

KERNEL(attend_float32, WARPS *WARP) { attend<F32>(step); }
KERNEL(attend_float16, WARPS *WARP) { attend<F16>(step); }
KERNEL(attend_bfloat16, WARPS *WARP) { attend<BF16>(step); }

// A thread takes one value of the output, and reads only the splits that its row reaches.
KERNEL(merge_splits, 256) {
    const Cache cache = open_cache(step);
    const Tensor out = operand(step, OUT), partials = operand(step, PARTIALS);
    const int head_dim = cache.head_dim, splits = (int)step.options[SPLITS], stride = head_dim + 2;
    for (i64 i = thread_index(), line; i < out.size; i += thread_count()) {
        int position;
        if (!find_row(step, cache, i / out.shape[1], position, line)) continue;
        const int reached = min(splits, position / WARP + 1);
        const float *partial = partials.floats() + i / head_dim * splits * stride;
        float largest = -infinity(), sum = 0, total = 0;
        for (int split = 0; split < reached; split++)
            largest = fmaxf(largest, partial[split * stride + head_dim]);
        for (int split = 0; split < reached; split++, partial += stride) {
            const float kept = expf(partial[head_dim] - largest);
            sum += partial[i % head_dim] * kept, total += partial[head_dim + 1] * kept;
        }
        out.floats()[i] = sum / total;
    }
}
