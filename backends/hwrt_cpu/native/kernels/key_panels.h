// Rows of one head as the panels that queries are multiplied by.
#pragma once

#include "float_product.h"
#include "transpose.h"

// `count` rows that are `pitch` floats apart become [panel][dim][16], times `scale`.
static void load_key_panels(const float *from, int64_t pitch, int64_t count, int64_t dim, float scale,
                            float *to) {
    for (int64_t key = 0; key < count; key += LANES) {
        float *panel = to + key * dim;
        if (count - key < LANES) memset(panel, 0, (size_t)dim * sizeof(vf));
        transpose(from + key * pitch, pitch, panel, LANES, min(LANES, count - key), dim);
        for (int64_t i = 0; i < dim * LANES; i += LANES)
            vf_store(panel + i, vf_mul(vf_load(panel + i), vf_splat(scale)));
    }
}

// The product of rows of `dim` values with such panels.
static FloatProduct against_panels(const float *rows, int64_t pitch, const float *panels, int64_t dim,
                                   float *out, int64_t out_pitch) {
    return (FloatProduct){.a = rows,
                          .a_stride = pitch,
                          .b = (const char *)panels,
                          .dtype = F32,
                          .b_step = sizeof(vf),
                          .b_panel = dim * (int64_t)sizeof(vf),
                          .depth = dim,
                          .c = out,
                          .c_stride = out_pitch};
}
