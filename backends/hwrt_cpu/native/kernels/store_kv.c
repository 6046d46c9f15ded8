// StoreKv.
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
            const int64_t from = row * cache->heads + head;
            char *key, *value;
            locate(cache, row, head, cache->positions[row], &key, &value);
            scatter_floats(cache->dtype, key, cache->page_size, job->k + from * cache->head_dim,
                           cache->head_dim);
            write_floats(cache->dtype, value, job->v + from * cache->value_dim, cache->value_dim);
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
