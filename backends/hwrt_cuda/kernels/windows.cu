// Conv2d, MaxPool2d and AvgPool2d. Images are planes of (height, width), and neighbouring threads take
// neighbouring windows of a row.
#include "squares.cuh"

enum { X, OUT, WEIGHT, BIAS };                              // operands
enum { TAPS, STRIDE, DILATION, BEFORE, AFTER, PER_SLIDE };  // options, for the height and then the width
enum { GROUPS = 2 * PER_SLIDE };                            // then Conv2d's option
enum { BY_WARPS = 2 * PER_SLIDE, COUNTS_PADDING };          // or those of pooling

// How windows cross one axis, as `hwrt.bricks.windows` has it.
struct Slide {
    int length, windows, taps, stride, dilation, before, after;

    __device__ int start(int window) const { return window * stride - before; }
    __device__ bool holds(int pixel) const { return (u32)pixel < (u32)length; }
};

// The plane of a window, counted through the whole batch, and the pixel that its first tap reads.
struct Window {
    i64 plane;
    int y, x;
};

struct Images {
    Tensor x, out;
    Slide down, across;

    __device__ i64 pixels() const { return (i64)down.length * across.length; }
    __device__ i64 windows() const { return (i64)down.windows * across.windows; }
    __device__ Window window(i64 index) const {
        const i64 row = index / across.windows, plane = row / down.windows;
        return {plane, down.start((int)(row - plane * down.windows)),
                across.start((int)(index - row * across.windows))};
    }
    __device__ float pixel(i64 plane, int row, int column, float padding) const {
        return down.holds(row) && across.holds(column)
                   ? load(x, plane * pixels() + (i64)row * across.length + column)
                   : padding;
    }
};

DEVICE Slide slide(const Step &step, int which) {
    const i64 *options = step.options + which * PER_SLIDE;
    const int axis = step.operands[X].rank - 2 + which;
    return {(int)step.operands[X].shape[axis],
            (int)step.operands[OUT].shape[axis],
            (int)options[TAPS],
            (int)options[STRIDE],
            (int)options[DILATION],
            (int)options[BEFORE],
            (int)options[AFTER]};
}

DEVICE Images open_images(const Step &step) {
    return {operand(step, X), operand(step, OUT), slide(step, 0), slide(step, 1)};
}

// The right factor of a convolution: a line for each window, with its pixels in all of a group's channels.
// A thread fetches the same tap of four windows, so it takes the depth apart once for the four.
struct Patches {
    const Images &images;
    Window windows[EACH];

    __device__ Share share() const { return {false}; }
    __device__ void fetch(i64 k, float (&to)[EACH]) const {
        const u32 row = (u32)k / images.across.taps, channel = row / images.down.taps;
        const int y = (row - channel * images.down.taps) * images.down.dilation,
                  x = ((u32)k - row * images.across.taps) * images.across.dilation;
#pragma unroll
        for (int i = 0; i < EACH; i++)
            to[i] = images.pixel(windows[i].plane + channel, windows[i].y + y, windows[i].x + x, 0);
    }
};

// An implicit product for each group: its filters by the patches of the whole batch, which are never stored.
KERNEL(convolve_squares, SQUARE_THREADS) {
    const Images images = open_images(step);
    const Tensor weight = operand(step, WEIGHT), bias = operand(step, BIAS);
    if (!images.out.size) return;
    const i64 groups = step.options[GROUPS], filters = weight.rows / groups, depth = weight.span(1, 4);
    const i64 columns = images.out.size / weight.rows, bands = ceil_div(filters, SIDE),
              strips = ceil_div(columns, SIDE);
    for (i64 item = blockIdx.x; item < groups * strips * bands; item += gridDim.x) {
        const i64 group = item / bands / strips, left = item / bands % strips * SIDE,
                  top = item % bands * SIDE;
        const i64 first_filter = group * filters + top;
        Patches patches = {images};
#pragma unroll
        for (int i = 0; i < EACH; i++) {  // Windows past the end repeat the last one, and are never stored.
            Window &window = patches.windows[i] =
                images.window(at_most(left + patches.share().line(i), columns - 1));
            window.plane = (window.plane * groups + group) * weight.shape[1];
        }
        float totals[EACH][EACH] = {};
        multiply_square(Lines<float>{weight, first_filter * depth, filters - top, depth, 1}, patches,
                        filters - top, depth, totals);

        i64 starts[EACH];  // of each column, in the first channel of its image
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const i64 column = left + own_column() + i;
            starts[i] = column + column / images.windows() * (weight.rows - 1) * images.windows();
        }
#pragma unroll
        for (int row = 0; row < EACH; row++) {
            if (top + own_row() + row >= filters) break;
            const i64 filter = first_filter + own_row() + row;
            const float shift = bias.dtype == ABSENT ? 0 : load(bias, filter);
#pragma unroll
            for (int i = 0; i < EACH; i++)
                if (left + own_column() + i < columns)
                    images.out.floats()[starts[i] + filter * images.windows()] = totals[row][i] + shift;
        }
    }
}

// A thread for each output, for depthwise and other groups too small to fill a square.
KERNEL(convolve_directly, 256) {
    const Images images = open_images(step);
    const Tensor weight = operand(step, WEIGHT), bias = operand(step, BIAS);
    const i64 filters = weight.rows / step.options[GROUPS], channels = weight.shape[1],
              depth = weight.span(1, 4);
    for (i64 i = thread_index(); i < images.out.size; i += thread_count()) {
        const Window window = images.window(i);
        const i64 filter = window.plane % weight.rows, first_plane = window.plane / filters * channels;
        i64 tap = filter * depth;
        float sum = 0;
        for (i64 plane = first_plane; plane < first_plane + channels; plane++)
            for (int y = 0; y < images.down.taps; y++)
                for (int x = 0; x < images.across.taps; x++)
                    sum += load(weight, tap++) * images.pixel(plane, window.y + y * images.down.dilation,
                                                              window.x + x * images.across.dilation, 0);
        images.out.floats()[i] = bias.dtype == ABSENT ? sum : sum + load(bias, filter);
    }
}

// How many taps of a window count towards its mean.
DEVICE int counted(const Slide &slide, int start, bool with_padding) {
    const int low = with_padding ? -slide.before : 0, high = slide.length + (with_padding ? slide.after : 0);
    return larger(smaller(start + slide.taps, high) - larger(start, low), 0);
}

// A thread takes a window. With BY_WARPS a warp does, as 4 rows of 8 lanes, which suits large ones.
template <class Operation, bool averages>
DEVICE void pool(const Step &step, float padding) {
    const Images images = open_images(step);
    const bool by_warps = step.options[BY_WARPS];
    const int lanes = by_warps ? WARP : 1, wide = by_warps ? 8 : 1, lane = threadIdx.x % lanes;
    for (i64 i = thread_index() / lanes; i < images.out.size; i += thread_count() / lanes) {
        const Window window = images.window(i);
        float value = padding;
        for (int y = lane / wide; y < images.down.taps; y += lanes / wide)
            for (int x = lane % wide; x < images.across.taps; x += wide)
                value = Operation::of(value, images.pixel(window.plane, window.y + y * images.down.dilation,
                                                          window.x + x * images.across.dilation, padding));
        if (by_warps) value = warp_reduce<Operation>(value);
        if (averages)
            value /= (float)counted(images.down, window.y, step.options[COUNTS_PADDING]) *
                     counted(images.across, window.x, step.options[COUNTS_PADDING]);
        if (lane == 0) images.out.floats()[i] = value;
    }
}

KERNEL(max_pool, 256) { pool<MaxOrNan, false>(step, -infinity()); }
KERNEL(average_pool, 256) { pool<Sum, true>(step, 0); }
