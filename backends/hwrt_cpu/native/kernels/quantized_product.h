// The inner loop for weights in a block format. A group's dot product is an exact integer, and the groups are
// scaled and summed in order, in any tile alike.
//
// For a few rows a tile takes the weights apart in registers, as they arrive from memory. For many, a run of
// blocks is taken apart once, into the first-level cache, and every tile reads it there.
#pragma once

#include "../kernel.h"
#include "activation_blocks.h"

enum {
    QUANTIZED_TILE_ROWS = 4,
    SPREAD_BLOCKS = 16 / PANELS_AT_ONCE,  // in a run
    SPREAD_TILES = 3,                     // the fewest that repay it
    CACHE_LINE = 64,
};

typedef struct {
    const ActivationBlock *const *a;  // each row's blocks
    const char *b;                    // panels
    DType dtype;
    int64_t blocks;  // in a row
    float *c;
    int64_t c_stride;
} QuantizedProduct;

typedef struct {
    union {
        vq wide[QUADS];
        vi small[QUADS];
    };
    Factors factors;
} SpreadBlock;

// A tile's shape and its source of weights. All are constants where a tile is compiled.
typedef struct {
    DType dtype;
    int rows, panels;
    bool spread;
} TileKind;

// Where one block of a tile's weights is: `spread`, or else a block of a record in panels `stride` apart.
typedef struct {
    const SpreadBlock *spread;
    const char *record;
    int block;
    int64_t stride;
    const char *wanted;  // the bytes to prefetch meanwhile, in panels as far apart
} BlockSource;

// The bytes of a panel for each block.
INLINE int64_t block_bytes(DType dtype) {
    return bytes_of(dtype, LANES * LONG_RECORD) / (LONG_RECORD / BLOCK);
}

INLINE BlockSource source_of(DType dtype, const QuantizedProduct *p, int64_t panel, int64_t block) {
    const uint64_t in_record = (uint64_t)record_size(dtype) / BLOCK, within = (uint64_t)block % in_record;
    return (BlockSource){.record = p->b + (panel * p->blocks + block - (int64_t)within) * block_bytes(dtype),
                         .block = (int)within,
                         .stride = p->blocks * block_bytes(dtype)};
}

// Prefetches go among the quads, since a burst is more than the processor can have in flight.
INLINE void prefetch_share(TileKind kind, BlockSource from, int n, int quad) {
    const int lines = (int)ceil_div(block_bytes(kind.dtype), CACHE_LINE * (kind.spread ? SPREAD_TILES : 1));
    UNROLL for (int line = lines * quad / QUADS; line < lines * (quad + 1) / QUADS; line++)
        if (kind.rows == 1)
            prefetch_for_row(from.wanted, n * from.stride + line * CACHE_LINE);
        else
            prefetch(from.wanted, n * from.stride + line * CACHE_LINE);
}

INLINE void add_block(TileKind kind, vf sum[][STREAMS], const ActivationBlock *const *a, BlockSource from) {
    const DType dtype = kind.dtype;
    const int quads = QUADS / groups_of(dtype);
    const bool by_half = has_half_scales(dtype);
    vf front[QUANTIZED_TILE_ROWS][STREAMS];  // the first half's products, before the weights' scale
    UNROLL for (int group = 0; group < groups_of(dtype); group++) {
        vi dot[QUANTIZED_TILE_ROWS][STREAMS];
        UNROLL for (int r = 0; r < kind.rows; r++)
            UNROLL for (int n = 0; n < kind.panels; n++)
                dot[r][n] = vi_splat(bias_of(dtype) && !by_half ? a[r]->starts[group] : 0);

        UNROLL for (int quad = group * quads; quad < (group + 1) * quads; quad++)
            UNROLL for (int n = 0; n < kind.panels; n++) {
                const char *record = from.record + n * from.stride;
                prefetch_share(kind, from, n, quad);
                if (dtype == Q8_0) {
                    const vq w = kind.spread ? from.spread[n].wide[quad] : q8_quad(record, quad);
                    UNROLL for (int r = 0; r < kind.rows; r++)
                        dot[r][n] = vi_dot(dot[r][n], w, a[r]->values + quad * QUAD);
                } else {
                    const vi w = kind.spread ? from.spread[n].small[quad] : small_quad(dtype, record, from.block, quad);
                    UNROLL for (int r = 0; r < kind.rows; r++)
                        dot[r][n] = vi_dot_small(dot[r][n], w, a[r]->bytes + quad * QUAD);
                }
            }

        UNROLL for (int n = 0; n < kind.panels; n++) {
            Factors read;
            if (!kind.spread) read_factors(dtype, from.record + n * from.stride, from.block, &read);
            const Factors *factors = kind.spread ? &from.spread[n].factors : &read;
            UNROLL for (int r = 0; r < kind.rows; r++) {
                const vf whole = vi_to_floats(dtype == Q8_0 ? dot[r][n] : vi_widen(dot[r][n]));
                const vf scale = vf_splat(a[r]->scales[by_half ? group : 0]);
                if (!by_half)
                    sum[r][n] = vf_fma(whole, vf_mul(factors->scales[group], scale), sum[r][n]);
                else if (group == 0)
                    front[r][n] = vf_fma(whole, scale, vf_splat(a[r]->correction));
                else
                    sum[r][n] = vf_fma(vf_fma(whole, scale, front[r][n]), factors->scales[0], sum[r][n]);
                if (has_offsets(dtype)) sum[r][n] = vf_fma(factors->offset, vf_splat(a[r]->total), sum[r][n]);
            }
        }
    }
}

// The blocks [first, end) of some panels.
typedef struct {
    int64_t panel, first, end;
    const SpreadBlock *spread;
    const char *next;  // where the run after this one starts
} BlockRun;

INLINE void quantized_tile(TileKind kind, const QuantizedProduct *p, BlockRun run, int64_t row) {
    const int64_t blocks = p->blocks, bytes = block_bytes(kind.dtype);
    const int64_t short_lead = (kind.dtype == Q8_0 ? 1 : 2) * (kind.rows == 1 ? ROW_LEAD : 1);
    const int64_t lead = record_size(kind.dtype) > BLOCK ? LONG_RECORD / BLOCK : short_lead;
    float *const c = p->c + row * p->c_stride + run.panel * LANES;
    const ActivationBlock *a[QUANTIZED_TILE_ROWS];
    vf sum[QUANTIZED_TILE_ROWS][STREAMS];
    UNROLL for (int r = 0; r < kind.rows; r++) {
        a[r] = p->a[row + r] + run.first;
        UNROLL for (int n = 0; n < kind.panels; n++)
            sum[r][n] = run.first ? vf_load(c + r * p->c_stride + n * LANES) : vf_splat(0);
    }

    for (int64_t block = run.first; block < run.end; block++) {
        BlockSource from = source_of(kind.dtype, p, run.panel, block);
        if (kind.spread) {  // Each of the first tiles asks for a part of the next run.
            const int64_t tile = min(row / QUANTIZED_TILE_ROWS, SPREAD_TILES - 1);
            from.spread = run.spread + (block - run.first) * kind.panels;
            from.wanted = run.next + (tile * (run.end - run.first) + block - run.first) * (bytes / SPREAD_TILES);
        } else {  // Each panel is a stream, which goes on in the panel that the next tile has in its place.
            const int64_t skipped = block + lead < blocks ? 0 : kind.panels - 1;
            from.wanted = p->b + ((run.panel + skipped) * blocks + block + lead) * bytes;
        }
        add_block(kind, sum, a, from);
        UNROLL for (int r = 0; r < kind.rows; r++) a[r]++;
    }

    UNROLL for (int r = 0; r < kind.rows; r++)
        UNROLL for (int n = 0; n < kind.panels; n++) vf_store(c + r * p->c_stride + n * LANES, sum[r][n]);
}

INLINE void spread_run(DType dtype, const QuantizedProduct *p, BlockRun run, int panels, SpreadBlock *to) {
    for (int64_t block = run.first; block < run.end; block++)
        for (int n = 0; n < panels; n++, to++) {
            const BlockSource from = source_of(dtype, p, run.panel + n, block);
            UNROLL for (int quad = 0; quad < QUADS; quad++)
                if (dtype == Q8_0)
                    to->wide[quad] = q8_quad(from.record, quad);
                else
                    to->small[quad] = small_quad(dtype, from.record, from.block, quad);
            read_factors(dtype, from.record, from.block, &to->factors);
        }
}

// `rows` is a multiple of a tile's.
INLINE void spread_tiles(DType dtype, const QuantizedProduct *p, int64_t rows, int64_t panel, const int panels) {
    SpreadBlock spread[SPREAD_BLOCKS * PANELS_AT_ONCE];
    const int64_t length = ceil_div(p->blocks, ceil_div(p->blocks, SPREAD_BLOCKS));
    for (int64_t first = 0; first < p->blocks; first += length) {
        BlockRun run = {panel, first, min(first + length, p->blocks), spread};
        run.next = p->b + (run.end < p->blocks ? panel * p->blocks + run.end : (panel + panels) * p->blocks) * block_bytes(dtype);
        spread_run(dtype, p, run, panels, spread);
        for (int64_t row = 0; row < rows; row += QUANTIZED_TILE_ROWS)
            quantized_tile((TileKind){dtype, QUANTIZED_TILE_ROWS, panels, true}, p, run, row);
    }
}

INLINE void quantized_tiles(DType dtype, const QuantizedProduct *p, int64_t rows, int64_t panel, const int panels) {
    const BlockRun whole = {panel, 0, p->blocks};
    // There is nothing to take apart. With AVX2 a copy still pays, since its tiles fetch the next run meanwhile.
    const bool is_ready = dtype == Q8_0 && sizeof(vq) == sizeof(vi) && !HAS_PAIR_LIMIT;
    int64_t row = 0;
    if (!is_ready && p->blocks && rows >= SPREAD_TILES * QUANTIZED_TILE_ROWS) {
        row = rows - rows % QUANTIZED_TILE_ROWS;
        spread_tiles(dtype, p, row, panel, panels);
    }
    for (; row + QUANTIZED_TILE_ROWS <= rows; row += QUANTIZED_TILE_ROWS)
        quantized_tile((TileKind){dtype, QUANTIZED_TILE_ROWS, panels}, p, whole, row);
    if (rows - row >= 2) quantized_tile((TileKind){dtype, 2, panels}, p, whole, row), row += 2;
    if (row < rows) quantized_tile((TileKind){dtype, 1, panels}, p, whole, row);
}

INLINE void quantized_panels(DType dtype, const QuantizedProduct *p, int64_t rows, int64_t panels) {
    const int streams = dtype == Q8_0 ? Q8_ROW_STREAMS : STREAMS;
    int64_t panel = 0;
    for (; rows == 1 && panel + streams <= panels; panel += streams)
        quantized_tile((TileKind){dtype, 1, streams}, p, (BlockRun){panel, 0, p->blocks}, 0);
    if (PANELS_AT_ONCE > 1) {
        for (; panel + PANELS_AT_ONCE <= panels; panel += PANELS_AT_ONCE)
            quantized_tiles(dtype, p, rows, panel, PANELS_AT_ONCE);
    } else {
        for (; rows == 1 && panel + 2 <= panels; panel += 2)
            quantized_tile((TileKind){dtype, 1, 2}, p, (BlockRun){panel, 0, p->blocks}, 0);
    }
    for (; panel < panels; panel++) quantized_tiles(dtype, p, rows, panel, 1);
}

// A function for each format, which the compiler handles sooner and better than one for all.
#define PRODUCT_OF(dtype)                                                                                     \
    __attribute__((noinline)) static void product_of_##dtype(const QuantizedProduct *p, int64_t rows, int64_t panels) { \
        quantized_panels(dtype, p, rows, panels);                                                             \
    }
PRODUCT_OF(Q8_0)
PRODUCT_OF(Q4_0)
PRODUCT_OF(Q5_0)
PRODUCT_OF(Q4_K)
PRODUCT_OF(Q5_K)
PRODUCT_OF(Q6_K)

// Writes `rows` rows of `16 * panels` columns.
static void quantized_product(const QuantizedProduct *p, int64_t rows, int64_t panels) {
    switch (p->dtype) {
    case Q8_0: product_of_Q8_0(p, rows, panels); break;
    case Q4_0: product_of_Q4_0(p, rows, panels); break;
    case Q5_0: product_of_Q5_0(p, rows, panels); break;
    case Q4_K: product_of_Q4_K(p, rows, panels); break;
    case Q5_K: product_of_Q5_K(p, rows, panels); break;
    default: product_of_Q6_K(p, rows, panels);
    }
}
