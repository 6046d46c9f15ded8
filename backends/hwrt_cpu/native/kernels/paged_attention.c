// PagedAttention.
//
// A query's softmax is reduced over fixed spans of absolute positions: each span gives a partial
// result of its own, and the partials are merged in order. Neither step knows of other rows, so a
// prompt gives the same bits in any chunks, and one row's spans can go to different threads.
// Spans and pages before a row's window are never read.
#include "exponentiate.h"
#include "float_product.h"
#include "functions.h"
#include "kv_cache.h"

enum { SPAN = 256, TILE_QUERIES = 48 };

// A partial is `padded` weighted values, then the largest score, then the sum of the weights.
enum { LARGEST, WEIGHT };

typedef struct {
    Cache cache;
    const float *q, *sinks;  // the sinks may be NULL
    float *out;
    float scale, softcap;    // a cap of zero is none
    int64_t window;          // zero for none
    int64_t group;           // query heads for each KV head
    int64_t slice, slices;   // the most of them that go together, and how many such slices a group has
    int64_t padded, stride;  // value_dim in whole vectors, and the floats of one partial
    int64_t *tiles;          // the first row of each tile, then the count of rows
    int64_t most_queries;    // in one tile
    float *scratch;
    int64_t scratch_floats;  // for each thread
    float *partials;         // [row][head][slice][span][query], when spans are tasks of their own
    int64_t spans;           // the most that one row sees
} Attention;

// Positions [first, end).
typedef struct {
    int64_t first, end;
} Positions;

// Neighbouring rows of one sequence, with a slice of the queries that share one KV head.
typedef struct {
    int64_t row, rows, head;
    int64_t query_head, group;  // the slice's first head, and its count of heads
    Positions seen;             // by any of its rows
    float *queries, *scores, *partial, *total, *values;
} Tile;

static Positions seen_by(const Attention *job, int64_t row) {
    const int64_t end = job->cache.positions[row] + 1;
    return (Positions){job->window ? max(0, end - job->window) : 0, end};
}

// Empty if `first >= end`.
static Positions overlap(Positions a, Positions b) {
    return (Positions){max(a.first, b.first), min(a.end, b.end)};
}

// `part` counts the slices of all KV heads.
static Tile tile_of(const Attention *job, int64_t row, int64_t rows, int64_t part) {
    const int64_t head = part / job->slices, skipped = part % job->slices * job->slice;
    Tile tile = {row,
                 rows,
                 head,
                 head * job->group + skipped,
                 min(job->slice, job->group - skipped),
                 seen_by(job, row)};
    for (int64_t r = 1; r < rows; r++) tile.seen.end = max(tile.seen.end, seen_by(job, row + r).end);
    return tile;
}

// Gives a tile the thread's scratch memory, and its scaled queries.
static void load_tile(const Attention *job, Tile *tile, int thread) {
    const Cache *cache = &job->cache;
    tile->scores = job->scratch + thread * job->scratch_floats;
    tile->partial = tile->scores + job->most_queries * SPAN;
    tile->total = tile->partial + job->most_queries * job->stride;
    tile->values = tile->total + job->most_queries * job->stride;
    tile->queries = tile->values + SPAN * job->padded;
    const int64_t width = tile->group * cache->head_dim;
    for (int64_t r = 0; r < tile->rows; r++) {
        const float *q =
            job->q + ((tile->row + r) * cache->heads * job->group + tile->query_head) * cache->head_dim;
        for (int64_t i = 0; i < width; i++) tile->queries[r * width + i] = q[i] * job->scale;
    }
}

// How far a piece that starts at `position` can go within its page.
static int64_t piece_end(const Cache *cache, int64_t position, int64_t end) {
    return min(end, (position / cache->page_size + 1) * cache->page_size);
}

static const char *piece_at(const Attention *job, const Tile *tile, int64_t position, bool of_values) {
    char *key, *value;
    if (position >= tile->seen.end) return NULL;
    locate(&job->cache, tile->row, tile->head, position, &key, &value);
    return of_values ? value : key;
}

// The piece that is read some pages later. A span reads its keys, then its values, and then the next span
// starts.
static const char *piece_after(const Attention *job, const Tile *tile, int64_t position, bool of_values,
                               int pages) {
    const int64_t start = position - position % SPAN, page_size = job->cache.page_size;
    const int64_t first = max(start, tile->seen.first / page_size * page_size);
    const int64_t end = min(start + SPAN, round_up(tile->seen.end, page_size));
    const int64_t later = (position / page_size + pages) * page_size;
    if (later < end) return piece_at(job, tile, later, of_values);
    return piece_at(job, tile, of_values ? later : later - (end - first), !of_values);
}

// Pages lie anywhere, so each product prefetches the piece after it, which this returns. Translating a new
// page's address takes longer than a product of few rows, so one line of a further piece is asked for now.
static const char *look_ahead(const Attention *job, const Tile *tile, int64_t position, bool of_values) {
    prefetch(piece_after(job, tile, position, of_values, 3), 0);
    return piece_after(job, tile, position, of_values, 1);
}

// Keys are read in whole vectors. A page holds whole vectors, and the scores that a row does not see go
// unused.
static void score_span(const Attention *job, const Tile *tile, Positions span) {
    const Cache *cache = &job->cache;
    for (int64_t position = span.first / LANES * LANES, next; position < span.end; position = next) {
        next = piece_end(cache, position, span.end);
        const FloatProduct product = {
            .a = tile->queries,
            .a_stride = cache->head_dim,
            .b = piece_at(job, tile, position, false),
            .dtype = cache->dtype,
            .b_step = bytes_of(cache->dtype, cache->page_size),
            .b_panel = bytes_of(cache->dtype, LANES),
            .depth = cache->head_dim,
            .c = tile->scores + position % SPAN,
            .c_stride = SPAN,
            .next = look_ahead(job, tile, position, false),
        };
        float_product(&product, tile->rows * tile->group, ceil_div(next - position, LANES));
    }
}

// Whether two rows see the same part of a piece, and both or neither have seen something before it.
static bool see_alike(Positions a, Positions b, Positions piece) {
    return max(a.first, piece.first - 1) == max(b.first, piece.first - 1) &&
           min(a.end, piece.end) == min(b.end, piece.end);
}

static void weigh_values(const Attention *job, const Tile *tile, Positions span, float *partial) {
    const Cache *cache = &job->cache;
    for (Positions piece = {span.first}; piece.first < span.end; piece.first = piece.end) {
        piece.end = piece_end(cache, piece.first, span.end);
        const char *values = piece_at(job, tile, piece.first, true);
        FloatProduct product = {.a_stride = SPAN,
                                .dtype = cache->dtype,
                                .c_stride = job->stride,
                                .next = look_ahead(job, tile, piece.first, true)};
        if (job->padded != cache->value_dim) {  // Whole vectors would reach past the pool's last value.
            memset(tile->values, 0, 4 * (size_t)((piece.end - piece.first) * job->padded));
            for (int64_t i = 0; i < piece.end - piece.first; i++)
                decode(cache->dtype, values, i * cache->value_dim, cache->value_dim,
                       tile->values + i * job->padded);
            values = (const char *)tile->values, product.dtype = F32;
        }
        product.b_step = bytes_of(product.dtype, job->padded),
        product.b_panel = bytes_of(product.dtype, LANES);

        // Only rows that see the piece alike go together, so that none touches a value that it does not see.
        for (int64_t r = 0, next; r < tile->rows; r = next) {
            const Positions seen = seen_by(job, tile->row + r), part = overlap(seen, piece);
            for (next = r + 1; next < tile->rows && see_alike(seen, seen_by(job, tile->row + next), piece);)
                next++;
            if (part.first >= part.end) continue;
            product.a = tile->scores + r * tile->group * SPAN + part.first % SPAN;
            product.b = values + (part.first - piece.first) * product.b_step;
            product.c = partial + r * tile->group * job->stride;
            product.depth = part.end - part.first;
            product.accumulate = part.first > max(seen.first, span.first);
            float_product(&product, (next - r) * tile->group, job->padded / LANES);
        }
    }
}

// It takes the whole vectors around the scores [first, end), which spares the loop a scalar tail.
static void cap_scores(float *scores, int64_t first, int64_t end, float cap) {
    const float inverse = 1 / cap;
    for (int64_t i = first / LANES * LANES; i < round_up(end, LANES); i++)
        scores[i] = cap * hyperbolic_tangent(scores[i] * inverse);
}

// The partial of each query that sees some of the span at `start`.
static void attend_span(const Attention *job, const Tile *tile, int64_t start, float *partial) {
    const Positions span = overlap(tile->seen, (Positions){start, start + SPAN});
    score_span(job, tile, span);
    for (int64_t r = 0; r < tile->rows; r++) {
        const Positions seen = overlap(seen_by(job, tile->row + r), span);
        const int64_t first = seen.first - start, count = seen.end - seen.first;
        for (int64_t query = r * tile->group; count > 0 && query < (r + 1) * tile->group; query++) {
            float *scores = tile->scores + query * SPAN, *tail = partial + query * job->stride + job->padded;
            if (job->softcap) cap_scores(scores, first, first + count, job->softcap);
            tail[LARGEST] = largest_of(scores + first, count);
            tail[WEIGHT] = exponentiate(scores + first, count, tail[LARGEST], scores + first);
        }
    }
    weigh_values(job, tile, span, partial);
}

// Merges the partials of one row's queries into their totals.
static void merge(const Attention *job, const Tile *tile, float *total, const float *partial) {
    for (int64_t g = 0; g < tile->group; g++, total += job->stride, partial += job->stride) {
        float *tail = total + job->padded;
        const float *other = partial + job->padded;
        const float largest = tail[LARGEST] > other[LARGEST] ? tail[LARGEST] : other[LARGEST];
        const float kept = expf(tail[LARGEST] - largest), added = expf(other[LARGEST] - largest);
        for (int64_t i = 0; i < job->padded; i++) total[i] = total[i] * kept + partial[i] * added;
        tail[LARGEST] = largest, tail[WEIGHT] = tail[WEIGHT] * kept + other[WEIGHT] * added;
    }
}

// Writes the output of one row's queries.
static void finish(const Attention *job, const Tile *tile, int64_t row, const float *total) {
    const int64_t value_dim = job->cache.value_dim;
    float *out = job->out + (row * job->cache.heads * job->group + tile->query_head) * value_dim;
    for (int64_t g = 0; g < tile->group; g++, total += job->stride, out += value_dim) {
        const float *tail = total + job->padded;
        const float sunk = job->sinks ? exponential(job->sinks[tile->query_head + g] - tail[LARGEST]) : 0;
        const float weight = tail[WEIGHT] + sunk;
        for (int64_t i = 0; i < value_dim; i++) out[i] = total[i] / weight;
    }
}

static void tile_task(void *context, int64_t begin, int64_t end, int thread) {
    const Attention *job = context;
    const int64_t parts = job->cache.heads * job->slices;
    for (int64_t item = begin; item < end; item++) {
        const int64_t *rows = job->tiles + item / parts;
        Tile tile = tile_of(job, rows[0], rows[1] - rows[0], item % parts);
        load_tile(job, &tile, thread);
        const int64_t first = tile.seen.first / SPAN * SPAN, floats = tile.group * job->stride;
        attend_span(job, &tile, first, tile.total);
        for (int64_t start = first + SPAN; start < tile.seen.end; start += SPAN) {
            attend_span(job, &tile, start, tile.partial);
            for (int64_t r = 0; r < tile.rows; r++) {
                const Positions seen = seen_by(job, tile.row + r);
                if (seen.first >= start)
                    memcpy(tile.total + r * floats, tile.partial + r * floats, 4 * (size_t)floats);
                else if (seen.end > start)
                    merge(job, &tile, tile.total + r * floats, tile.partial + r * floats);
            }
        }
        for (int64_t r = 0; r < tile.rows; r++) finish(job, &tile, tile.row + r, tile.total + r * floats);
    }
}

static void span_task(void *context, int64_t begin, int64_t end, int thread) {
    const Attention *job = context;
    const int64_t parts = job->cache.heads * job->slices;
    for (int64_t item = begin; item < end; item++) {
        Tile tile = tile_of(job, item / job->spans / parts, 1, item / job->spans % parts);
        const int64_t start = (tile.seen.first / SPAN + item % job->spans) * SPAN;
        if (start >= tile.seen.end) continue;
        load_tile(job, &tile, thread);
        attend_span(job, &tile, start, job->partials + item * job->slice * job->stride);
    }
}

static void merge_task(void *context, int64_t begin, int64_t end, int thread) {
    const Attention *job = context;
    const int64_t parts = job->cache.heads * job->slices, floats = job->slice * job->stride;
    for (int64_t item = begin; item < end; item++) {
        const Tile tile = tile_of(job, item / parts, 1, item % parts);
        float *total = job->partials + item * job->spans * floats;
        for (int64_t span = 1; (tile.seen.first / SPAN + span) * SPAN < tile.seen.end; span++)
            merge(job, &tile, total, total + span * floats);
        finish(job, &tile, tile.row, total);
    }
}

// For too few rows to keep the threads busy: every span is a task, and they are merged afterwards.
static void attend_by_spans(Context *context, Attention *job) {
    const int64_t count = job->cache.rows * job->cache.heads * job->slices;
    const int64_t floats = job->spans * job->slice * job->stride;
    job->partials = temporary(context, 4 * count * floats);
    if (!job->partials) return;
    parallel_for(context->pool, count * job->spans, 1, span_task, job);
    parallel_for(context->pool, count, grain_for(floats / 4), merge_task, job);
}

// Cuts the rows into tiles of at most `most_rows`, and checks every page that they read. Returns the count of
// tiles. Under a window a tile's positions follow one another, so it spans no page that none of its rows
// sees.
static int64_t cut_tiles(Context *context, Attention *job, int64_t most_rows) {
    const Cache *cache = &job->cache;
    int64_t count = 0, checked = 0;
    for (int64_t row = 0; row < cache->rows; row++) {
        const Positions seen = seen_by(job, row);
        const bool continues = row && cache->sequences[row] == cache->sequences[row - 1] &&
                               (!job->window || cache->positions[row] == cache->positions[row - 1] + 1);
        if (!continues || row - job->tiles[count - 1] == most_rows) job->tiles[count++] = row;
        if (!continues) checked = seen.first / cache->page_size * cache->page_size;
        for (; checked < seen.end; checked += cache->page_size)
            if (!in_range(context, page_of(cache, row, checked), cache->pages)) return 0;
        job->spans = max(job->spans, ceil_div(seen.end, SPAN) - seen.first / SPAN);
    }
    job->tiles[count] = cache->rows;
    return count;
}

// Slices a group that is too large for a tile, as in latent attention, or whose tiles are too few for the
// threads.
static void slice_groups(Attention *job, int64_t tiles, int64_t threads) {
    const int64_t tasks = tiles * job->cache.heads, fitting = ceil_div(job->group, TILE_QUERIES);
    const bool is_scarce = tasks * (fitting > 1 ? 1 : job->spans) < threads;
    job->slice = ceil_div(job->group, is_scarce ? round_up(fitting, ceil_div(threads, tasks)) : fitting);
    job->slices = ceil_div(job->group, job->slice);
}

// Its integer is the window, and its reals are the scale and the soft cap.
static void paged_attention(Context *context, const Tensor *operands, const Options *options) {
    Attention job = {.q = as_floats(context, &operands[0]),
                     .sinks = optional_floats(context, operands, options, 6),
                     .out = (float *)operands[options->inputs].data,
                     .scale = (float)options->reals[0],
                     .softcap = (float)options->reals[1],
                     .window = options->integers[0]};
    const Cache *cache = &job.cache;
    if (!open_cache(context, operands + 1, &job.cache)) return;
    job.group = operands[0].shape[1] / cache->heads / cache->head_dim;
    const int64_t threads = pool_threads(context->pool), most_rows = max(1, TILE_QUERIES / job.group);
    job.tiles = temporary(context, 8 * (cache->rows + 1));
    const int64_t tiles = job.tiles ? cut_tiles(context, &job, most_rows) : 0;
    if (!tiles) return;

    slice_groups(&job, tiles, threads);
    job.padded = round_up(cache->value_dim, LANES), job.stride = job.padded + LANES;
    job.most_queries = most_rows * job.slice;
    job.scratch_floats =
        job.most_queries * (SPAN + 2 * job.stride + round_up(cache->head_dim, LANES)) + SPAN * job.padded;
    job.scratch = temporary(context, 4 * job.scratch_floats * threads);
    if (!job.scratch) return;
    if (job.spans > 1 && cache->rows * cache->heads * job.slices < 4 * threads)
        attend_by_spans(context, &job);
    else
        parallel_for(context->pool, tiles * cache->heads * job.slices, 1, tile_task, &job);
}
