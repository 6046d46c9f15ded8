// PagedAttention for heads of up to 256 values.
#pragma once

#include "cache.cuh"

// A warp takes up to four queries of one row that share a KV head, and one split of the context, in chunks
// of 32 positions.
enum { QUERIES = 4, MAX_HEAD_DIM = 256, WARPS = 4 };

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

// The `plain` form leaves out the window, the soft cap, the sinks, and values of another length than keys.
template <int dtype, bool plain>
DEVICE void attend(const Step &step) {
    __shared__ float all_queries[WARPS][QUERIES][MAX_HEAD_DIM], all_weights[WARPS][QUERIES][WARP];
    __shared__ i64 all_values[WARPS][WARP];  // where each position's value starts, or -1
    const auto queries = all_queries[threadIdx.x / WARP];
    const auto weights = all_weights[threadIdx.x / WARP];
    i64 *values = all_values[threadIdx.x / WARP];

    const Cache cache = open_cache(step);
    const Tensor q = operand(step, Q), out = operand(step, OUT), partials = operand(step, PARTIALS);
    const int lane = lane_index(), head_dim = cache.head_dim, splits = (int)step.options[SPLITS];
    const int value_dim = plain ? head_dim : cache.value_dim;
    const int group = (int)q.shape[1] / head_dim / cache.heads, parts = (group + QUERIES - 1) / QUERIES;
    const i64 item = thread_index() / WARP, row = item / splits / parts / cache.heads;
    const int split = (int)(item % splits), part = (int)(item / splits % parts),
              head = (int)(item / splits / parts % cache.heads);
    const int count = min(QUERIES, group - part * QUERIES);
    const i64 first_query = (row * cache.heads + head) * group + part * QUERIES;
    int position;
    i64 line;
    if (row >= q.rows || !find_row(step, cache, row, position, line)) return;
    const int first = plain ? 0 : first_seen(step, position), first_chunk = first / WARP + split;
    if (first_chunk * WARP > position) return;

    for (int i = 0; i < QUERIES; i++)
        for (int d = lane; d < head_dim; d += WARP)
            queries[i][d] =
                i < count ? load(q, (first_query + i) * head_dim + d) * (float)step.parameters[SCALE] : 0;

    // For the values, `across` lanes span a head, 8 dimensions each, and the warp takes several positions.
    int across = 1;
    while (8 * across < value_dim) across *= 2;
    const int first_dim = lane % across * 8;
    float largest[QUERIES], total[QUERIES] = {}, sums[QUERIES][8] = {};
#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
        largest[i] = -infinity();
        if (!plain && i < count && starts_at_sinks(step, split))
            largest[i] = sink_of(step, head * group + part * QUERIES + i), total[i] = lane == 0;
    }

    for (int start = first_chunk * WARP; start <= position; start += splits * WARP) {
        __syncwarp();  // The queries are written, and the last chunk's weights have been read.
        const int octet = start + lane / 8 * 8, slot = octet % cache.page_size;
        const bool is_read = octet <= position && (plain || octet + 8 > first);
        const i64 page = is_read ? find_page(step, cache, line, octet, head) : -1;
        const bool seen = page >= 0 && start + lane <= position && (plain || start + lane >= first);
        values[lane] = seen ? (page + slot + lane % 8) * value_dim : -1;
        float scores[QUERIES];
        score_chunk<dtype>(cache, page < 0 ? -1 : page * head_dim + slot, queries, scores);
#pragma unroll
        for (int i = 0; i < QUERIES; i++) {
            const float score = !seen   ? -infinity()
                                : plain ? scores[i]
                                        : capped(step, scores[i]),
                        peak = fmaxf(largest[i], warp_reduce<Max>(score));
            const float kept = expf(largest[i] - peak), weight = expf(score - peak);
            weights[i][lane] = weight, total[i] = total[i] * kept + weight, largest[i] = peak;
#pragma unroll
            for (int d = 0; d < 8; d++) sums[i][d] *= kept;
        }
        __syncwarp();
#pragma unroll 4
        for (int at = lane / across; at < WARP; at += WARP / across) {
            if (values[at] < 0 || first_dim >= value_dim) continue;
            float value[8];
            if (value_dim % 8 == 0) {
                load_eight<dtype>(cache.values.data, values[at] + first_dim, value);
            } else {
#pragma unroll
                for (int d = 0; d < 8; d++)
                    value[d] = first_dim + d < value_dim
                                   ? load_one<dtype>(cache.values.data, values[at] + first_dim + d)
                                   : 0;
            }
#pragma unroll
            for (int i = 0; i < QUERIES * 8; i++) sums[i / 8][i % 8] += weights[i / 8][at] * value[i % 8];
        }
    }

#pragma unroll
    for (int i = 0; i < QUERIES; i++) {
        if (i >= count) break;
        const float weight = warp_reduce<Sum>(total[i]);
        float *to = splits == 1 ? out.floats() + (first_query + i) * value_dim
                                : partials.floats() + ((first_query + i) * splits + split) * (value_dim + 2);
#pragma unroll
        for (int d = 0; d < 8; d++) {
            float sum = sums[i][d];
            for (int apart = across; apart < WARP; apart *= 2) sum += exchange(sum, apart);
            if (lane < across && first_dim + d < value_dim)
                to[first_dim + d] = splits == 1 ? sum / weight : sum;
        }
        if (splits > 1 && lane == 0) to[value_dim] = largest[i], to[value_dim + 1] = weight;
    }
}
