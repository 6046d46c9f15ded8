// PagedAttention for long heads that many queries share, as DeepSeek's 128 share keys of 576 and values of
// 512.
//
// A block takes 16 queries of one row and KV head, and one split of the context, in chunks of 128 positions.
// So each value that it reads from the cache meets 16 queries. The queries and the weights are in shared
// memory with the 16 side by side, which makes each read of them a broadcast.
#include "cache.cuh"

enum { QUERIES = 16, MAX_HEAD_DIM = 576, THREADS = 256, POSITIONS_AT_ONCE = 128 };
enum { COLUMNS = 2 };  // of the values for each thread, THREADS apart
enum { QUERIES_A_WARP = QUERIES * WARP / THREADS };

// Two neighbours from an even place on.
template <int dtype>
DEVICE float2 load_two(const char *data, i64 first) {
    if (dtype == F32) return ((const float2 *)data)[first >> 1];
    const u32 bits = ((const u32 *)data)[first >> 1];
    return {widen(dtype, bits & 0xFFFF), widen(dtype, bits >> 16)};
}

// Adds two numbers times a factor for each query. The factors start on 16 bytes.
DEVICE void add_products(float (&sums)[2][QUERIES], float first, float second, const float *factors) {
#pragma unroll
    for (int i = 0; i < QUERIES; i += 4) {
        const Four<float> four = *(const Four<float> *)(factors + i);
#pragma unroll
        for (int j = 0; j < 4; j++)
            sums[0][i + j] += four.at[j] * first, sums[1][i + j] += four.at[j] * second;
    }
}

// Sums over two lanes that are `apart`. The lower keeps the first `half` of the queries, and the other the
// next.
template <int half>
DEVICE void halve(float (&sums)[2][QUERIES], int apart) {
    const bool is_high = lane_index() & apart;
#pragma unroll
    for (int i = 0; i < 2 * half; i++) {
        const float low = sums[i % 2][i / 2], high = sums[i % 2][i / 2 + half];
        sums[i % 2][i / 2] = (is_high ? high : low) + exchange(is_high ? low : high, apart);
    }
}

// A lane reads two neighbouring positions of every fourth dimension. The sums over the dimensions then halve
// what it holds at each exchange, and leave it the scores of both for one quarter of the queries.
template <int dtype>
DEVICE void score_pair(const Cache &cache, i64 keys, const float (*queries)[QUERIES],
                       float (&sums)[2][QUERIES]) {
    const int phase = lane_index() / 8;
#pragma unroll 4
    for (int d = phase; keys >= 0 && d < cache.head_dim; d += 4) {
        const float2 key = load_two<dtype>(cache.keys.data, keys + (i64)d * cache.page_size);
        add_products(sums, key.x, key.y, queries[d]);
    }
    halve<QUERIES / 2>(sums, 16), halve<QUERIES / 4>(sums, 8);
}

template <int dtype>
DEVICE void attend(const Step &step) {
    __shared__ __align__(16) float queries[MAX_HEAD_DIM][QUERIES];
    __shared__ __align__(16) float weights[POSITIONS_AT_ONCE][QUERIES + 4];  // first the scores, and padded
    __shared__ i64 values[POSITIONS_AT_ONCE];  // where each position's value starts, or -1
    __shared__ float largest[QUERIES], totals[QUERIES], kept[QUERIES];

    const Cache cache = open_cache(step);
    const Tensor q = operand(step, Q);
    const int lane = lane_index(), warp = threadIdx.x / WARP, splits = (int)step.options[SPLITS];
    const int head_dim = cache.head_dim, value_dim = cache.value_dim;
    const int group = (int)q.shape[1] / head_dim / cache.heads, parts = (group + QUERIES - 1) / QUERIES;
    // Blocks that read the same positions are neighbours, so that they share them in L2.
    const int part = blockIdx.x % parts, split = blockIdx.x / parts % splits,
              head = blockIdx.x / parts / splits % cache.heads;
    const i64 row = blockIdx.x / parts / splits / cache.heads;
    const int count = min(QUERIES, group - part * QUERIES);
    const i64 first_query = (row * cache.heads + head) * group + part * QUERIES;
    int position;
    i64 line;
    if (row >= q.rows || !find_row(step, cache, row, position, line)) return;
    const int first = first_seen(step, position), first_chunk = first / POSITIONS_AT_ONCE + split;
    if (first_chunk * POSITIONS_AT_ONCE > position) return;

    const int query = threadIdx.x % QUERIES;
    for (int d = threadIdx.x / QUERIES; d < head_dim; d += THREADS / QUERIES)
        queries[d][query] =
            query < count ? load(q, (first_query + query) * head_dim + d) * (float)step.parameters[SCALE] : 0;
    if (threadIdx.x < QUERIES) {
        const bool has_sink = query < count && starts_at_sinks(step, split);
        largest[query] = has_sink ? sink_of(step, head * group + part * QUERIES + query) : -infinity();
        totals[query] = has_sink;
    }

    float sums[COLUMNS][QUERIES] = {};
    for (int start = first_chunk * POSITIONS_AT_ONCE; start <= position;
         start += splits * POSITIONS_AT_ONCE) {
        __syncthreads();  // The queries are written, and the last chunk's weights have been read.
        const int pair = 16 * warp + 2 * (lane % 8), slot = (start + pair) % cache.page_size;
        const bool is_read = start + pair <= position && start + pair + 1 >= first;
        const i64 page = is_read ? find_page(step, cache, line, start + pair, head) : -1;
        float scores[2][QUERIES] = {};
        score_pair<dtype>(cache, page < 0 ? -1 : page * head_dim + slot, queries, scores);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const bool seen = page >= 0 && start + pair + i >= first && start + pair + i <= position;
            if (lane < 8) values[pair + i] = seen ? (page + slot + i) * value_dim : -1;
#pragma unroll
            for (int j = 0; j < QUERIES / 4; j++)
                weights[pair + i][lane / 8 * 4 + j] = seen ? capped(step, scores[i][j]) : -infinity();
        }
        __syncthreads();

        for (int i = warp * QUERIES_A_WARP; i < (warp + 1) * QUERIES_A_WARP; i++) {
            const float before = largest[i];
            float peak = before, total = 0;
            for (int at = lane; at < POSITIONS_AT_ONCE; at += WARP) peak = fmaxf(peak, weights[at][i]);
            peak = warp_reduce<Max>(peak);
            for (int at = lane; at < POSITIONS_AT_ONCE; at += WARP)
                total += weights[at][i] = expf(weights[at][i] - peak);
            total = warp_reduce<Sum>(total);
            __syncwarp();  // Every lane has read the largest score so far.
            if (lane == 0)
                kept[i] = expf(before - peak), totals[i] = totals[i] * kept[i] + total, largest[i] = peak;
        }
        __syncthreads();

#pragma unroll
        for (int i = 0; i < COLUMNS * QUERIES; i++) sums[i / QUERIES][i % QUERIES] *= kept[i % QUERIES];
        const int end = min(POSITIONS_AT_ONCE, position + 1 - start);
#pragma unroll 4
        for (int at = first - min(first, start); at < end; at++) {
            float value[COLUMNS];
#pragma unroll
            for (int i = 0; i < COLUMNS; i++) {
                const int d = threadIdx.x + i * THREADS;
                value[i] =
                    values[at] >= 0 && d < value_dim ? load_one<dtype>(cache.values.data, values[at] + d) : 0;
            }
            add_products(sums, value[0], value[1], weights[at]);
        }
    }

    const Tensor out = operand(step, splits == 1 ? OUT : PARTIALS);
#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
        if (i >= count) break;
        float *to = out.floats() + ((first_query + i) * splits + split) * (value_dim + (splits == 1 ? 0 : 2));
#pragma unroll
        for (int j = 0; j < COLUMNS; j++) {
            const int d = threadIdx.x + j * THREADS;
            if (d < value_dim) to[d] = splits == 1 ? sums[j][i] / totals[i] : sums[j][i];
        }
        if (splits > 1 && threadIdx.x == 0) to[value_dim] = largest[i], to[value_dim + 1] = totals[i];
    }
}

KERNEL(latent_attention_float32, THREADS) { attend<F32>(step); }
KERNEL(latent_attention_float16, THREADS) { attend<F16>(step); }
KERNEL(latent_attention_bfloat16, THREADS) { attend<BF16>(step); }
