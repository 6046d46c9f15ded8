// Embedding and Take. The table may be packed, since a tied output head multiplies by the same matrix.
#include "convert.h"

// The table is seen as (outer, length, inner), and the output as (outer, count, inner).
typedef struct {
    const Tensor *table, *out;
    int64_t length, inner, count;
    const int64_t *indices;
} Lookup;

static void lookup_task(void *context, int64_t begin, int64_t end, int thread) {
    const Lookup *job = context;
    const DType dtype = job->out->dtype;
    const int64_t bytes = bytes_of(dtype, job->inner);
    for (int64_t outer = begin / job->count; outer * job->count < end; outer++) {
        const int64_t first = max(begin - outer * job->count, 0),
                      last = min(end - outer * job->count, job->count);
        const int64_t start = outer * job->length, *indices = job->indices;
        char *restrict out = job->out->data + outer * job->count * bytes;
        if (bytes == 4 && is_plain(dtype, job->table)) {
            const char *table = job->table->data + 4 * start;
#pragma GCC unroll 4
            for (int64_t i = first; i < last; i++) memcpy(out + 4 * i, table + 4 * indices[i], 4);
        } else {
            for (int64_t i = first; i < last; i++)
                read_as(dtype, job->table, (start + indices[i]) * job->inner, job->inner, out + i * bytes);
        }
    }
}

static void look_up(Context *context, Lookup job, const Tensor *given, bool from_the_end) {
    int64_t *indices = as_integers(context, given);
    if (!indices) return;
    for (int64_t i = 0; i < given->size; i++) {
        if (from_the_end && indices[i] < 0 && indices[i] >= -job.length) indices[i] += job.length;
        if (!in_range(context, indices[i], job.length)) return;
    }
    job.indices = indices, job.count = given->size;
    if (job.out->size)
        parallel_for(context->pool, job.out->size / job.inner, 2 * grain_for(job.inner + 1), lookup_task,
                     &job);
}

static void embedding(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *table = &operands[1];
    look_up(context, (Lookup){table, &operands[2], table->shape[0], table->shape[1]}, &operands[0], false);
}

// Its integers are the first axis that the indices count along, and the one after the last.
static void take(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0];
    const int first = (int)options->integers[0], end = (int)options->integers[1];
    look_up(context, (Lookup){x, &operands[2], extent(x, first, end), extent(x, end, x->rank)}, &operands[1],
            true);
}
