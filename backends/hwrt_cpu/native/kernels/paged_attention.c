// StoreKv and PagedAttention.
//
// A query's softmax is reduced over fixed spans of absolute positions: each span gives a partial
// result of its own, and the partials are merged in order. Neither step knows of other rows, so a
// prompt gives the same bits in any chunks, and one row's spans can go to different threads.
#include "exponentiate.h"
#include "float_product.h"
#include "kv_cache.h"

typedef struct {
    Cache cache;
    const float *k, *v;
} Store;

// Like `write_floats`, with the results `stride` elements apart.
static void scatter_floats(DType dtype, char *to, int64_t stride, const float *from, int64_t count) {
    if (dtype == F32) {
        for (int64_t i = 0; i < count; i++) ((float *)to)[i * stride] = from[i];
        return;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        uint16_t halves[LANES];
        write_floats(dtype, halves, from + i, min(LANES, count - i));
        for (int64_t k = 0; k < min(LANES, count - i); k++) ((uint16_t *)to)[(i + k) * stride] = halves[k];
    }
}

// A head at a time, so that of two rows for one slot the later always wins.
static void store_task(void *context, int64_t begin, int64_t end, int thread) {
    const Store *job = context;
    const Cache *cache = &job->cache;
    for (int64_t head = begin; head < end; head++)
        for (int64_t row = 0; row < cache->rows; row++) {
            const int64_t from = (row * cache->heads + head) * cache->head_dim;
            char *key, *value;
            locate(cache, row, head, cache->positions[row], &key, &value);
            scatter_floats(cache->dtype, key, cache->page_size, job->k + from, cache->head_dim);
            write_floats(cache->dtype, value, job->v + from, cache->head_dim);
        }
}

static void store_kv(Context *context, const Tensor *operands, const Options *options) {
    Store job = {.k = as_floats(context, &operands[0]), .v = as_floats(context, &operands[1])};
    const Cache *cache = &job.cache;
    if (!open_cache(context, operands + 2, &job.cache)) return;
    for (int64_t row = 0; row < cache->rows; row++)
        if (!in_range(context, page_of(cache, row, cache->positions[row]), cache->pages)) return;
    parallel_for(context->pool, cache->heads, grain_for(4 * cache->rows * cache->head_dim), store_task, &job);
}

enum { SPAN = 256, TILE_QUERIES = 48 };

// A partial is `padded` weighted values, then the largest score, then the sum of the weights.
enum { LARGEST, WEIGHT };

typedef struct {
    Cache cache;
    const float *q;
    float *out;
    float scale;
    int64_t group;           // query heads for each KV head
    int64_t padded, stride;  // head_dim in whole vectors, and the floats of one partial
    int64_t *tiles;          // the first row of each tile, then the count of rows
    int64_t most_queries;    // in one tile
    float *scratch;
    int64_t scratch_floats;  // for each thread
    float *partials;         // [row][head][span][group], when spans are tasks of their own
    int64_t spans;
} Attention;

// Neighbouring rows of one sequence, with the queries that share one KV head.
typedef struct {
    int64_t row, rows, head;
    int64_t shortest, longest;  // how many positions its rows see
    float *queries, *scores, *partial, *total, *values;
} Tile;

static Tile open_tile(const Attention *job, int64_t row, int64_t rows, int64_t head, int thread) {
    const Cache *cache = &job->cache;
    Tile tile = {row, rows, head, INT64_MAX, 0, .scores = job->scratch + thread * job->scratch_floats};
    tile.partial = tile.scores + job->most_queries * SPAN;
    tile.total = tile.partial + job->most_queries * job->stride;
    tile.queries = tile.total + job->most_queries * job->stride;
    tile.values = tile.queries + job->most_queries * job->padded;
    const int64_t width = job->group * cache->head_dim;
    for (int64_t r = 0; r < rows; r++) {
        const float *q = job->q + ((row + r) * cache->heads + head) * width;
        for (int64_t i = 0; i < width; i++) tile.queries[r * width + i] = q[i] * job->scale;
        tile.shortest = min(tile.shortest, cache->positions[row + r] + 1);
        tile.longest = max(tile.longest, cache->positions[row + r] + 1);
    }
    return tile;
}

// How far a piece that starts at `position` can go within its page.
static int64_t piece_end(const Cache *cache, int64_t position, int64_t end) {
    return min(end, (position / cache->page_size + 1) * cache->page_size);
}

static const char *piece_at(const Attention *job, const Tile *tile, int64_t position, bool of_values) {
    char *key, *value;
    if (position >= tile->longest) return NULL;
    locate(&job->cache, tile->row, tile->head, position, &key, &value);
    return of_values ? value : key;
}

// The piece that is read some pages later. A span reads its keys, then its values, and then the next span
// starts.
static const char *piece_after(const Attention *job, const Tile *tile, int64_t position, bool of_values,
                               int pages) {
    const int64_t start = position - position % SPAN, page_size = job->cache.page_size;
    const int64_t length = min(SPAN, round_up(tile->longest, page_size) - start);
    const int64_t later = (position / page_size + pages) * page_size;
    if (later < start + length) return piece_at(job, tile, later, of_values);
    return piece_at(job, tile, of_values ? later : later - length, !of_values);
}

// Pages lie anywhere, so each product prefetches the piece after it, which this returns. Translating a new
// page's address takes longer than a product of few rows, so one line of a further piece is asked for now.
static const char *look_ahead(const Attention *job, const Tile *tile, int64_t position, bool of_values) {
    prefetch(piece_after(job, tile, position, of_values, 3), 0);
    return piece_after(job, tile, position, of_values, 1);
}

// Keys are read in whole vectors. A page holds whole vectors, and the scores past a row's end go unused.
static void score_span(const Attention *job, const Tile *tile, int64_t start, int64_t end) {
    const Cache *cache = &job->cache;
    for (int64_t position = start, next; position < end; position = next) {
        next = piece_end(cache, position, end);
        const FloatProduct product = {
            .a = tile->queries,
            .a_stride = cache->head_dim,
            .b = piece_at(job, tile, position, false),
            .dtype = cache->dtype,
            .b_step = bytes_of(cache->dtype, cache->page_size),
            .b_panel = bytes_of(cache->dtype, LANES),
            .depth = cache->head_dim,
            .c = tile->scores + (position - start),
            .c_stride = SPAN,
            .next = look_ahead(job, tile, position, false),
        };
        float_product(&product, tile->rows * job->group, ceil_div(next - position, LANES));
    }
}

static void weigh_values(const Attention *job, const Tile *tile, int64_t start, int64_t end, float *partial) {
    const Cache *cache = &job->cache;
    for (int64_t position = start, next; position < end; position = next) {
        next = piece_end(cache, position, end);
        const char *value = piece_at(job, tile, position, true);
        FloatProduct product = {.a_stride = SPAN,
                                .b = value,
                                .dtype = cache->dtype,
                                .c_stride = job->stride,
                                .accumulate = position > start,
                                .next = look_ahead(job, tile, position, true)};
        if (job->padded != cache->head_dim) {  // Whole vectors would reach past the pool's last value.
            memset(tile->values, 0, 4 * (size_t)((next - position) * job->padded));
            for (int64_t i = 0; i < next - position; i++)
                decode(cache->dtype, value, i * cache->head_dim, cache->head_dim,
                       tile->values + i * job->padded);
            product.b = (const char *)tile->values, product.dtype = F32;
        }
        product.b_step = bytes_of(product.dtype, job->padded),
        product.b_panel = bytes_of(product.dtype, LANES);

        // Where rows end inside the piece, each goes alone, so that it never touches a later value.
        const int64_t together = tile->shortest >= next ? tile->rows : 1;
        for (int64_t r = 0; r < tile->rows; r += together) {
            product.a = tile->scores + r * job->group * SPAN + (position - start);
            product.c = partial + r * job->group * job->stride;
            product.depth = min(next, cache->positions[tile->row + r] + 1) - position;
            if (product.depth > 0) float_product(&product, together * job->group, job->padded / LANES);
        }
    }
}

// The partial of each query that reaches the span at `start`.
static void attend_span(const Attention *job, const Tile *tile, int64_t start, float *partial) {
    const int64_t end = min(start + SPAN, tile->longest);
    score_span(job, tile, start, end);
    for (int64_t query = 0; query < tile->rows * job->group; query++) {
        const int64_t seen = min(end, job->cache.positions[tile->row + query / job->group] + 1) - start;
        float *scores = tile->scores + query * SPAN, *tail = partial + query * job->stride + job->padded;
        if (seen <= 0) continue;
        tail[LARGEST] = largest_of(scores, seen);
        tail[WEIGHT] = exponentiate(scores, seen, tail[LARGEST], scores);
    }
    weigh_values(job, tile, start, end, partial);
}

static void merge(const Attention *job, float *total, const float *partial) {
    float *tail = total + job->padded;
    const float *other = partial + job->padded;
    const float largest = tail[LARGEST] > other[LARGEST] ? tail[LARGEST] : other[LARGEST];
    const float kept = expf(tail[LARGEST] - largest), added = expf(other[LARGEST] - largest);
    for (int64_t i = 0; i < job->padded; i++) total[i] = total[i] * kept + partial[i] * added;
    tail[LARGEST] = largest, tail[WEIGHT] = tail[WEIGHT] * kept + other[WEIGHT] * added;
}

// Writes the output of one row's group of queries.
static void finish(const Attention *job, int64_t row, int64_t head, const float *total) {
    const int64_t head_dim = job->cache.head_dim;
    float *out = job->out + (row * job->cache.heads + head) * job->group * head_dim;
    for (int64_t g = 0; g < job->group; g++, total += job->stride, out += head_dim)
        for (int64_t i = 0; i < head_dim; i++) out[i] = total[i] / total[job->padded + WEIGHT];
}

static void tile_task(void *context, int64_t begin, int64_t end, int thread) {
    const Attention *job = context;
    for (int64_t item = begin; item < end; item++) {
        const int64_t *rows = job->tiles + item / job->cache.heads;
        const Tile tile = open_tile(job, rows[0], rows[1] - rows[0], item % job->cache.heads, thread);
        attend_span(job, &tile, 0, tile.total);
        for (int64_t start = SPAN; start < tile.longest; start += SPAN) {
            attend_span(job, &tile, start, tile.partial);
            for (int64_t query = 0; query < tile.rows * job->group; query++)
                if (job->cache.positions[tile.row + query / job->group] >= start)
                    merge(job, tile.total + query * job->stride, tile.partial + query * job->stride);
        }
        for (int64_t r = 0; r < tile.rows; r++)
            finish(job, tile.row + r, tile.head, tile.total + r * job->group * job->stride);
    }
}

static void span_task(void *context, int64_t begin, int64_t end, int thread) {
    const Attention *job = context;
    for (int64_t item = begin; item < end; item++) {
        const int64_t start = item % job->spans * SPAN, pair = item / job->spans;
        const Tile tile = open_tile(job, pair / job->cache.heads, 1, pair % job->cache.heads, thread);
        if (start < tile.longest)
            attend_span(job, &tile, start, job->partials + item * job->group * job->stride);
    }
}

// For too few rows to keep the threads busy: every span is a task, and the caller merges them.
static void attend_by_spans(Context *context, Attention *job) {
    const int64_t pairs = job->cache.rows * job->cache.heads, floats = job->group * job->stride;
    job->partials = temporary(context, 4 * pairs * job->spans * floats);
    if (!job->partials) return;
    parallel_for(context->pool, pairs * job->spans, 1, span_task, job);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t row = pair / job->cache.heads;
        float *total = job->partials + pair * job->spans * floats;
        for (int64_t span = 1; span * SPAN <= job->cache.positions[row]; span++)
            for (int64_t i = 0; i < floats; i += job->stride)
                merge(job, total + i, total + span * floats + i);
        finish(job, row, pair % job->cache.heads, total);
    }
}

// Cuts the rows into tiles, and checks every page that they read. Returns the count of tiles.
static int64_t cut_tiles(Context *context, Attention *job) {
    const Cache *cache = &job->cache;
    int64_t count = 0, checked = 0;
    for (int64_t row = 0; row < cache->rows; row++) {
        const bool same_sequence = row && cache->sequences[row] == cache->sequences[row - 1];
        if (!same_sequence || (row - job->tiles[count - 1]) * job->group == job->most_queries)
            job->tiles[count++] = row;
        for (checked = same_sequence ? checked : 0; checked <= cache->positions[row];
             checked += cache->page_size)
            if (!in_range(context, page_of(cache, row, checked), cache->pages)) return 0;
        job->spans = max(job->spans, cache->positions[row] / SPAN + 1);
    }
    job->tiles[count] = cache->rows;
    return count;
}

static void paged_attention(Context *context, const Tensor *operands, const Options *options) {
    Attention job = {.q = as_floats(context, &operands[0]),
                     .out = (float *)operands[6].data,
                     .scale = (float)options->reals[0]};
    const Cache *cache = &job.cache;
    if (!open_cache(context, operands + 1, &job.cache)) return;
    const int threads = pool_threads(context->pool);
    job.group = operands[0].shape[1] / cache->heads / cache->head_dim;
    job.padded = round_up(cache->head_dim, LANES), job.stride = job.padded + LANES;
    job.most_queries = max(1, TILE_QUERIES / job.group) * job.group;
    job.scratch_floats = job.most_queries * (SPAN + 2 * job.stride + job.padded) + SPAN * job.padded;
    job.scratch = temporary(context, 4 * job.scratch_floats * threads);
    job.tiles = temporary(context, 8 * (cache->rows + 1));
    const int64_t tiles = context->fault.kind ? 0 : cut_tiles(context, &job);
    if (!tiles) return;
    if (job.spans > 1 && cache->rows * cache->heads < 4 * threads)
        attend_by_spans(context, &job);
    else
        parallel_for(context->pool, tiles * cache->heads, 1, tile_task, &job);
}
