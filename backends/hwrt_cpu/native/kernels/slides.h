// How windows cross an image, as `hwrt.bricks.windows` has it.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

// One axis. Tap t of window w reads pixel `w * stride + t * dilation - before`.
typedef struct {
    int64_t length, windows, taps, stride, dilation, before, after;
} Slide;

// A brick with windows has five integers for each axis, and then its own.
enum { DOWN, ACROSS, SLIDE_INTEGERS = 5, OWN_INTEGER = 2 * SLIDE_INTEGERS };

static Slide slide_of(const Tensor *x, const Tensor *out, const Options *options, int axis) {
    const int64_t *given = options->integers + axis * SLIDE_INTEGERS;
    return (Slide){x->shape[x->rank - 2 + axis],
                   out->shape[out->rank - 2 + axis],
                   given[0],
                   given[1],
                   given[2],
                   given[3],
                   given[4]};
}

static int64_t span_of(const Slide *slide) { return (slide->taps - 1) * slide->dilation + 1; }

typedef struct {
    int64_t first, end;
} Range;

// Which of the `count` pixels `start + i * step` lie in [0, length).
static inline Range inside(int64_t start, int64_t step, int64_t count, int64_t length) {
    const int64_t first = start >= 0 ? 0 : min(ceil_div(-start, step), count);
    if (start + (count - 1) * step < length) return (Range){first, count};
    return (Range){first, max(first, ceil_div(max(length - start, 0), step))};
}

// Copies a few pixels that are `step` apart. A call of memcpy would take longer.
static inline void copy_pixels(const float *from, int64_t step, int64_t count, float *restrict to) {
    int64_t i = 0;
    if (step == 1) {
        for (; i + LANES <= count; i += LANES) vf_store(to + i, vf_load(from + i));
        if (i < count) vf_store_part(to + i, count - i, vf_load_part(from + i, count - i, 0));
    } else if (step == 2) {
        for (; i + LANES < count; i += LANES)
            vf_store(to + i, vf_evens(vf_load(from + 2 * i), vf_load(from + 2 * i + LANES)));
        if (i >= count) return;
        const int64_t left = 2 * (count - i) - 1;
        const vf second = left > LANES ? vf_load_part(from + 2 * i + LANES, left - LANES, 0) : vf_splat(0);
        vf_store_part(to + i, count - i, vf_evens(vf_load_part(from + 2 * i, left, 0), second));
    } else {
        for (; i < count; i++) to[i] = from[i * step];
    }
}
