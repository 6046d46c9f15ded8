// A convolution, and the patches of its images, which are gathered a block at a time and never held whole.
#pragma once

#include "blocked_product.h"
#include "epilogue.h"
#include "slides.h"

// A matrix is one group of one image.
typedef struct {
    Slide down, across;
    const float *x;
    Tensor filters;                           // (outputs of all groups, inputs × taps)
    int64_t images, groups, inputs, outputs;  // the last two are the channels of one group
    Epilogue epilogue;
} Convolution;

// Whether the image is its own patches.
static bool is_pointwise(const Convolution *layer) {
    const Slide *down = &layer->down, *across = &layer->across;
    return down->taps * across->taps == 1 && down->stride * across->stride == 1 &&
           down->windows * across->windows == down->length * across->length;
}

// Pixels that one tap reads from a row of the image, and where they go in a row of the block.
typedef struct {
    int64_t from, to, count;
} PixelRun;

// Returns the count of runs. Those that follow each other on both sides are joined.
static int64_t find_runs(const Convolution *job, const Block *block, int64_t tap, PixelRun *runs) {
    const Slide *down = &job->down, *across = &job->across;
    const int64_t top = tap / across->taps * down->dilation - down->before,
                  left = tap % across->taps * across->dilation - across->before;
    const Range ys = inside(top, down->stride, down->windows, down->length);
    const Range xs = inside(left, across->stride, across->windows, across->length);
    const int64_t end = block->column + block->columns;
    int64_t count = 0;
    for (int64_t y = max(ys.first, block->column / across->windows); y < ys.end && y * across->windows < end;
         y++) {
        const int64_t row = y * across->windows, x = max(xs.first, block->column - row);
        const PixelRun run = {(top + y * down->stride) * across->length + left + x * across->stride,
                              row + x - block->column, min(xs.end, end - row) - x};
        PixelRun *last = count ? &runs[count - 1] : NULL;
        if (run.count <= 0) continue;
        if (last && last->to + last->count == run.to && last->from + last->count * across->stride == run.from)
            last->count += run.count;
        else
            runs[count++] = run;
    }
    return count;
}

// A tap at a time, since all channels share its runs and its padding.
static void gather_patches(const void *source, const Block *block) {
    const Convolution *job = source;
    const int64_t taps = job->down.taps * job->across.taps, pixels = job->down.length * job->across.length;
    for (int64_t first = 0; first < min(taps, block->depth); first++) {
        PixelRun runs[BLOCK_COLUMNS];
        const int64_t count = find_runs(job, block, (block->k + first) % taps, runs);
        const bool in_place = count == 1 && runs[0].count == block->columns && job->across.stride == 1;
        // Rows are filled several at once, so that their small stores have landed before they are loaded.
        enum { AT_ONCE = 4 };
        _Alignas(ALIGNMENT) float rows[AT_ONCE][BLOCK_COLUMNS] = {0};
        const float *plane = job->x + (block->matrix * job->inputs + (block->k + first) / taps) * pixels;
        for (int64_t k = first; k < block->depth; k += AT_ONCE * taps, plane += AT_ONCE * pixels) {
            const int64_t channels = min(AT_ONCE, ceil_div(block->depth - k, taps));
            for (int64_t c = 0; c < channels && !in_place; c++)
                for (const PixelRun *run = runs; run < runs + count; run++)
                    copy_pixels(plane + c * pixels + run->from, job->across.stride, run->count,
                                rows[c] + run->to);
            for (int64_t c = 0; c < channels; c++)
                place_row(block, k + c * taps, in_place ? plane + c * pixels + runs[0].from : rows[c]);
        }
    }
}
