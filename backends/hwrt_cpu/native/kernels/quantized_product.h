// The inner loop for Q8_0 and Q4_0 weights. Activations are rounded to int8 in the same blocks of 32, a
// block's dot product is an exact integer, and the blocks are scaled and summed in order, in any tile alike.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

enum { QUANTIZED_TILE_ROWS = 4 };

typedef struct {
    union {
        Activation values[BLOCK];  // against Q8_0
        int8_t bytes[BLOCK];       // against Q4_0
    };
    float scale;
    int32_t correction;  // takes the weights' bias out of the dot product
} ActivationBlock;

// `dtype` is that of the weights.
INLINE void quantize_block(DType dtype, const float *x, ActivationBlock *to) {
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
        if (dtype == Q8_0)
            vf_store_activations(to->values + half * LANES, rounded);
        else
            vf_store_bytes(to->bytes + half * LANES, rounded);
        sum = vf_add(sum, rounded);
    }
    to->scale = largest / 127;
    to->correction = -(dtype == Q8_0 ? Q8_BIAS : Q4_BIAS) * (int32_t)vf_sum(sum);
}

static void quantize_blocks(DType dtype, const float *x, int64_t count, ActivationBlock *to) {
    for (int64_t block = 0; block < count; block++) quantize_block(dtype, x + block * BLOCK, to + block);
}

typedef struct {
    const ActivationBlock *const *a;  // each row's blocks
    const char *b;                    // [panel][block] Q8Panel or Q4Panel
    DType dtype;
    int64_t blocks;
    float *c;
    int64_t c_stride;
} QuantizedProduct;

// The dot products of one block. Panels of `b` are `blocks` apart.
INLINE void q8_dots(vi dot[][STREAMS], const ActivationBlock *const *a, const Q8Panel *b, int64_t blocks,
                    int64_t ahead, const int rows, const int panels) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) dot[r][n] = vi_splat(a[r]->correction);
    UNROLL for (int quad = 0; quad < BLOCK / QUAD; quad++)
        UNROLL for (int n = 0; n < panels; n++) {
            prefetch(b[n * blocks].values[quad], ahead);
            const vq weights = vq_load(&b[n * blocks].values[quad][0][0]);
            UNROLL for (int r = 0; r < rows; r++)
                dot[r][n] = vi_dot(dot[r][n], weights, a[r]->values + quad * QUAD);
        }
}

INLINE void q4_dots(vi dot[][STREAMS], const ActivationBlock *const *a, const Q4Panel *b, int64_t blocks,
                    int64_t ahead, const int rows, const int panels) {
    UNROLL for (int n = 0; n < panels; n++) {
        UNROLL for (int r = 0; r < rows; r++) dot[r][n] = vi_splat(0);
        UNROLL for (int quad = 0; quad < BLOCK / 2 / QUAD; quad++) {
            const uint8_t *weights = &b[n * blocks].values[quad][0][0];
            prefetch(weights, ahead);
            UNROLL for (int r = 0; r < rows; r++)
                dot[r][n] = vi_dot_nibbles(dot[r][n], weights, a[r]->bytes + quad * QUAD);
        }
        UNROLL for (int r = 0; r < rows; r++) dot[r][n] = vi_widen(dot[r][n], a[r]->correction);
    }
}

INLINE void quantized_tile(const QuantizedProduct *p, int64_t row, int64_t panel, const DType dtype,
                           const int rows, const int panels) {
    const int64_t blocks = p->blocks, bytes = bytes_of(dtype, LANES * BLOCK), lead = dtype == Q8_0 ? 1 : 2;
    const ActivationBlock *a[QUANTIZED_TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) a[r] = p->a[row + r];
    const char *b = p->b + panel * blocks * bytes;
    vf sum[QUANTIZED_TILE_ROWS][STREAMS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);

    for (int64_t block = 0; block < blocks; block++, b += bytes) {
        // Each panel is a stream, which goes on in the panel that the next tile has in its place.
        const int64_t ahead = (block + lead < blocks ? lead : lead + (panels - 1) * blocks) * bytes;
        vi dot[QUANTIZED_TILE_ROWS][STREAMS];
        if (dtype == Q8_0)
            q8_dots(dot, a, (const Q8Panel *)b, blocks, ahead, rows, panels);
        else
            q4_dots(dot, a, (const Q4Panel *)b, blocks, ahead, rows, panels);
        UNROLL for (int n = 0; n < panels; n++) {
            prefetch(b + n * blocks * bytes, ahead);
            const vf scales = vf_load_as(F16, b + n * blocks * bytes);
            UNROLL for (int r = 0; r < rows; r++)
                sum[r][n] =
                    vf_fma(vi_to_floats(dot[r][n]), vf_mul(scales, vf_splat(a[r]->scale)), sum[r][n]);
        }
        UNROLL for (int r = 0; r < rows; r++) a[r]++;
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++)
            vf_store(p->c + (row + r) * p->c_stride + (panel + n) * LANES, sum[r][n]);
}

INLINE void quantized_tiles(const QuantizedProduct *p, int64_t rows, int64_t panel, const DType dtype,
                            const int panels) {
    int64_t row = 0;
    for (; row + QUANTIZED_TILE_ROWS <= rows; row += QUANTIZED_TILE_ROWS)
        quantized_tile(p, row, panel, dtype, QUANTIZED_TILE_ROWS, panels);
    UNROLL for (int rest = 1; rest < QUANTIZED_TILE_ROWS; rest++)
        if (rows - row == rest) quantized_tile(p, row, panel, dtype, rest, panels);
}

INLINE void quantized_panels(const QuantizedProduct *p, int64_t rows, int64_t panels, const DType dtype) {
    int64_t panel = 0;
    for (; rows == 1 && panel + STREAMS <= panels; panel += STREAMS)
        quantized_tile(p, 0, panel, dtype, 1, STREAMS);
    for (; rows == 1 && panel + 2 <= panels; panel += 2) quantized_tile(p, 0, panel, dtype, 1, 2);
    if (PANELS_AT_ONCE > 1)
        for (; panel + PANELS_AT_ONCE <= panels; panel += PANELS_AT_ONCE)
            quantized_tiles(p, rows, panel, dtype, PANELS_AT_ONCE);
    for (; panel < panels; panel++) quantized_tiles(p, rows, panel, dtype, 1);
}

// Writes `rows` rows of `16 * panels` columns.
static void quantized_product(const QuantizedProduct *p, int64_t rows, int64_t panels) {
    if (p->dtype == Q8_0)
        quantized_panels(p, rows, panels, Q8_0);
    else
        quantized_panels(p, rows, panels, Q4_0);
}
