// The inner loop of every product of 8-bit integers: rows of activations against a strip of panels.
//
// The sums are exact on every instruction set. Where the multiply saturates, a vector of weights that could
// make it do so is split in two, each with one weight of every pair. Weights of 7 bits never need that.
#pragma once

#include "projection.h"

enum {
    QUAD_BYTES = QUAD * LANES,  // one quad of each row of a panel
    BYTE_TILE_ROWS = PANELS_AT_ONCE > 1 || !MAY_SATURATE ? 6 : 4,
    BYTE_TILE_PANELS = PANELS_AT_ONCE > 1 ? STREAMS : 1,
};

// The second half of a vector that was split, and where its activations are in a row.
typedef struct {
    int8_t weights[QUAD_BYTES];
    int64_t at;
} SplitQuad;

// Up to four panels of signed weights, in whole quads.
typedef struct {
    const char *panels[STREAMS];
    const SplitQuad *splits[STREAMS];
    int64_t split_counts[STREAMS];
    int64_t columns, quads;
} ByteStrip;

// The room that `byte_panel` needs, and that `byte_strip` needs for each panel.
static inline int64_t panel_room(int64_t depth) { return ceil_div(depth, QUAD) * QUAD_BYTES; }
static inline int64_t split_room(int64_t depth) {
    return MAY_SATURATE ? round_up(ceil_div(depth, QUAD) * (int64_t)sizeof(SplitQuad), ALIGNMENT) : 0;
}

// The panel for `rows` rows of `depth` bytes from row `first` on, with zeros up to its last quad and lane. It
// is in place, or else gathered into `spare`. In a packed weight, it must start where a panel does.
static const char *byte_panel(const Tensor *weight, int64_t depth, int64_t first, int64_t rows, char *spare) {
    const char *from = weight->data + first * depth;
    const int64_t whole = depth / QUAD * QUAD, rest = depth - whole;
    const bool is_packed = weight->packed && rows >= LANES;
    if (is_packed && !rest) return from;
    if (rows < LANES)
        memset(spare, 0, (size_t)panel_room(depth));
    else if (rest)
        memset(spare + whole * LANES, 0, QUAD_BYTES);
    if (is_packed) memcpy(spare, from, (size_t)(whole * LANES));
    for (int lane = 0; lane < min(rows, LANES); lane++) {
        if (!is_packed) pack_row(weight->dtype, spare, lane, 0, whole, from + lane * depth);
        for (int64_t at = whole; at < depth; at++)
            spare[whole * LANES + lane * QUAD + at - whole] =
                is_packed ? from[at * LANES + lane]
                          : (char)(from[lane * depth + at] ^ (weight->dtype == U8) << 7);
    }
    return spare;
}

// Splits the vectors of a panel that could saturate. If there are any, the panel moves to `spare`.
static void split_panel(ByteStrip *strip, int panel, char *spare, SplitQuad *splits) {
    const char *from = strip->panels[panel];
    const int64_t quads = strip->quads;
    int64_t count = 0, quad = 0;
    while (quad < quads && !vi_has_large_pairs(vi_load(from + quad * QUAD_BYTES))) quad++;
    if (quad == quads) return;
    if (from != spare) memcpy(spare, from, (size_t)(quad * QUAD_BYTES));
    for (; quad < quads; quad++) {  // It has no branch, as half of the vectors may be split.
        const vi w = vi_load(from + quad * QUAD_BYTES);
        const bool is_split = vi_has_large_pairs(w);
        vi_store(spare + quad * QUAD_BYTES, vi_and(w, vi_splat(is_split ? 0x00FF00FF : -1)));
        vi_store(splits[count].weights, vi_and(w, vi_splat(~0x00FF00FF)));
        splits[count].at = quad * QUAD, count += is_split;
    }
    strip->panels[panel] = spare, strip->splits[panel] = splits, strip->split_counts[panel] = count;
}

// The strip for `columns` rows of the weight from row `first` on.
static ByteStrip byte_strip(const Tensor *weight, int64_t depth, int64_t first, int64_t columns,
                            char *spare) {
    ByteStrip strip = {.columns = columns, .quads = ceil_div(depth, QUAD)};
    for (int panel = 0; panel * LANES < columns; panel++, spare += panel_room(depth) + split_room(depth)) {
        strip.panels[panel] =
            byte_panel(weight, depth, first + panel * LANES, columns - panel * LANES, spare);
        if (MAY_SATURATE) split_panel(&strip, panel, spare, (SplitQuad *)(spare + panel_room(depth)));
    }
    return strip;
}

// `c = starts + a @ strip`, as int32. With scales, it is that times a scale plus a bias, as floats.
typedef struct {
    const uint8_t *a;  // of BYTE_DTYPE
    int64_t a_stride;
    const ByteStrip *strip;
    const int32_t *starts;
    int64_t starts_stride;  // 0 if all rows start alike
    const float *scales, *biases;
    float *c;
    int64_t c_stride;
    const char *upcoming;  // what the tiles prefetch between them, `upcoming_step` bytes for each quad
    int64_t upcoming_step;
} ByteProduct;

INLINE void byte_tile(ByteProduct *p, int64_t row, int panel, const int rows, const int panels) {
    const ByteStrip *strip = p->strip;
    const uint8_t *a = p->a + row * p->a_stride;
    const int64_t stride = p->a_stride, depth = strip->quads * QUAD, step = p->upcoming_step;
    const char *b[STREAMS];
    uintptr_t ahead = (uintptr_t)p->upcoming;
    vi sum[BYTE_TILE_ROWS][STREAMS];
    UNROLL for (int n = 0; n < panels; n++) {
        b[n] = strip->panels[panel + n];
        UNROLL for (int r = 0; r < rows; r++)
            sum[r][n] = vi_load(p->starts + (row + r) * p->starts_stride + (panel + n) * LANES);
    }
    const uint8_t *x = a;
    for (int64_t at = 0; at < depth * LANES; at += QUAD_BYTES, x += QUAD, ahead += (uintptr_t)step) {
        __asm__("" : "+r"(x), "+r"(at));  // Else each row and each panel gets a pointer of its own, which spill.
        prefetch_for_row((const void *)ahead, 0);
        vi weights[STREAMS];
        UNROLL for (int n = 0; n < panels; n++) weights[n] = vi_load(b[n] + at);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vi_dot_bytes(sum[r][n], weights[n], x + r * stride);
    }
    p->upcoming = (const char *)ahead;
    UNROLL for (int n = 0; n < panels * MAY_SATURATE; n++)
        for (int64_t i = 0; i < strip->split_counts[panel + n]; i++) {
            const SplitQuad *split = &strip->splits[panel + n][i];
            const vi weights = vi_load(split->weights);
            UNROLL for (int r = 0; r < rows; r++) sum[r][n] = vi_dot_bytes(sum[r][n], weights, a + split->at + r * stride);
        }

    float *const c = p->c + row * p->c_stride + panel * LANES;
    const int64_t c_stride = p->c_stride;
    if (!p->scales) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int n = 0; n < panels; n++) vi_store(c + r * c_stride + n * LANES, sum[r][n]);
        return;
    }
    UNROLL for (int n = 0; n < panels; n++) {
        const vf scale = vf_load(p->scales + (panel + n) * LANES), bias = vf_load(p->biases + (panel + n) * LANES);
        UNROLL for (int r = 0; r < rows; r++)
            vf_store(c + r * c_stride + n * LANES, vf_add(vf_mul(vi_to_floats(sum[r][n]), scale), bias));
    }
}

INLINE void byte_tiles(ByteProduct *p, int64_t rows, int panel, const int panels) {
    int64_t row = 0;
    for (; row + BYTE_TILE_ROWS <= rows; row += BYTE_TILE_ROWS) byte_tile(p, row, panel, BYTE_TILE_ROWS, panels);
    UNROLL for (int rest = 1; rest < BYTE_TILE_ROWS; rest++)
        if (rows - row == rest) byte_tile(p, row, panel, rest, panels);
}

// Writes `rows` rows of whole panels.
static void byte_product(ByteProduct *product, int64_t rows) {
    ByteProduct p = *product;  // The stores of the tiles cannot change a copy.
    const int panels = (int)ceil_div(p.strip->columns, LANES);
    int panel = 0;
    if (BYTE_TILE_PANELS > 1 && panels == BYTE_TILE_PANELS) byte_tiles(&p, rows, 0, BYTE_TILE_PANELS), panel = panels;
    if (BYTE_TILE_PANELS == 1 && !MAY_SATURATE && rows == 1 && panels == STREAMS)  // One sum would wait for itself.
        byte_tile(&p, 0, 0, 1, STREAMS), panel = panels;
    for (; PANELS_AT_ONCE > 1 && panel + 2 <= panels; panel += 2) byte_tiles(&p, rows, panel, 2);
    for (; panel < panels; panel++) byte_tiles(&p, rows, panel, 1);
    product->upcoming = p.upcoming;
}

// Spreads the prefetch of `bytes` at `next` over the tiles of `rows` rows. They ask for a line at a time.
static inline void spread_prefetch(ByteProduct *p, int64_t rows, const char *next, int64_t bytes) {
    const int64_t tiles = ceil_div(rows, BYTE_TILE_ROWS) * ceil_div(p->strip->columns, BYTE_TILE_PANELS * LANES);
    p->upcoming = next, p->upcoming_step = min(ALIGNMENT, ceil_div(bytes, max(1, tiles * p->strip->quads)));
}

// The sum of each of a strip's rows of weights.
static void sum_weights(const ByteStrip *strip, int32_t *sums) {
    static const uint8_t ones[QUAD] = {1, 1, 1, 1};
    const int panels = (int)ceil_div(strip->columns, LANES);
    const char *b[STREAMS];
    vi sum[STREAMS];
    UNROLL for (int n = 0; n < STREAMS; n++) b[n] = strip->panels[n < panels ? n : 0], sum[n] = vi_splat(0);
    for (int64_t at = 0; at < strip->quads * QUAD_BYTES; at += QUAD_BYTES)
        UNROLL for (int n = 0; n < STREAMS; n++) sum[n] = vi_dot_bytes(sum[n], vi_load(b[n] + at), ones);
    UNROLL for (int n = 0; n < STREAMS; n++) {
        for (int64_t i = 0; MAY_SATURATE && i < strip->split_counts[n]; i++)
            sum[n] = vi_dot_bytes(sum[n], vi_load(strip->splits[n][i].weights), ones);
        vi_store(sums + n * LANES, sum[n]);
    }
}
