// StoreKv, plain PagedAttention, and the merging of splits for all of its forms.
#include "warp_attention.cuh"

// Runs once before the stores that share these indices, so that a bad one stops all writing.
KERNEL(check_slots, 256) {
    const Cache cache = open_cache(step);
    for (i64 row = thread_index(), line; row < cache.positions.size; row += thread_count()) {
        int position;
        if (find_row(step, cache, row, position, line)) find_page(step, cache, line, position, 0);
    }
}

DEVICE void store(const Tensor &pool, i64 at, float value) {
    if (pool.dtype == F32)
        pool.floats()[at] = value;
    else
        ((u16 *)pool.data)[at] = narrow(pool.dtype, value);
}

// A thread takes one dimension of a head's key and of its value, whichever of them are that long.
KERNEL(store_kv, 256) {
    const Cache cache = open_cache(step);
    const Tensor k = operand(step, REST), v = operand(step, REST + 1);
    if (step.mailbox->fault.node) return;
    const int longer = larger(cache.head_dim, cache.value_dim), width = cache.heads * longer;
    for (i64 i = thread_index(), line; i < k.rows * width; i += thread_count()) {
        const i64 row = i / width;
        const int column = (int)(i - row * width), head = column / longer, d = column - head * longer;
        int position;
        if (!find_row(step, cache, row, position, line)) continue;
        const i64 page = find_page(step, cache, line, position, head), given = row * cache.heads + head;
        const int slot = position % cache.page_size;
        if (page < 0) continue;
        if (d < cache.head_dim)
            store(cache.keys, page * cache.head_dim + (i64)d * cache.page_size + slot,
                  load(k, given * cache.head_dim + d));
        if (d < cache.value_dim)
            store(cache.values, (page + slot) * cache.value_dim + d, load(v, given * cache.value_dim + d));
    }
}

KERNEL(attend_float32, WARPS *WARP) { attend<F32, true>(step); }
KERNEL(attend_float16, WARPS *WARP) { attend<F16, true>(step); }
KERNEL(attend_bfloat16, WARPS *WARP) { attend<BF16, true>(step); }

// A thread takes one value of the output, and reads only the splits that its row reaches.
KERNEL(merge_splits, 256) {
    const Cache cache = open_cache(step);
    const Tensor out = operand(step, OUT), partials = operand(step, PARTIALS);
    const int value_dim = cache.value_dim, splits = (int)step.options[SPLITS], stride = value_dim + 2;
    const u32 chunk = (u32)step.options[CHUNK];
    for (i64 i = thread_index(), line; i < out.size; i += thread_count()) {
        int position;
        if (!find_row(step, cache, i / out.shape[1], position, line)) continue;
        const int reached = min(splits, (int)(position / chunk - first_seen(step, position) / chunk) + 1);
        const float *partial = partials.floats() + i / value_dim * splits * stride;
        float largest = -infinity(), sum = 0, total = 0;
        for (int split = 0; split < reached; split++)
            largest = fmaxf(largest, partial[split * stride + value_dim]);
        for (int split = 0; split < reached; split++, partial += stride) {
            const float kept = expf(partial[value_dim] - largest);
            sum += partial[i % value_dim] * kept, total += partial[value_dim + 1] * kept;
        }
        out.floats()[i] = sum / total;
    }
}
