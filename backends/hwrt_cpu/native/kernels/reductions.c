// Sum, Mean, Max and Min.
//
// A pass sees its input as (outer, length, inner), and folds each span of the middle axis into one value.
// Passes follow each other until no reduced axis is left. Spans have a fixed length, so the order of a sum
// does not depend on the threads, and no chain of additions is long.
#include "convert.h"
#include "folds.h"
#include "functions.h"

enum { ROW_SPAN = 2048, COLUMN_SPAN = 128 };

typedef enum { SUM, MAXIMUM, MINIMUM } Fold;

typedef struct {
    Fold fold;
    DType domain;  // F32 or I64
    Tensor from;
    char *to;
    int64_t length, inner, spans;
} Pass;

static int64_t fold_integers(Fold fold, const int64_t *x, int64_t count) {
    int64_t result = x[0];
    if (fold == SUM)
        for (int64_t i = 1; i < count; i++) result = (int64_t)((uint64_t)result + (uint64_t)x[i]);
    else if (fold == MAXIMUM)
        for (int64_t i = 1; i < count; i++) result = max(result, x[i]);
    else
        for (int64_t i = 1; i < count; i++) result = min(result, x[i]);
    return result;
}

// For an `inner` of 1. An item is a span.
static void fold_rows_task(void *context, int64_t begin, int64_t end, int thread) {
    const Pass *pass = context;
    int64_t buffer[ROW_SPAN], row = begin / pass->spans, first = begin % pass->spans * ROW_SPAN;
    for (int64_t item = begin; item < end; item++) {
        const int64_t count = min(ROW_SPAN, pass->length - first);
        const void *x = values_at(pass->domain, &pass->from, row * pass->length + first, count, buffer);
        if (pass->domain == I64)
            ((int64_t *)pass->to)[item] = fold_integers(pass->fold, x, count);
        else
            ((float *)pass->to)[item] =
                pass->fold == SUM ? sum_of(x, count) : extreme_of(x, count, pass->fold == MAXIMUM ? 1 : -1);
        if ((first += ROW_SPAN) >= pass->length) first = 0, row++;
    }
}

static void fold_floats_into(Fold fold, float *restrict total, const float *x, int64_t count) {
    if (fold == SUM)
        for (int64_t i = 0; i < count; i++) total[i] += x[i];
    else if (fold == MAXIMUM)
        for (int64_t i = 0; i < count; i++) total[i] = larger(total[i], x[i]);
    else
        for (int64_t i = 0; i < count; i++) total[i] = smaller(total[i], x[i]);
}

static void fold_integers_into(Fold fold, int64_t *restrict total, const int64_t *x, int64_t count) {
    if (fold == SUM)
        for (int64_t i = 0; i < count; i++) total[i] = (int64_t)((uint64_t)total[i] + (uint64_t)x[i]);
    else
        for (int64_t i = 0; i < count; i++)
            total[i] = (total[i] > x[i]) == (fold == MAXIMUM) ? total[i] : x[i];
}

// An item is a span of a chunk of neighbouring columns.
static void fold_columns_task(void *context, int64_t begin, int64_t end, int thread) {
    const Pass *pass = context;
    const int64_t inner = pass->inner, strips = ceil_div(inner, CHUNK);
    for (int64_t item = begin; item < end; item++) {
        const int64_t span = item / strips, column = item % strips * CHUNK,
                      columns = min(CHUNK, inner - column);
        const int64_t first = span % pass->spans * COLUMN_SPAN, rows = min(COLUMN_SPAN, pass->length - first);
        const int64_t start = (span / pass->spans * pass->length + first) * inner + column;
        Chunk total, buffer;
        read_as(pass->domain, &pass->from, start, columns, &total);
        for (int64_t row = 1; row < rows; row++) {
            const void *x = values_at(pass->domain, &pass->from, start + row * inner, columns, &buffer);
            if (pass->domain == I64)
                fold_integers_into(pass->fold, total.integers, x, columns);
            else
                fold_floats_into(pass->fold, total.floats, x, columns);
        }
        memcpy(pass->to + bytes_of(pass->domain, span * inner + column), &total,
               (size_t)bytes_of(pass->domain, columns));
    }
}

// Folds the middle axis away. `room` is two blocks that passes take turns to fill.
static void fold_axis(Context *context, Pass *pass, const Tensor *out, char *room[2]) {
    for (; pass->length > 1; pass->length = pass->spans) {
        const int64_t span = pass->inner == 1 ? ROW_SPAN : COLUMN_SPAN;
        pass->spans = ceil_div(pass->length, span);
        const int64_t size = pass->from.size / pass->length * pass->spans;
        char **unused = &room[pass->from.data == room[0]];
        const bool is_last = size == out->size && out->dtype == pass->domain;
        if (!is_last && !*unused && !(*unused = temporary(context, bytes_of(pass->domain, size)))) return;
        pass->to = is_last ? out->data : *unused;
        const int64_t grain = 4 * grain_for(min(pass->length, span) * min(pass->inner, CHUNK) + 32);
        parallel_for(context->pool, size / pass->inner * ceil_div(pass->inner, CHUNK), grain,
                     pass->inner == 1 ? fold_rows_task : fold_columns_task, pass);
        pass->from = (Tensor){pass->to, pass->domain, .size = size};
    }
}

// Its integers are the reduced axes, as bits, and what no integers reduce to. Its real is that for floats.
static void reduce(Context *context, const Tensor *operands, const Options *options, Fold fold) {
    const Tensor *x = &operands[0], *out = &operands[1];
    Pass pass = {fold, is_float(out->dtype) ? F32 : I64, *x, .inner = 1};
    if (!x->size) {
        for (int64_t i = 0; i < out->size; i++) {
            if (pass.domain == F32)
                ((float *)out->data)[i] = (float)options->reals[0];
            else
                write_integers(out->dtype, out->data + bytes_of(out->dtype, i), &options->integers[1], 1);
        }
        return;
    }
    char *room[2] = {NULL, NULL};
    for (int axis = x->rank - 1; axis >= 0 && !context->fault.kind; axis--) {
        for (pass.length = 1; axis >= 0 && options->integers[0] >> axis & 1; axis--)
            pass.length *= x->shape[axis];
        fold_axis(context, &pass, out, room);
        if (axis >= 0) pass.inner *= x->shape[axis];
    }
    if (!context->fault.kind && pass.from.data != out->data)
        convert(context, &pass.from, out->dtype, out->data);
}

static void reduce_sum(Context *context, const Tensor *operands, const Options *options) {
    reduce(context, operands, options, SUM);
}
static void reduce_max(Context *context, const Tensor *operands, const Options *options) {
    reduce(context, operands, options, MAXIMUM);
}
static void reduce_min(Context *context, const Tensor *operands, const Options *options) {
    reduce(context, operands, options, MINIMUM);
}

static void reduce_mean(Context *context, const Tensor *operands, const Options *options) {
    reduce(context, operands, options, SUM);
    const int64_t size = operands[1].size;
    const float terms = (float)(operands[0].size / max(size, 1));
    float *out = (float *)operands[1].data;
    for (int64_t i = 0; i < size; i++) out[i] /= terms;
}
