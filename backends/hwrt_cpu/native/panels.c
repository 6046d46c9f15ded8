#include "panels.h"

#include <string.h>

static const uint32_t BIAS_OF_A_QUAD = 0x01010101u * WEIGHT_BIAS;

static void copy_quad(void *to, const void *from) {
    uint32_t quad;
    memcpy(&quad, from, sizeof quad);
    quad ^= BIAS_OF_A_QUAD;
    memcpy(to, &quad, sizeof quad);
}

void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain) {
    if (dtype == Q8_0) {
        PanelBlock *to = (PanelBlock *)panel + column / BLOCK;
        const PlainBlock *from = (const PlainBlock *)plain;
        for (int64_t b = 0; b < count / BLOCK; b++) {
            to[b].scales[lane] = from[b].scale;
            for (int q = 0; q < BLOCK / QUAD; q++)
                copy_quad(to[b].values[q][lane], from[b].values + q * QUAD);
        }
    } else if (dtype == F32) {
        for (int64_t i = 0; i < count; i++)
            memcpy(panel + 4 * ((column + i) * LANES + lane), plain + 4 * i, 4);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(panel + 2 * ((column + i) * LANES + lane), plain + 2 * i, 2);
    }
}

void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain) {
    if (dtype == Q8_0) {
        const PanelBlock *from = (const PanelBlock *)panel + column / BLOCK;
        PlainBlock *to = (PlainBlock *)plain;
        for (int64_t b = 0; b < count / BLOCK; b++) {
            to[b].scale = from[b].scales[lane];
            for (int q = 0; q < BLOCK / QUAD; q++)
                copy_quad(to[b].values + q * QUAD, from[b].values[q][lane]);
        }
    } else if (dtype == F32) {
        for (int64_t i = 0; i < count; i++)
            memcpy(plain + 4 * i, panel + 4 * ((column + i) * LANES + lane), 4);
    } else {
        for (int64_t i = 0; i < count; i++)
            memcpy(plain + 2 * i, panel + 2 * ((column + i) * LANES + lane), 2);
    }
}
