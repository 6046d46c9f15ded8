// ScaledDotProductAttention and MultiHeadAttention.
//
// An item is a band of the queries that share one KV head. It goes through the keys in spans of a fixed
// length, turns each span into panels once, and keeps a running softmax for each query. A span that a query
// cannot see changes none of its bits, so those do not depend on the other queries.
//
// Zero times a NaN is NaN, so a band whose sums are not all finite is done again, carefully: with the values
// that are not finite kept out of the product, and then added for the queries that see them.
#include "convert.h"
#include "exponentiate.h"
#include "float_product.h"
#include "functions.h"
#include "transpose.h"
#include "walk.h"

enum { KEY_SPAN = 256, QUERY_BAND = 192, QUERY_TILE = 2 * FLOAT_TILE_ROWS };

// `hwrt/bricks/attention.py` has the same order.
typedef enum { SAFE_SOFTMAX, PLAIN_SOFTMAX, NAN_TO_ZERO } SoftmaxKind;

typedef struct {
    const float *q;
    const Tensor *k, *v, *mask;  // the mask may be NULL
    float *out;
    float scale, fill_limit;
    bool is_causal;
    SoftmaxKind softmax;
    int64_t abreast;  // how many heads lie side by side in a row; K and V are plain floats unless it is 1
    int64_t queries, keys, dim, value_dim, padded;  // the last is value_dim in whole vectors
    int64_t rows, band, bands;                      // the queries of one KV head, and how they are cut
    bool values_in_place;                           // so few queries read V that panels of it would not pay
    Walk mask_rows;
    float *scratch;
    int64_t scratch_floats;  // for each thread
} DenseAttention;

typedef struct {
    int64_t first, rows;      // among the queries of all heads
    float *queries, *totals;  // [row][dim] and [row][padded]
    float *keys, *values;     // of one span, as [panel][dim][16] and [panel][key][16]
    float *converted;         // 16 rows of either
    float largest[QUERY_BAND], weights[QUERY_BAND];
    bool is_careful;
    int withheld_count, withheld[KEY_SPAN];  // the keys of the span whose values are not all finite
} QueryBand;

static bool reads_values_in_place(const DenseAttention *job, const QueryBand *band) {
    return job->values_in_place && !band->is_careful;
}

// Where a row of one head starts, in an operand with `length` rows of `width` values for each head.
static int64_t row_start(const DenseAttention *job, int64_t row, int64_t length, int64_t width) {
    const int64_t head = row / length, abreast = job->abreast;
    return ((head / abreast * length + row % length) * abreast + head % abreast) * width;
}

// How many keys the furthest-seeing of these queries sees.
static int64_t reach_of(const DenseAttention *job, int64_t first, int64_t rows) {
    return job->is_causal ? min(job->keys, min(first % job->queries + rows, job->queries)) : job->keys;
}

static inline void prefetch_floats(const void *floats, int64_t first, int64_t count) {
    for (int64_t n = 0; n < count; n += LANES) prefetch_for_row(floats, 4 * (first + n));
}

static void load_span(const DenseAttention *job, const QueryBand *band, int64_t first, int64_t count) {
    const int64_t dim = job->dim, value_dim = job->value_dim;
    const int64_t k_start = row_start(job, first, job->keys, dim), k_pitch = job->abreast * dim;
    const int64_t v_start = row_start(job, first, job->keys, value_dim), v_pitch = job->abreast * value_dim;
    for (int64_t key = 0; key < count; key += LANES) {
        const int64_t keys = min(LANES, count - key);
        for (int64_t i = 0; i < keys && job->values_in_place; i++) {  // So few queries wait for memory.
            prefetch_floats(job->k->data, k_start + (key + i + LANES) * k_pitch, dim);
            prefetch_floats(job->v->data, v_start + (key + i) * v_pitch, value_dim);
        }
        if (keys < LANES) memset(band->keys + key * dim, 0, (size_t)dim * sizeof(vf));
        transpose(values_at(F32, job->k, k_start + key * k_pitch, keys * dim, band->converted), k_pitch,
                  band->keys + key * dim, LANES, keys, dim);
        if (reads_values_in_place(job, band)) continue;
        const float *v = values_at(F32, job->v, v_start + key * v_pitch, keys * value_dim, band->converted);
        for (int64_t n = 0; n < value_dim; n += LANES)
            for (int64_t i = 0; i < keys; i++)
                vf_store(band->values + n * KEY_SPAN + (key + i) * LANES,
                         vf_load_part(v + i * v_pitch + n, value_dim - n, 0));
    }
}

// Replaces the span's values that are not finite by zeros, and lists their keys.
static void withhold_values(const DenseAttention *job, QueryBand *band, int64_t count) {
    band->withheld_count = 0;
    for (int key = 0; key < count; key++) {
        bool is_finite = true;
        for (int64_t n = 0; n < job->value_dim; n++) {
            float *value = band->values + (n / LANES * KEY_SPAN + key) * LANES + n % LANES;
            if (!isfinite(*value)) *value = 0, is_finite = false;
        }
        if (!is_finite) band->withheld[band->withheld_count++] = key;
    }
}

// Adds what was withheld of one key's value to a query's sums.
static void add_withheld(const DenseAttention *job, QueryBand *band, int64_t r, int64_t key, float weight) {
    const int64_t at = row_start(job, band->first / job->rows * job->keys + key, job->keys, job->value_dim);
    const float *v = values_at(F32, job->v, at, job->value_dim, band->converted);
    for (int64_t n = 0; n < job->value_dim; n++)
        if (!isfinite(v[n])) band->totals[r * job->padded + n] += weight * v[n];
}

static void apply_mask(const DenseAttention *job, int64_t row, int64_t start, int64_t count,
                       float *restrict scores) {
    const Tensor *mask = job->mask;
    const int64_t width = mask->rank ? last_axis(mask) : 1, at = seek(&job->mask_rows, row).offset * width;
    const DType dtype = mask->dtype == BOOL ? BOOL : F32;
    const float limit = job->fill_limit;
    float buffer[KEY_SPAN], one[LANES];
    const void *values = buffer;
    if (width == 1)
        copy_run(bytes_of(dtype, 1), values_at(dtype, mask, at, 1, one), 0, count, (char *)buffer);
    else
        values = values_at(dtype, mask, at + start, count, buffer);
    if (dtype == BOOL)
        for (int64_t i = 0; i < count; i++)
            scores[i] = choose(((const uint8_t *)values)[i], scores[i], -INFINITY);
    else
        for (int64_t i = 0; i < count; i++) {
            const float entry = ((const float *)values)[i];
            scores[i] = choose(entry <= limit, entry, scores[i] + entry);
        }
}

// Turns a query's scores into weights, and scales what it has so far to match them.
// `found` is the largest of them.
INLINE void weigh_scores(const DenseAttention *job, QueryBand *band, int64_t r, float *scores, int64_t seen,
                         float found) {
    const float before = band->largest[r], largest = found > before ? found : before;
    const float sum = exponentiate(scores, seen, largest == -INFINITY ? 0 : largest, scores);
    if (largest > before && before > -INFINITY) {
        const float kept = exponential(before - largest);
        float *total = band->totals + r * job->padded;
        for (int64_t n = 0; n < job->padded; n += LANES)
            vf_store(total + n, vf_mul(vf_load(total + n), vf_splat(kept)));
        band->weights[r] *= kept;
    }
    band->largest[r] = largest, band->weights[r] += sum;
}

// The same, in a band's second pass. A query whose softmax is NaN gets weights of zero.
static void weigh_carefully(const DenseAttention *job, QueryBand *band, int64_t r, float *scores,
                            int64_t start, int64_t seen) {
    int visible[KEY_SPAN], count = 0;
    for (int i = 0; i < band->withheld_count && band->withheld[i] < seen; i++)
        if (scores[band->withheld[i]] != -INFINITY) visible[count++] = band->withheld[i];
    weigh_scores(job, band, r, scores, seen, largest_of(scores, seen));
    if (isnan(band->weights[r]))
        memset(scores, 0, 4 * (size_t)seen);
    else
        for (int i = 0; i < count; i++) add_withheld(job, band, r, start + visible[i], scores[visible[i]]);
}

static void attend_tile(const DenseAttention *job, QueryBand *band, int64_t row, int64_t rows,
                        int64_t start) {
    const int64_t count = min(KEY_SPAN, reach_of(job, band->first + row, rows) - start);
    if (count <= 0) return;
    _Alignas(ALIGNMENT) float scores[QUERY_TILE][KEY_SPAN];
    const FloatProduct scoring = {
        .a = band->queries + row * job->dim,
        .a_stride = job->dim,
        .b = (const char *)band->keys,
        .dtype = F32,
        .b_step = sizeof(vf),
        .b_panel = job->dim * (int64_t)sizeof(vf),
        .depth = job->dim,
        .c = scores[0],
        .c_stride = KEY_SPAN,
    };
    float_product(&scoring, rows, ceil_div(count, LANES));
    // Each pass takes all rows, so that one row's steps need not wait for each other.
    int64_t seen[QUERY_TILE];
    float peaks[QUERY_TILE];
    for (int64_t r = 0; r < rows; r++) {
        const int64_t query = band->first + row + r;
        seen[r] = max(0, min(count, reach_of(job, query, 1) - start));
        if (job->mask) apply_mask(job, query, start, seen[r], scores[r]);
    }
    for (int64_t r = 0; r < rows; r++) peaks[r] = largest_of(scores[r], seen[r]);
    for (int64_t r = 0; r < rows; r++) {
        if (band->is_careful)
            weigh_carefully(job, band, row + r, scores[r], start, seen[r]);
        else
            weigh_scores(job, band, row + r, scores[r], seen[r], peaks[r]);
        if (seen[r] < count) memset(scores[r] + seen[r], 0, 4 * (size_t)(count - seen[r]));
    }
    FloatProduct mixing = {
        .a = scores[0],
        .a_stride = KEY_SPAN,
        .b = (const char *)band->values,
        .dtype = F32,
        .b_step = sizeof(vf),
        .b_panel = KEY_SPAN * sizeof(vf),
        .depth = count,
        .c = band->totals + row * job->padded,
        .c_stride = job->padded,
        .accumulate = true,
    };
    if (reads_values_in_place(job, band)) {
        mixing.b_step = 4 * job->abreast * job->value_dim, mixing.b_panel = sizeof(vf);
        mixing.b = job->v->data +
                   4 * row_start(job, band->first / job->rows * job->keys + start, job->keys, job->value_dim);
    }
    float_product(&mixing, rows, job->padded / LANES);
}

static void open_band(const DenseAttention *job, int64_t item, int thread, QueryBand *band) {
    const int64_t skipped = item % job->bands * job->band;
    band->first = item / job->bands * job->rows + skipped, band->rows = min(job->band, job->rows - skipped);
    band->keys = job->scratch + thread * job->scratch_floats;
    band->values = band->keys + KEY_SPAN * job->dim;
    band->totals = band->values + KEY_SPAN * job->padded;
    band->converted = band->totals + job->band * job->padded;
    band->queries = band->converted + LANES * max(job->dim, job->padded);
    const float *q = job->q + row_start(job, band->first, job->queries, job->dim);
    const int64_t dim = job->dim;
    for (int64_t r = 0; r < band->rows; r++, q += job->abreast * dim)
        for (int64_t n = 0; n < dim; n += LANES)
            vf_store_part(band->queries + r * dim + n, dim - n,
                          vf_mul(vf_load_part(q + n, dim - n, 0), vf_splat(job->scale)));
    memset(band->totals, 0, 4 * (size_t)(band->rows * job->padded));
    for (int64_t r = 0; r < band->rows; r++) band->largest[r] = -INFINITY, band->weights[r] = 0;
}

// What a query's sums are multiplied by, given the sum of its weights, which is 0 if it saw no key.
static float share_of(const DenseAttention *job, float weights) {
    if (job->softmax == NAN_TO_ZERO && isnan(weights)) return 0;
    return 1 / (job->softmax == PLAIN_SOFTMAX && job->keys ? weights : at_least(weights, 1));
}

// The processor does not foresee the short pieces of rows that a head has when heads lie side by side.
static void prefetch_next_head(const DenseAttention *job, int64_t head, int64_t row, int64_t rows) {
    const int64_t dim = job->dim, value_dim = job->value_dim;
    const int64_t query = row_start(job, (head + 1) * job->queries + row, job->queries, 1);
    const int64_t key = row_start(job, (head + 1) * job->keys + min(row, job->keys - 1), job->keys, 1);
    for (int64_t step = 0; step < rows * job->abreast; step += job->abreast) {
        prefetch_floats(job->q, (query + step) * dim, dim);
        prefetch_floats(job->out, (query + step) * value_dim, value_dim);
        prefetch_floats(job->k->data, (key + step) * dim, dim);
        prefetch_floats(job->v->data, (key + step) * value_dim, value_dim);
    }
}

// Returns whether all the outputs are finite.
static bool attend_band(const DenseAttention *job, int64_t item, int thread, bool is_careful) {
    QueryBand band;
    open_band(job, item, thread, &band);
    band.is_careful = is_careful, band.withheld_count = 0;
    const int64_t reach = reach_of(job, band.first, band.rows), value_dim = job->value_dim;
    for (int64_t start = 0; start < reach; start += KEY_SPAN) {
        const int64_t count = min(KEY_SPAN, reach - start);
        load_span(job, &band, item / job->bands * job->keys + start, count);
        if (is_careful && job->softmax == SAFE_SOFTMAX) withhold_values(job, &band, count);
        for (int64_t row = 0; row < band.rows; row += QUERY_TILE) {
            const int64_t rows = min(QUERY_TILE, band.rows - row);
            if (job->abreast > 1 && job->bands == 1 && !start) prefetch_next_head(job, item, row, rows);
            attend_tile(job, &band, row, rows, start);
        }
    }
    float *out = job->out + row_start(job, band.first, job->queries, value_dim);
    vf zeros = vf_splat(0);
    for (int64_t r = 0; r < band.rows; r++, out += job->abreast * value_dim) {
        const vf share = vf_splat(share_of(job, band.weights[r]));
        for (int64_t n = 0; n < value_dim; n += LANES) {
            const vf mean = vf_mul(vf_load(band.totals + r * job->padded + n), share);
            vf_store_part(out + n, value_dim - n, mean);
            zeros = vf_fma(mean, vf_splat(0), zeros);
        }
    }
    return vf_sum(zeros) == 0;
}

static void band_task(void *context, int64_t begin, int64_t end, int thread) {
    const DenseAttention *job = context;
    for (int64_t item = begin; item < end; item++)
        if (!attend_band(job, item, thread, false) && job->softmax != PLAIN_SOFTMAX)
            attend_band(job, item, thread, true);
}

static void attend_heads(Context *context, const Tensor *operands, const Options *options, int64_t abreast) {
    const Tensor *q = &operands[0], *k = &operands[1], *v = &operands[2], *out = &operands[options->inputs];
    if (!out->size) return;
    const int threads = pool_threads(context->pool);
    const int64_t heads = extent(k, 0, k->rank - 2);
    DenseAttention job = {
        as_floats(context, q),
        k,
        v,
        options->inputs > 3 ? &operands[3] : NULL,
        (float *)out->data,
        (float)options->reals[0],
        (float)options->reals[1],
        options->integers[0],
        (SoftmaxKind)options->integers[1],
        abreast,
        .queries = q->shape[q->rank - 2],
        .keys = k->shape[k->rank - 2],
        .dim = last_axis(q),
        .value_dim = last_axis(v),
        .padded = round_up(last_axis(v), LANES),
        .rows = extent(q, 0, q->rank - 1) / heads,
    };
    if (job.mask) job.mask_rows = broadcast(job.mask, job.mask->rank - 1, q, q->rank - 1);
    job.values_in_place = job.rows <= QUERY_TILE && is_plain(F32, v) && job.padded == job.value_dim;
    job.band = round_up(ceil_div(job.rows, max(ceil_div(job.rows, QUERY_BAND), ceil_div(threads, heads))),
                        QUERY_TILE);
    job.bands = ceil_div(job.rows, job.band);
    job.scratch_floats = round_up((KEY_SPAN + job.band + LANES) * (job.dim + job.padded), LANES);
    job.scratch = temporary(context, 4 * job.scratch_floats * threads);
    if (!context->fault.kind)
        parallel_for(context->pool, heads * job.bands, grain_for(job.keys * job.dim * job.band / LANES),
                     band_task, &job);
}

// Its integers are whether it is causal and the kind of softmax. Its reals are the scale, and the largest
// entry of a mask that replaces its score.
static void dense_attention(Context *context, const Tensor *operands, const Options *options) {
    attend_heads(context, operands, options, 1);
}

// The same, and then the count of heads.
static void multi_head_attention(Context *context, const Tensor *operands, const Options *options) {
    const int64_t heads = options->integers[2];
    Tensor by_head[MAX_OPERANDS];
    memcpy(by_head, operands, (size_t)(options->inputs + 1) * sizeof(Tensor));
    for (int i = 0; i < 3; i++) {
        const Tensor *x = &operands[i];
        by_head[i] = (Tensor){(char *)as_floats(context, x), F32, .rank = 4, .size = x->size,
                              .shape = {x->shape[0], heads, x->shape[1], x->shape[2] / heads}};
    }
    if (!context->fault.kind) attend_heads(context, by_head, options, heads);
}
