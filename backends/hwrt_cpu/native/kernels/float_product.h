// The inner loop of every float product: rows of A against panels of B, each 16 columns wide.
//
// An output is one chain of multiply-adds in the order of the depth, whatever the tile that it falls
// in, so its bits do not depend on the other rows.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

enum { FLOAT_TILE_ROWS = 6, PREFETCH_BYTES = 512 };

// Panels that a later product will read: `bytes` of each from `offset` on, with `apart` bytes between them.
typedef struct {
    const char *at;
    int64_t offset, bytes, apart;
} Upcoming;

// Hears how many rows are complete, after some of the tiles. It may not hear of the last rows.
typedef struct Progress {
    void (*report)(struct Progress *self, int64_t rows);
} Progress;

typedef struct {
    const float *a;
    int64_t a_stride;  // floats from one row to the next
    const char *b;
    DType dtype;
    int64_t b_step, b_panel;  // bytes from one depth to the next, and from one panel to the next
    int64_t depth;
    float *c;
    int64_t c_stride;
    bool accumulate;     // add the product to C, rather than store it
    const char *next;    // the B of the next product, to prefetch meanwhile, or NULL if B goes on
    Upcoming upcoming;   // if it is given, each tile of rows prefetches a share of this instead
    Progress *progress;  // or NULL
} FloatProduct;

// A tile prefetches for each of its panels, `step` bytes further at each depth.
typedef struct {
    const char *at;
    int64_t offset, apart, step, by_tile;
} Lookahead;

INLINE void float_tile(const FloatProduct *p, const Lookahead *look, int64_t row, int64_t panel,
                       const DType dtype, const int rows, const int panels) {
    const float *a = p->a + row * p->a_stride;
    const char *b = p->b + panel * p->b_panel;
    uintptr_t ahead = (uintptr_t)look->at +
                      (uintptr_t)(look->offset + panel * look->apart + row / FLOAT_TILE_ROWS * look->by_tile);
    vf sum[FLOAT_TILE_ROWS][STREAMS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);

    for (int64_t k = 0; k < p->depth; k++, b += p->b_step, ahead += (uintptr_t)look->step) {
        __asm__("" : "+r"(b), "+r"(ahead));  // Else each panel gets two pointers of its own, which spill.
        vf weights[STREAMS];
        UNROLL for (int n = 0; n < panels; n++) {
            prefetch((const void *)ahead, n * look->apart);
            weights[n] = vf_load_as(dtype, b + n * p->b_panel);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            const vf x = vf_splat(a[r * p->a_stride + k]);
            UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_fma(x, weights[n], sum[r][n]);
        }
    }

    float *const c = p->c + row * p->c_stride + panel * LANES;
    const int64_t c_stride = p->c_stride;
    const bool accumulate = p->accumulate;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) {
            float *to = c + r * c_stride + n * LANES;
            vf_store(to, accumulate ? vf_add(vf_load(to), sum[r][n]) : sum[r][n]);
        }
}

INLINE void float_tiles(const FloatProduct *p, const Lookahead *look, int64_t rows, int64_t panel,
                        int64_t end, const DType dtype, const int panels) {
    Progress *const progress = panel + panels == end ? p->progress : NULL;
    int64_t row = 0;
    for (; row + FLOAT_TILE_ROWS <= rows; row += FLOAT_TILE_ROWS) {
        float_tile(p, look, row, panel, dtype, FLOAT_TILE_ROWS, panels);
        if (progress) progress->report(progress, row + FLOAT_TILE_ROWS);
    }
    UNROLL for (int rest = 1; rest < FLOAT_TILE_ROWS; rest++)
        if (rows - row == rest) float_tile(p, look, row, panel, dtype, rest, panels);
}

INLINE void float_panels(const FloatProduct *p, const Lookahead *look, int64_t rows, int64_t panels,
                         const DType dtype) {
    int64_t panel = 0;
    if (PANELS_AT_ONCE > 1 && dtype == F32)
        for (; panel + STREAMS <= panels; panel += STREAMS) float_tiles(p, look, rows, panel, panels, dtype, STREAMS);
    else
        for (; rows == 1 && panel + STREAMS <= panels; panel += STREAMS)
            float_tile(p, look, 0, panel, dtype, 1, STREAMS);
    // With few rows, one panel has too few sums to hide the latency of a multiply-add.
    UNROLL for (int few = 1; few <= FLOAT_TILE_ROWS / 2; few++)
        for (; PANELS_AT_ONCE == 1 && rows == few && panel + 2 <= panels; panel += 2)
            float_tile(p, look, 0, panel, dtype, few, 2);
    if (PANELS_AT_ONCE > 1)
        for (; panel + PANELS_AT_ONCE <= panels; panel += PANELS_AT_ONCE)
            float_tiles(p, look, rows, panel, panels, dtype, PANELS_AT_ONCE);
    for (; panel < panels; panel++) float_tiles(p, look, rows, panel, panels, dtype, 1);
}

// Memory keeps pace with the product only if it is asked evenly, all through the tiles.
static inline Lookahead lookahead_of(const FloatProduct *p, int64_t rows) {
    const int64_t lead = rows == 1 ? float_row_lead() : PREFETCH_BYTES;
    if (!p->upcoming.at)
        return (Lookahead){p->next ? p->next : p->b, p->next ? 0 : lead, p->b_panel, p->b_step};
    const int64_t step = ceil_div(p->upcoming.bytes, max(1, ceil_div(rows, FLOAT_TILE_ROWS) * p->depth));
    return (Lookahead){p->upcoming.at, p->upcoming.offset, p->upcoming.apart, step, step * p->depth};
}

// Writes `rows` rows of `16 * panels` columns.
static void float_product(const FloatProduct *p, int64_t rows, int64_t panels) {
    const Lookahead look = lookahead_of(p, rows);
    if (p->dtype == F32)
        float_panels(p, &look, rows, panels, F32);
    else if (p->dtype == F16)
        float_panels(p, &look, rows, panels, F16);
    else
        float_panels(p, &look, rows, panels, BF16);
}
