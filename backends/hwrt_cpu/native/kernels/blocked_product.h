// A stack of float products whose B is not in panels, as in MatMul and Conv2d.
//
// An item is a band of rows by a block of columns. It gathers B into panels that stay in the second-level
// cache, and streams them past each tile of A's rows, which stays in the first.
#pragma once

#include "epilogue.h"
#include "float_product.h"

enum { BLOCK_DEPTH = 256, BLOCK_COLUMNS = 256, NARROWEST_BLOCK = 64, SHORTEST_BAND = 48 };

// Rows [k, k + depth) and columns [column, column + columns) of one matrix's B.
typedef struct {
    int64_t matrix, k, depth, column, columns;
    float *panels;  // [panel][depth][16], with zeros after the last column
} Block;

typedef struct {
    const float *a;
    const float *bias;  // NULL, or one value for each row
} Left;

typedef struct {
    const void *source;
    Left (*left)(const void *source, int64_t matrix);
    void (*gather)(const void *source, const Block *block);
    float *out;
    int64_t matrices, rows, depth, columns;
    const Epilogue *epilogue;  // NULL, or what follows the bias

    int64_t band, bands, width, blocks;
    float *panels;  // for each thread
} BlockedProduct;

// Puts a row of B, counted from the block's first, into its panels.
static inline void place_row(const Block *block, int64_t k, const float *row) {
    float *to = block->panels + k * LANES;
    const int64_t columns = block->columns, step = block->depth * LANES;
    for (int64_t n = 0; n < columns; n += LANES, to += step)
        vf_store(to, vf_load_part(row + n, columns - n, 0));
}

static int64_t panel_floats(const BlockedProduct *job) { return min(job->depth, BLOCK_DEPTH) * job->width; }

static void multiply_tile(const BlockedProduct *job, const Block *block, Left left, int64_t row,
                          int64_t rows) {
    const int64_t whole = block->columns / LANES, rest = block->columns % LANES;
    float *c = job->out + (block->matrix * job->rows + row) * job->columns + block->column;
    for (int64_t r = 0; left.bias && !block->k && r < rows; r++)
        for (int64_t n = 0; n < block->columns; n += LANES)
            vf_store_part(c + r * job->columns + n, block->columns - n, vf_splat(left.bias[row + r]));
    FloatProduct product = {
        .a = left.a + row * job->depth + block->k,
        .a_stride = job->depth,
        .b = (const char *)block->panels,
        .dtype = F32,
        .b_step = sizeof(vf),
        .b_panel = block->depth * (int64_t)sizeof(vf),
        .depth = block->depth,
        .c = c,
        .c_stride = job->columns,
        .accumulate = block->k || left.bias,
    };
    float_product(&product, rows, whole);
    if (!rest) return;

    float edge[FLOAT_TILE_ROWS][LANES];
    c += whole * LANES;
    for (int64_t r = 0; product.accumulate && r < rows; r++)
        vf_store(edge[r], vf_load_part(c + r * job->columns, rest, 0));
    product.b += whole * product.b_panel, product.c = edge[0], product.c_stride = LANES;
    float_product(&product, rows, 1);
    for (int64_t r = 0; r < rows; r++) vf_store_part(c + r * job->columns, rest, vf_load(edge[r]));
}

static void blocked_product_task(void *context, int64_t begin, int64_t end, int thread) {
    const BlockedProduct *job = context;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item / job->blocks % job->bands * job->band,
                      last = min(first + job->band, job->rows);
        Block block = {item / job->blocks / job->bands, .column = item % job->blocks * job->width,
                       .panels = job->panels + thread * panel_floats(job)};
        block.columns = min(job->width, job->columns - block.column);
        const Left left = job->left(job->source, block.matrix);
        for (; block.k < job->depth || block.k == 0; block.k += BLOCK_DEPTH) {
            block.depth = min(BLOCK_DEPTH, job->depth - block.k);
            job->gather(job->source, &block);
            for (int64_t row = first; row < last; row += FLOAT_TILE_ROWS)
                multiply_tile(job, &block, left, row, min(FLOAT_TILE_ROWS, last - row));
        }
        const int64_t at = (block.matrix * job->rows + first) * job->columns + block.column;
        if (job->epilogue)
            finish_sums(job->epilogue, (Sums){job->out + at, job->columns, last - first, block.columns, at,
                                              job->columns, .bias = BIASED});
    }
}

// Where threads would lack items, it cuts columns before rows, since each band gathers B anew.
static void cut_items(BlockedProduct *job, int threads) {
    const int64_t wanted = threads == 1 ? 1 : ceil_div(4 * threads, job->matrices);
    const int64_t blocks =
        max(ceil_div(job->columns, BLOCK_COLUMNS), min(wanted, job->columns / NARROWEST_BLOCK));
    job->width = round_up(ceil_div(job->columns, blocks), LANES);
    job->blocks = ceil_div(job->columns, job->width);
    const int64_t shared = job->matrices * job->blocks;
    const int64_t bands =
        shared % threads == 0 || shared >= 4 * threads ? 1 : min(threads, ceil_div(job->rows, SHORTEST_BAND));
    job->band = round_up(ceil_div(job->rows, bands), FLOAT_TILE_ROWS);
    job->bands = ceil_div(job->rows, job->band);
}

// The output must not be empty.
static void blocked_product(Context *context, BlockedProduct job) {
    const int threads = pool_threads(context->pool);
    cut_items(&job, threads);
    job.panels = temporary(context, 4 * panel_floats(&job) * threads);
    if (context->fault.kind) return;
    parallel_for(context->pool, job.matrices * job.bands * job.blocks,
                 grain_for(job.band * job.width / LANES * job.depth), blocked_product_task, &job);
}
