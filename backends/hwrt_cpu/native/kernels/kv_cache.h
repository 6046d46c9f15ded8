// The paged KV cache, as `hwrt.bricks.paged_attention` lays it out.
#pragma once

#include "convert.h"

typedef struct {
    char *keys;    // [page][head][head_dim][page_size]
    char *values;  // [page][head][page_size][value_dim]
    DType dtype;
    int64_t pages, heads, head_dim, page_size, value_dim;
    int64_t rows, table_width;
    const int64_t *positions, *sequences, *table;
} Cache;

// Reads the operands (keys, values, positions, sequences, page table), and checks that every row has
// an entry in the table. The entries themselves are for the caller to check.
static bool open_cache(Context *context, const Tensor *operands, Cache *cache) {
    const Tensor *keys = &operands[0], *table = &operands[4];
    *cache = (Cache){
        keys->data,
        operands[1].data,
        keys->dtype,
        keys->shape[0],
        keys->shape[1],
        keys->shape[2],
        keys->shape[3],
        operands[1].shape[3],
        operands[2].size,
        table->shape[1],
        as_integers(context, &operands[2]),
        as_integers(context, &operands[3]),
        as_integers(context, table),
    };
    if (context->fault.kind) return false;
    for (int64_t row = 0; row < cache->rows; row++)
        if (!in_range(context, cache->sequences[row], table->shape[0]) ||
            !in_range(context, cache->positions[row], cache->table_width * cache->page_size))
            return false;
    return true;
}

// The page that holds `position` of a row's sequence.
static inline int64_t page_of(const Cache *cache, int64_t row, int64_t position) {
    return cache->table[cache->sequences[row] * cache->table_width + position / cache->page_size];
}

// Where one head's key and value for that position start.
static inline void locate(const Cache *cache, int64_t row, int64_t head, int64_t position, char **key,
                          char **value) {
    const int64_t start = (page_of(cache, row, position) * cache->heads + head) * cache->page_size;
    const int64_t slot = position % cache->page_size;
    *key = cache->keys + bytes_of(cache->dtype, start * cache->head_dim + slot);
    *value = cache->values + bytes_of(cache->dtype, (start + slot) * cache->value_dim);
}
