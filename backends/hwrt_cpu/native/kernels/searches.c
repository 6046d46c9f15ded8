// Argmax and Argmin. Every dtype is compared as integer keys, of which the first largest wins.
#include "convert.h"

enum { SEARCHED = 256 };

// The input is seen as (outer, length, inner).
typedef struct {
    const Tensor *x;
    int64_t *out;
    int64_t length, inner;
    int32_t flip;  // all ones to find the smallest
} Search;

// NaN beats everything, and the two zeros are equal.
static void read_keys(const Search *job, int64_t start, int64_t count, int64_t *restrict keys) {
    const int32_t flip = job->flip;
    if (!is_float(job->x->dtype)) {
        read_integers(job->x, start, count, keys);
        for (int64_t i = 0; i < count; i++) keys[i] ^= flip;
        return;
    }
    float buffer[SEARCHED];
    const float *x = values_at(F32, job->x, start, count, buffer);
    for (int64_t i = 0; i < count; i++) {
        const int32_t size = (int32_t)bits_of(fabsf(x[i])), sign = (int32_t)bits_of(x[i]) >> 31 ^ flip;
        keys[i] = size > (int32_t)bits_of(INFINITY) ? INT32_MAX : (size ^ sign) - sign;
    }
}

static void search_rows_task(void *context, int64_t begin, int64_t end, int thread) {
    const Search *job = context;
    for (int64_t row = begin; row < end; row++) {
        int64_t keys[SEARCHED], best = INT64_MIN, found = 0;
        for (int64_t first = 0; first < job->length; first += SEARCHED) {
            const int64_t count = min(SEARCHED, job->length - first), before = best;
            read_keys(job, row * job->length + first, count, keys);
            for (int64_t i = 0; i < count; i++) best = max(best, keys[i]);
            if (best > before)
                for (found = first; keys[found - first] != best;) found++;
        }
        job->out[row] = found;
    }
}

// An item is a strip of neighbouring columns.
static void search_columns_task(void *context, int64_t begin, int64_t end, int thread) {
    const Search *job = context;
    const int64_t inner = job->inner, strips = ceil_div(inner, SEARCHED);
    for (int64_t item = begin; item < end; item++) {
        const int64_t outer = item / strips, column = item % strips * SEARCHED,
                      count = min(SEARCHED, inner - column);
        int64_t keys[SEARCHED], best[SEARCHED], found[SEARCHED];
        for (int64_t i = 0; i < count; i++) best[i] = INT64_MIN, found[i] = 0;
        for (int64_t row = 0; row < job->length; row++) {
            read_keys(job, (outer * job->length + row) * inner + column, count, keys);
            for (int64_t i = 0; i < count; i++) {
                found[i] ^= (found[i] ^ row) & -(int64_t)(keys[i] > best[i]);
                best[i] = max(best[i], keys[i]);
            }
        }
        memcpy(job->out + outer * inner + column, found, 8 * (size_t)count);
    }
}

// Its integers are the first axis that it searches, and the one after the last.
static void search(Context *context, const Tensor *operands, const Options *options, int32_t flip) {
    const Tensor *x = &operands[0], *out = &operands[1];
    const int first = (int)options->integers[0], end = (int)options->integers[1];
    Search job = {x, (int64_t *)out->data, extent(x, first, end), extent(x, end, x->rank), flip};
    parallel_for(context->pool, extent(x, 0, first) * ceil_div(job.inner, SEARCHED),
                 grain_for(job.length * min(job.inner, SEARCHED)),
                 job.inner == 1 ? search_rows_task : search_columns_task, &job);
}

static void argmax(Context *context, const Tensor *operands, const Options *options) {
    search(context, operands, options, 0);
}
static void argmin(Context *context, const Tensor *operands, const Options *options) {
    search(context, operands, options, -1);
}
