// The KV cache that `hwrt.bricks.paged_attention` lays out, and what the kernels that attend over it share.
#pragma once

#include "prelude.cuh"

enum { KEYS, VALUES, POSITIONS, SEQUENCES, TABLE, REST };  // operands

struct Cache {
    Tensor keys, values, positions, sequences, table;
    int heads, head_dim, page_size, value_dim;
};

DEVICE Cache open_cache(const Step &step) {
    const i64 *shape = step.operands[KEYS].shape;
    return {operand(step, KEYS),
            operand(step, VALUES),
            operand(step, POSITIONS),
            operand(step, SEQUENCES),
            operand(step, TABLE),
            (int)shape[1],
            (int)shape[2],
            (int)shape[3],
            (int)step.operands[VALUES].shape[3]};
}

// A row's position and where its line of the page table starts, or false if either is out of range.
DEVICE bool find_row(const Step &step, const Cache &cache, i64 row, int &position, i64 &line) {
    const i64 sequence = load_integer(cache.sequences, row), at = load_integer(cache.positions, row);
    position = (int)at, line = sequence * cache.table.shape[1];
    return in_range(step, sequence, cache.table.rows) &&
           in_range(step, at, cache.table.shape[1] * cache.page_size);
}

// How many slots of any head come before one head's part of the page that holds `position`, or -1.
DEVICE i64 find_page(const Step &step, const Cache &cache, i64 line, int position, int head) {
    const i64 page = load_integer(cache.table, line + position / cache.page_size);
    return in_range(step, page, cache.keys.rows) ? (page * cache.heads + head) * cache.page_size : -1;
}

template <int dtype>
DEVICE float load_one(const char *data, i64 at) {
    return dtype == F32 ? ((const float *)data)[at] : widen(dtype, ((const u16 *)data)[at]);
}

// Attention goes through a row's context in chunks, with an online softmax. Each of SPLITS takes every
// SPLITSth chunk from the first that the row sees. With several splits, each leaves a partial for each query
// (value_dim weighted values, the largest score, the sum of the weights) for merge_splits.
enum { Q = REST, OUT, SINKS, PARTIALS };  // operands
enum { SPLITS, WINDOW, CHUNK };           // options; the window is at most the room in a sequence
enum { SCALE, SOFTCAP };                  // parameters; a cap of 0 is none

DEVICE int first_seen(const Step &step, int position) {
    return position + 1 - min(position + 1, (int)step.options[WINDOW]);
}

DEVICE float capped(const Step &step, float score) {
    const float cap = (float)step.parameters[SOFTCAP];
    return cap ? cap * tanhf(score / cap) : score;
}

// A sink is one more score whose value is zero, so the first split starts as if it had met that already.
DEVICE bool starts_at_sinks(const Step &step, int split) {
    return split == 0 && step.operands[SINKS].dtype != ABSENT;
}
DEVICE float sink_of(const Step &step, int head) { return load(operand(step, SINKS), head); }
