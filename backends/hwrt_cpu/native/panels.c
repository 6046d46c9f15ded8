#include "panels.h"

#include <string.h>

enum { SCALE = sizeof(uint16_t) };

// Flipping a byte's top bit adds Q8_BIAS to it, and takes it off again.
static void copy_quad(DType dtype, char *to, const char *from) {
    uint32_t quad;
    memcpy(&quad, from, sizeof quad);
    quad ^= dtype == Q8_0 ? 0x01010101u * Q8_BIAS : 0;
    memcpy(to, &quad, sizeof quad);
}

// A block is a scale and then quads. In a panel, the piece at byte `at` of a plain row is at `at * LANES`.
void pack_row(DType dtype, char *panel, int lane, int64_t column, int64_t count, const char *plain) {
    const int64_t bytes = bytes_of(dtype, count), block = bytes_of(dtype, BLOCK);
    panel += bytes_of(dtype, column) * LANES;
    if (in_blocks(dtype)) {
        for (int64_t start = 0; start < bytes; start += block) {
            memcpy(panel + start * LANES + lane * SCALE, plain + start, SCALE);
            for (int64_t at = start + SCALE; at < start + block; at += QUAD)
                copy_quad(dtype, panel + at * LANES + lane * QUAD, plain + at);
        }
    } else if (dtype == F32) {
        for (int64_t at = 0; at < bytes; at += 4) memcpy(panel + at * LANES + lane * 4, plain + at, 4);
    } else {
        for (int64_t at = 0; at < bytes; at += 2) memcpy(panel + at * LANES + lane * 2, plain + at, 2);
    }
}

void unpack_row(DType dtype, const char *panel, int lane, int64_t column, int64_t count, char *plain) {
    const int64_t bytes = bytes_of(dtype, count), block = bytes_of(dtype, BLOCK);
    panel += bytes_of(dtype, column) * LANES;
    if (in_blocks(dtype)) {
        for (int64_t start = 0; start < bytes; start += block) {
            memcpy(plain + start, panel + start * LANES + lane * SCALE, SCALE);
            for (int64_t at = start + SCALE; at < start + block; at += QUAD)
                copy_quad(dtype, plain + at, panel + at * LANES + lane * QUAD);
        }
    } else if (dtype == F32) {
        for (int64_t at = 0; at < bytes; at += 4) memcpy(plain + at, panel + at * LANES + lane * 4, 4);
    } else {
        for (int64_t at = 0; at < bytes; at += 2) memcpy(plain + at, panel + at * LANES + lane * 2, 2);
    }
}
