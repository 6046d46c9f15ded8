// The inner loop for Q8_0 weights. Activations are rounded to int8 in the same blocks of 32, a block's
// dot product is an exact integer, and the blocks are scaled and summed in order, in any tile alike.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

enum { Q8_TILE_ROWS = 4 };

typedef struct {
    Activation values[BLOCK];
    float scale;
    int32_t correction;  // takes the weights' bias out of the dot product
} ActivationBlock;

static void quantize_block(const float *x, ActivationBlock *to) {
    const vf zero = vf_splat(0), rounder = vf_splat(ROUNDER), halves[2] = {vf_load(x), vf_load(x + LANES)};
    if (isnan(vf_sum(vf_fma(halves[0], zero, vf_mul(halves[1], zero))))) {
        *to = (ActivationBlock){.scale = NAN};  // A NaN or an infinity must show in the output.
        return;
    }
    const float largest =
        vf_largest(vf_max(vf_max(halves[0], halves[1]), vf_sub(zero, vf_min(halves[0], halves[1]))));
    const vf inverse = vf_splat(largest > 1e-36f ? 127 / largest : 0);
    vf sum = zero;
    for (int half = 0; half < 2; half++) {
        const vf rounded = vf_sub(vf_add(vf_mul(halves[half], inverse), rounder), rounder);
        vf_store_activations(to->values + half * LANES, rounded);
        sum = vf_add(sum, rounded);
    }
    to->scale = largest / 127;
    to->correction = -WEIGHT_BIAS * (int32_t)vf_sum(sum);
}

typedef struct {
    const ActivationBlock *a;  // [row][block]
    const PanelBlock *b;       // [panel][block]
    int64_t blocks;
    float *c;
    int64_t c_stride;
} Q8Product;

INLINE void q8_tile(const Q8Product *p, int64_t row, int64_t panel, const int rows, const int panels) {
    const int64_t blocks = p->blocks;
    const ActivationBlock *a = p->a + row * blocks;
    const PanelBlock *b = p->b + panel * blocks;
    vf sum[Q8_TILE_ROWS][STREAMS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);

    for (int64_t block = 0; block < blocks; block++, a++, b++) {
        // Each panel is a stream, which goes on in the panel that the next tile has in its place.
        const int64_t ahead = (block + 1 < blocks ? 1 : 1 + (panels - 1) * blocks) * (int64_t)sizeof *b;
        vi dot[Q8_TILE_ROWS][STREAMS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int n = 0; n < panels; n++) dot[r][n] = vi_splat(a[r * blocks].correction);
        UNROLL for (int quad = 0; quad < BLOCK / QUAD; quad++)
            UNROLL for (int n = 0; n < panels; n++) {
                prefetch(b[n * blocks].values[quad], ahead);
                const vq weights = vq_load(&b[n * blocks].values[quad][0][0]);
                UNROLL for (int r = 0; r < rows; r++) dot[r][n] = vi_dot(dot[r][n], weights, a[r * blocks].values + quad * QUAD);
            }
        UNROLL for (int n = 0; n < panels; n++) {
            prefetch(b[n * blocks].scales, ahead);
            const vf scales = vf_load_f16(b[n * blocks].scales);
            UNROLL for (int r = 0; r < rows; r++)
                sum[r][n] = vf_fma(vi_to_floats(dot[r][n]), vf_mul(scales, vf_splat(a[r * blocks].scale)), sum[r][n]);
        }
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) vf_store(p->c + (row + r) * p->c_stride + (panel + n) * LANES, sum[r][n]);
}

INLINE void q8_tiles(const Q8Product *p, int64_t rows, int64_t panel, const int panels) {
    int64_t row = 0;
    for (; row + Q8_TILE_ROWS <= rows; row += Q8_TILE_ROWS) q8_tile(p, row, panel, Q8_TILE_ROWS, panels);
    UNROLL for (int rest = 1; rest < Q8_TILE_ROWS; rest++)
        if (rows - row == rest) q8_tile(p, row, panel, rest, panels);
}

// Writes `rows` rows of `16 * panels` columns.
static void q8_product(const Q8Product *p, int64_t rows, int64_t panels) {
    int64_t panel = 0;
    for (; rows == 1 && panel + STREAMS <= panels; panel += STREAMS) q8_tile(p, 0, panel, 1, STREAMS);
    for (; rows == 1 && panel + 2 <= panels; panel += 2) q8_tile(p, 0, panel, 1, 2);
    if (PANELS_AT_ONCE > 1)
        for (; panel + PANELS_AT_ONCE <= panels; panel += PANELS_AT_ONCE) q8_tiles(p, rows, panel, PANELS_AT_ONCE);
    for (; panel < panels; panel++) q8_tiles(p, rows, panel, 1);
}
