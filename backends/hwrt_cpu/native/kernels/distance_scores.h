// The two terms that DisentangledAttention adds to a score.
//
// Each is a product of one side's content with the rows of a table, from which a score takes the row of its
// distance's bucket. Only the buckets that a tile's distances reach are multiplied.
#pragma once

#include "convert.h"
#include "key_panels.h"

typedef struct {
    const float *queries, *keys;  // [bucket][head][dim]
    int64_t heads, dim;
    float scale;
    const int64_t *buckets;  // indexed by how far a key is after its query, which may be negative
    int64_t first, count;    // the buckets in use. `buckets` counts from the first.
    int64_t padded;          // `count` in whole vectors
    float *key_panels;       // those rows of `keys`, scaled: [head][panel][dim][16]
} DistanceTables;

typedef struct {
    int64_t first, end;
} BucketRange;

// A range that holds the buckets of the distances [least, most].
static BucketRange buckets_between(const int64_t *buckets, int64_t least, int64_t most) {
    int64_t lowest = buckets[least], highest = lowest;
    for (int64_t distance = least; distance <= most; distance++)
        lowest = min(lowest, buckets[distance]), highest = max(highest, buckets[distance]);
    return (BucketRange){lowest, highest + 1};
}

static void distance_panels_task(void *context, int64_t begin, int64_t end, int thread) {
    const DistanceTables *job = context;
    const int64_t width = job->heads * job->dim;
    for (int64_t head = begin; head < end; head++)
        load_key_panels(job->keys + job->first * width + head * job->dim, width, job->count, job->dim,
                        job->scale, job->key_panels + head * job->padded * job->dim);
}

// Reads the operands (distance queries, distance keys, buckets) for sequences of up to `longest` rows, into
// tables whose heads, dim and scale are set. False after a fault.
static bool open_distance_tables(Context *context, const Tensor *operands, int64_t longest,
                                 DistanceTables *tables) {
    const int64_t reach = operands[2].size / 2, *given = as_integers(context, &operands[2]);
    tables->queries = as_floats(context, &operands[0]), tables->keys = as_floats(context, &operands[1]);
    int64_t *buckets = temporary(context, 8 * (2 * longest + 1));
    if (context->fault.kind) return false;
    for (int64_t i = 0; i < operands[2].size; i++)
        if (!in_range(context, given[i], operands[1].shape[0])) return false;

    tables->buckets = buckets += longest;
    for (int64_t distance = -longest; distance <= longest; distance++)
        buckets[distance] = given[reach + max(-reach, min(distance, reach))];
    const BucketRange used = buckets_between(buckets, -longest, longest);
    for (int64_t distance = -longest; distance <= longest; distance++) buckets[distance] -= used.first;
    tables->first = used.first, tables->count = used.end - used.first;
    tables->padded = round_up(tables->count, LANES);
    tables->key_panels = temporary(context, 4 * tables->heads * tables->padded * tables->dim);
    if (!tables->key_panels) return false;
    parallel_for(context->pool, tables->heads, grain_for(tables->count * tables->dim), distance_panels_task,
                 tables);
    return true;
}

// Multiplies a sequence's key panels by the distance queries that the queries [first, end) need.
// `by_key` is [panel][bucket][16].
static void score_keys_by_distance(const DistanceTables *tables, int64_t head, const float *keys,
                                   int64_t length, int64_t first, int64_t end, float *by_key) {
    const int64_t dim = tables->dim, width = tables->heads * dim;
    for (int64_t key = 0; key < length; key += LANES) {
        const BucketRange used =
            buckets_between(tables->buckets, key - (end - 1), min(key + LANES, length) - 1 - first);
        const FloatProduct product =
            against_panels(tables->queries + (tables->first + used.first) * width + head * dim, width,
                           keys + key * dim, dim, by_key + key * tables->count + used.first * LANES, LANES);
        float_product(&product, used.end - used.first, 1);
    }
}

// A tile of queries against all the keys of its sequence.
typedef struct {
    const float *q;  // its first query, in rows of all heads
    int64_t head, first, rows, length;
    const float *by_key;
    float *by_query;  // room for [row][padded]
} DistanceTile;

static void add_distance_scores(const DistanceTables *tables, DistanceTile tile, float *scores,
                                int64_t pitch) {
    const int64_t dim = tables->dim, padded = tables->padded;
    const BucketRange used =
        buckets_between(tables->buckets, 1 - tile.first - tile.rows, tile.length - 1 - tile.first);
    const int64_t lowest = used.first / LANES * LANES;
    const FloatProduct product =
        against_panels(tile.q, tables->heads * dim, tables->key_panels + (tile.head * padded + lowest) * dim,
                       dim, tile.by_query + lowest, padded);
    float_product(&product, tile.rows, ceil_div(used.end - lowest, LANES));

    for (int64_t key = 0; key < tile.length; key += LANES) {
        const float *by_key = tile.by_key + key * tables->count;
        const int64_t lanes = min(LANES, tile.length - key);
        for (int64_t r = 0; r < tile.rows; r++) {
            const int64_t *buckets = tables->buckets + key - tile.first - r;
            const float *by_query = tile.by_query + r * padded;
            float *restrict to = scores + r * pitch + key;
            for (int64_t lane = 0; lane < lanes; lane++)
                to[lane] += by_query[buckets[lane]] + by_key[buckets[lane] * LANES + lane];
        }
    }
}
