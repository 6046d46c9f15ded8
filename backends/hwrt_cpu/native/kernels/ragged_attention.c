// RaggedAttention and DisentangledAttention.
//
// An item is one head of a band of one sequence's queries. It turns the keys and values that the band sees
// into panels, and reads no row of another sequence, so a sequence has the same bits in any company.
//
// Where each row sees its whole sequence, the keys are one span. Under a causal mask or a window they go in
// spans of a fixed length, with a running softmax for each query, and a tile skips the keys that it does not
// see.
#include "distance_scores.h"
#include "exponentiate.h"
#include "folds.h"
#include "functions.h"

enum { RAGGED_BAND = 192, RAGGED_TILE = 12, MASKED_SPAN = 256 };

// A tile has this many rows where its span is too long to stay in the second-level cache.
enum { TALL_TILE = 4 * RAGGED_TILE, CACHED_SPAN_FLOATS = 1 << 17 };

typedef struct {
    int64_t start, length;  // of the sequence
    int64_t first;          // the band's first query, counted from `start`
} RaggedBand;

typedef struct {
    const float *q, *k, *v, *bias;    // the bias may be NULL
    const DistanceTables *distances;  // or NULL
    float *out;
    float scale;
    int64_t heads, width, kv_width, dim, padded;  // the last is dim in whole vectors
    int64_t reach;                                // of the bias
    int64_t before, after;                        // how many keys a row sees on each side of itself
    int64_t span, tile;                           // the most keys and queries at a time
    bool is_masked;
    const RaggedBand *bands;
    float *scratch;
    int64_t scratch_floats;  // for each thread
} RaggedAttention;

// Rows [first, end) of a sequence.
typedef struct {
    int64_t first, end;
} RowRange;

// A band while it is being worked on.
typedef struct {
    int64_t head, length;
    RowRange queries, loaded;
    const float *q;            // of the sequence's first row
    int64_t pitch;             // the floats in a row of scores, and the keys in a panel of values
    float *keys, *values;      // [panel][dim][16] and [panel][key][16]
    float *scores, *totals;    // [row of a tile][pitch] and [row of the band][padded]
    float *by_key, *by_query;  // for the distances' scores
    bool is_careful;           // whether a value that a row does not see could spoil it
    float largest[RAGGED_BAND], weights[RAGGED_BAND];
} OpenBand;

// The keys among `within` that any of the queries [first, end) sees.
static RowRange keys_seen(const RaggedAttention *job, int64_t first, int64_t end, RowRange within) {
    return (RowRange){max(within.first, first - job->before), min(within.end, end + job->after)};
}

// `start` is the sequence's first row.
static void load_keys(const RaggedAttention *job, OpenBand *band, int64_t start) {
    const int64_t dim = job->dim, width = job->kv_width, count = band->loaded.end - band->loaded.first;
    const int64_t at = (start + band->loaded.first) * width + band->head / (job->width / width) * dim;
    load_key_panels(job->k + at, width, count, dim, job->scale, band->keys);
    for (int64_t key = 0; key < count; key++)
        for (int64_t n = 0; n < dim; n += LANES)
            vf_store(band->values + n * band->pitch + key * LANES,
                     vf_load_part(job->v + at + key * width + n, dim - n, 0));
}

static bool has_finite_values(const RaggedAttention *job, const OpenBand *band) {
    for (int64_t n = 0; n < job->padded; n += LANES) {
        const float *panel = band->values + n * band->pitch;
        if (!isfinite(sum_of(panel, (band->loaded.end - band->loaded.first) * LANES))) return false;
    }
    return true;
}

// `middle` is the bias of a key at the query's own place. The scores are those of the keys `seen`.
static void add_distances(const float *middle, int64_t reach, int64_t query, RowRange seen,
                          float *restrict scores) {
    const int64_t count = seen.end - seen.first, own = query - seen.first;
    const int64_t near = max(0, min(count, own - reach)), far = max(0, min(count, own + reach + 1));
    for (int64_t key = 0; key < near; key++) scores[key] += middle[-reach];
    for (int64_t key = near; key < far; key++) scores[key] += middle[key - own];
    for (int64_t key = far; key < count; key++) scores[key] += middle[reach];
}

// Turns the scores of a tile that sees its whole sequence into weights. Each step goes over all rows before
// the next, so that the rows' chains of latency overlap.
static void weigh_whole_tile(OpenBand *band, int64_t row, int64_t rows) {
    float largest[TALL_TILE];
    for (int64_t r = 0; r < rows; r++) largest[r] = largest_of(band->scores + r * band->pitch, band->length);
    for (int64_t r = 0; r < rows; r++) {
        float *scores = band->scores + r * band->pitch;
        band->weights[row + r] =
            exponentiate(scores, band->length, largest[r] == -INFINITY ? 0 : largest[r], scores);
    }
}

// The same for one query under a mask, and scales what it has so far to match. `keys` are those that its tile
// sees, of which the ones that it does not see get a weight of zero.
static void weigh_masked_row(const RaggedAttention *job, OpenBand *band, int64_t query, RowRange keys,
                             float *scores) {
    const RowRange seen = keys_seen(job, query, query + 1, keys);
    const int64_t row = query - band->queries.first, count = keys.end - keys.first;
    const int64_t first = min(seen.first - keys.first, count), end = max(first, seen.end - keys.first);
    const float before = band->largest[row], found = largest_of(scores + first, end - first);
    const float largest = found > before ? found : before;
    const float sum =
        exponentiate(scores + first, end - first, largest == -INFINITY ? 0 : largest, scores + first);
    if (first) memset(scores, 0, 4 * (size_t)first);
    if (end < count) memset(scores + end, 0, 4 * (size_t)(count - end));
    if (largest > before && before > -INFINITY) {
        const float kept = exponential(before - largest);
        float *total = band->totals + row * job->padded;
        for (int64_t n = 0; n < job->padded; n += LANES)
            vf_store(total + n, vf_mul(vf_load(total + n), vf_splat(kept)));
        band->weights[row] *= kept;
    }
    band->largest[row] = largest, band->weights[row] += sum;
}

// Adds the weighted values of the loaded keys to the totals of the queries [query, query + rows).
static void attend_loaded(const RaggedAttention *job, OpenBand *band, int64_t query, int64_t rows) {
    const RowRange keys = keys_seen(job, query, query + rows, band->loaded);
    if (keys.first >= keys.end) return;
    const int64_t skipped = (keys.first - band->loaded.first) / LANES * LANES;
    const float *q = band->q + query * job->width;
    const FloatProduct scoring = against_panels(q, job->width, band->keys + skipped * job->dim, job->dim,
                                                band->scores + skipped, band->pitch);
    float_product(&scoring, rows, ceil_div(keys.end - band->loaded.first - skipped, LANES));
    if (job->distances)
        add_distance_scores(
            job->distances,
            (DistanceTile){q, band->head, query, rows, band->length, band->by_key, band->by_query},
            band->scores, band->pitch);
    float *scores = band->scores + (keys.first - band->loaded.first);
    for (int64_t r = 0; job->bias && r < rows; r++)
        add_distances(job->bias + band->head * (2 * job->reach + 1) + job->reach, job->reach, query + r, keys,
                      scores + r * band->pitch);
    if (job->is_masked)
        for (int64_t r = 0; r < rows; r++)
            weigh_masked_row(job, band, query + r, keys, scores + r * band->pitch);
    else
        weigh_whole_tile(band, query - band->queries.first, rows);

    // Zero times a NaN is NaN, so where a value is not finite, each row takes only the keys that it sees.
    const int64_t together = band->is_careful ? 1 : rows;
    for (int64_t r = 0; r < rows; r += together) {
        const RowRange seen = keys_seen(job, query + r, query + r + together, keys);
        if (seen.first >= seen.end) continue;
        const FloatProduct mixing = {
            .a = band->scores + r * band->pitch + (seen.first - band->loaded.first),
            .a_stride = band->pitch,
            .b = (const char *)(band->values + (seen.first - band->loaded.first) * LANES),
            .dtype = F32,
            .b_step = sizeof(vf),
            .b_panel = band->pitch * (int64_t)sizeof(vf),
            .depth = seen.end - seen.first,
            .c = band->totals + (query + r - band->queries.first) * job->padded,
            .c_stride = job->padded,
            .accumulate = job->span < band->length,
        };
        float_product(&mixing, together, job->padded / LANES);
    }
}

static void attend_within(const RaggedAttention *job, RaggedBand place, int64_t head, float *scratch) {
    const int64_t dim = job->dim, padded = job->padded, at = place.start * job->width + head * dim;
    const RowRange queries = {place.first, min(place.length, place.first + RAGGED_BAND)};
    const int64_t rows = queries.end - queries.first;
    OpenBand band;
    band.head = head, band.length = place.length, band.queries = queries, band.q = job->q + at;
    band.pitch = min(job->span, round_up(place.length, LANES));
    band.keys = scratch, band.values = band.keys + band.pitch * dim;
    band.scores = band.values + band.pitch * padded, band.totals = band.scores + job->tile * band.pitch;
    band.by_query = band.totals + RAGGED_BAND * padded;
    band.by_key = band.by_query + (job->distances ? job->tile * job->distances->padded : 0);
    for (int64_t r = 0; job->is_masked && r < rows; r++) band.largest[r] = -INFINITY, band.weights[r] = 0;
    if (job->span < place.length) memset(band.totals, 0, 4 * (size_t)(rows * padded));

    const RowRange seen = keys_seen(job, queries.first, queries.end, (RowRange){0, place.length});
    for (int64_t first = seen.first; first < seen.end; first = band.loaded.end) {
        band.loaded = (RowRange){first, min(seen.end, (first / job->span + 1) * job->span)};
        load_keys(job, &band, place.start);
        band.is_careful = job->is_masked && !has_finite_values(job, &band);
        if (job->distances)
            score_keys_by_distance(job->distances, head, band.keys, place.length, queries.first, queries.end,
                                   band.by_key);
        for (int64_t query = queries.first; query < queries.end; query += job->tile)
            attend_loaded(job, &band, query, min(job->tile, queries.end - query));
    }

    for (int64_t r = 0; r < rows; r++) {
        const vf share = vf_splat(1 / at_least(band.weights[r], 1));
        for (int64_t n = 0; n < dim; n += LANES)
            vf_store_part(job->out + at + (queries.first + r) * job->width + n, dim - n,
                          vf_mul(vf_load(band.totals + r * padded + n), share));
    }
}

static void ragged_attention_task(void *context, int64_t begin, int64_t end, int thread) {
    const RaggedAttention *job = context;
    for (int64_t item = begin; item < end; item++)
        attend_within(job, job->bands[item / job->heads], item % job->heads,
                      job->scratch + thread * job->scratch_floats);
}

// Cuts the sequences into bands. Returns their count, and raises `longest` to the longest sequence's length.
static int64_t cut_bands(const int64_t *sequences, int64_t rows, RaggedBand *bands, int64_t *longest) {
    int64_t count = 0;
    for (int64_t start = 0, end = 0; start < rows; start = end) {
        while (end < rows && sequences[end] == sequences[start]) end++;
        for (int64_t first = 0; first < end - start; first += RAGGED_BAND)
            bands[count++] = (RaggedBand){start, end - start, first};
        *longest = max(*longest, end - start);
    }
    return count;
}

static void attend_sequences(Context *context, const Tensor *operands, const Options *options,
                             bool is_disentangled) {
    const Tensor *out = &operands[options->inputs];
    const int64_t rows = out->shape[0], width = out->shape[1], heads = options->integers[0];
    const int64_t is_causal = options->integers[1], window = options->integers[2];
    const int64_t *sequences = as_integers(context, &operands[3]);
    RaggedBand *bands = temporary(context, rows * (int64_t)sizeof *bands);
    if (context->fault.kind) return;
    int64_t longest = 0;
    const int64_t count = cut_bands(sequences, rows, bands, &longest);
    DistanceTables tables = {.heads = heads, .dim = width / heads, .scale = (float)options->reals[0]};
    if (is_disentangled && !open_distance_tables(context, operands + 4, longest, &tables)) return;
    if (!out->size) return;

    RaggedAttention job = {
        as_floats(context, &operands[0]),
        as_floats(context, &operands[1]),
        as_floats(context, &operands[2]),
        is_disentangled ? NULL : optional_floats(context, operands, options, 4),
        is_disentangled ? &tables : NULL,
        (float *)out->data,
        (float)options->reals[0],
        .heads = heads,
        .width = width,
        .kv_width = operands[1].shape[1],
        .dim = width / heads,
        .padded = round_up(width / heads, LANES),
        .before = window ? window - 1 : rows,
        .after = is_causal ? 0
                 : window  ? window - 1
                           : rows,
        .span = is_causal || window ? MASKED_SPAN : round_up(longest, LANES),
        .is_masked = is_causal || window,
        .bands = bands,
    };
    job.reach = job.bias ? last_axis(&operands[4]) / 2 : 0;
    job.tile =
        !job.is_masked && job.span * (job.dim + job.padded) > CACHED_SPAN_FLOATS ? TALL_TILE : RAGGED_TILE;
    job.scratch_floats = job.span * (job.dim + job.padded + job.tile + tables.count) +
                         RAGGED_BAND * job.padded + job.tile * tables.padded;
    job.scratch = temporary(context, 4 * job.scratch_floats * pool_threads(context->pool));
    if (!context->fault.kind)
        parallel_for(context->pool, count * heads, grain_for(rows / count * longest * job.dim / LANES),
                     ragged_attention_task, &job);
}

// Its integers are the count of heads, whether it is causal, and the window or zero. Its real is the scale.
static void ragged_attention(Context *context, const Tensor *operands, const Options *options) {
    attend_sequences(context, operands, options, false);
}

// Its integer is the count of heads, and its real the scale.
static void disentangled_attention(Context *context, const Tensor *operands, const Options *options) {
    attend_sequences(context, operands, options, true);
}
