// Embedding. The table may be packed, since a tied output head multiplies by the same matrix.
#include "convert.h"

typedef struct {
    const int64_t *indices;
    const Tensor *table;
    float *out;
} Lookup;

static void lookup_task(void *context, int64_t begin, int64_t end, int thread) {
    const Lookup *job = context;
    const int64_t width = job->table->shape[1];
    for (int64_t i = begin; i < end; i++)
        read_floats(job->table, job->indices[i] * width, width, job->out + i * width);
}

static void embedding(Context *context, const Tensor *operands, double unused) {
    Lookup job = {as_integers(context, &operands[0]), &operands[1], (float *)operands[2].data};
    if (!job.indices) return;
    for (int64_t i = 0; i < operands[0].size; i++)
        if (!in_range(context, job.indices[i], job.table->shape[0])) return;
    parallel_for(context->pool, operands[0].size, grain_for(job.table->shape[1]), lookup_task, &job);
}
