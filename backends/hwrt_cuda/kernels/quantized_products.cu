// QuantizedLinear, QuantizedConv and PackedLinear. The weights are widened as they go into shared memory.
#include "functions.cuh"
#include "quantization.cuh"
#include "squares.cuh"

enum { OUT, X, WEIGHT, X_ZERO, WEIGHT_ZERO, SCALE, BIAS, LAST };         // operands of the integer products
enum { BLOCK_SCALES = WEIGHT + 1, BLOCK_ZEROS, PACKED_BIAS, RESIDUAL };  // and of PackedLinear
enum { ACTIVATION, GROUPS, X_IS_LAST, OUT_IS_LAST, SLIDES };             // options
enum { BITS = ACTIVATION + 1, BLOCK_SIZE };                              // and those of PackedLinear
enum { TAPS, STRIDE, DILATION, BEFORE, LENGTH, WINDOWS, PER_SLIDE, AXES = 3 };

DEVICE float activated(const Step &step, float x) {
    return of_float((int)step.options[ACTIVATION], x, (float)step.parameters[0], (float)step.parameters[1]);
}

DEVICE i64 by_channel(const Tensor &parameter, i64 channel) { return parameter.size == 1 ? 0 : channel; }

// Stores one sum, with all that follows the product.
DEVICE void finish(const Step &step, u32 sum, i64 channel, i64 at) {
    const Tensor out = operand(step, OUT), scale = operand(step, SCALE), bias = operand(step, BIAS),
                 last = operand(step, LAST);
    if (scale.dtype == ABSENT) return store_bits(out, at, sum);
    if (bias.dtype == I32) sum += (u32)load_integer(bias, by_channel(bias, channel));
    float value = __fmul_rn((float)(int)sum, load(scale, by_channel(scale, channel)));
    if (bias.dtype != I32) value += load(bias, by_channel(bias, channel));
    if (out.dtype == F32) {
        out.floats()[at] = activated(step, last.dtype == ABSENT ? value : value + load(last, at));
        return;
    }
    const float low = (float)lowest(out.dtype), high = (float)highest(out.dtype);
    store_bits(out, at, (i64)saturated(activated(step, value), load(last, 0), low, high));
}

// Rows of bytes, less their zero points. The first row has the entry `first_zero`.
struct CentredRows {
    Tensor bytes, zeros;
    i64 first, count, depth, first_zero;

    __device__ Share share() const { return {true}; }
    __device__ void fetch(i64 k, u32 (&to)[EACH]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int line = share().line(i);
            if (line < count)
                to[i] = (u32)(load_integer(bytes, (first + line) * depth + k) -
                              load_integer(zeros, by_channel(zeros, first_zero + line)));
        }
    }
};

// Calls `use(row, column, total)` for this thread's outputs that lie within the matrix.
template <class T, class Use>
DEVICE void visit_totals(const T (&totals)[EACH][EACH], i64 rows, i64 columns, Use use) {
#pragma unroll 1
    for (int i = 0; i < EACH * EACH; i++) {
        const int row = own_row() + i / EACH, column = own_column() + i % EACH;
        if (row < rows && column < columns) use(row, column, totals[i / EACH][i % EACH]);
    }
}

KERNEL(quantized_linear, SQUARE_THREADS) {
    const Tensor x = operand(step, X), weight = operand(step, WEIGHT), out = operand(step, OUT);
    if (!out.size) return;
    const i64 depth = weight.last(), outputs = out.last(), stack = weight.span(0, weight.rank - 2);
    const i64 rows = out.size / outputs / stack, bands = ceil_div(rows, SIDE),
              strips = ceil_div(outputs, SIDE);
    for (i64 item = blockIdx.x; item < stack * bands * strips; item += gridDim.x) {
        const i64 matrix = item / strips / bands, top = item / strips % bands * SIDE,
                  left = item % strips * SIDE;
        const CentredRows inputs = {x, operand(step, X_ZERO), matrix * rows + top, rows - top, depth, 0};
        const CentredRows weights = {
            weight, operand(step, WEIGHT_ZERO), matrix * outputs + left, outputs - left, depth, left};
        u32 totals[EACH][EACH] = {};
        multiply_square(inputs, weights, inputs.count, depth, totals);
        visit_totals(totals, inputs.count, weights.count, [&](int row, int column, u32 sum) {
            finish(step, sum, left + column, (inputs.first + row) * outputs + left + column);
        });
    }
}

// The right factor of a convolution: a line for each window of the batch, with its taps in one group's
// channels. A convolution over fewer than three axes has slides of one pixel in front.
struct CentredPatches {
    const Step &step;
    Tensor x;
    i64 zero, first, count, channels, first_channel;

    __device__ Share share() const { return {step.options[X_IS_LAST] != 0}; }
    __device__ void fetch(i64 k, u32 (&to)[EACH]) const {
        const i64 all_channels = channels * step.options[GROUPS], channel = first_channel + k % channels;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            i64 window = first + share().line(i), tap = k / channels, pixel = 0, pixels = 1;
            bool is_inside = share().line(i) < count;
            for (int axis = AXES - 1; axis >= 0; axis--) {
                const i64 *slide = step.options + SLIDES + axis * PER_SLIDE;
                const i64 at = window % slide[WINDOWS] * slide[STRIDE] + tap % slide[TAPS] * slide[DILATION] -
                               slide[BEFORE];
                is_inside = is_inside && at >= 0 && at < slide[LENGTH];
                pixel += at * pixels, pixels *= slide[LENGTH];
                window /= slide[WINDOWS], tap /= slide[TAPS];
            }
            const i64 within =
                step.options[X_IS_LAST] ? pixel * all_channels + channel : channel * pixels + pixel;
            if (is_inside) to[i] = (u32)(load_integer(x, window * all_channels * pixels + within) - zero);
        }
    }
};

KERNEL(quantized_convolution, SQUARE_THREADS) {
    const Tensor x = operand(step, X), weight = operand(step, WEIGHT), out = operand(step, OUT);
    if (!out.size) return;
    const i64 groups = step.options[GROUPS], filters = weight.rows / groups,
              depth = weight.span(1, weight.rank);
    const i64 columns = out.size / weight.rows, windows = columns / out.rows;
    const i64 bands = ceil_div(filters, SIDE), strips = ceil_div(columns, SIDE),
              zero = load_integer(operand(step, X_ZERO), 0);
    for (i64 item = blockIdx.x; item < groups * strips * bands; item += gridDim.x) {
        const i64 group = item / bands / strips, left = item / bands % strips * SIDE,
                  top = item % bands * SIDE;
        const i64 first = group * filters + top;
        const CentredRows weights = {weight, operand(step, WEIGHT_ZERO), first, filters - top, depth, first};
        const CentredPatches patches = {
            step, x, zero, left, columns - left, weight.last(), group * weight.last()};
        u32 totals[EACH][EACH] = {};
        multiply_square(weights, patches, weights.count, depth, totals);
        visit_totals(totals, weights.count, patches.count, [&](int row, int column, u32 sum) {
            const i64 filter = first + row, window = left + column;
            finish(step, sum, filter,
                   step.options[OUT_IS_LAST]
                       ? window * weight.rows + filter
                       : (window / windows * weight.rows + filter) * windows + window % windows);
        });
    }
}

// Rows of integers of a few bits, as floats.
struct UnpackedRows {
    const Step &step;
    Tensor weight, scales, zeros;
    i64 first, count;

    __device__ Share share() const { return {true}; }
    __device__ void fetch(i64 k, float (&to)[EACH]) const {
        const i64 bits = step.options[BITS], block = k / step.options[BLOCK_SIZE];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (share().line(i) >= count) continue;
            const i64 row = first + share().line(i), entry = row * scales.last() + block;
            const i64 byte = load_integer(weight, row * weight.last() + k * bits / 8);
            const i64 field = bits == 8 ? byte : byte >> k * bits % 8 & ((1 << bits) - 1);
            to[i] = ((float)field - load(zeros, by_channel(zeros, entry))) * load(scales, entry);
        }
    }
};

KERNEL(packed_linear, SQUARE_THREADS) {
    const Tensor x = operand(step, X), out = operand(step, OUT), bias = operand(step, PACKED_BIAS),
                 residual = operand(step, RESIDUAL);
    if (!out.size) return;
    const i64 depth = x.last(), outputs = out.last(), rows = out.size / outputs,
              strips = ceil_div(outputs, SIDE);
    for (i64 item = blockIdx.x; item < ceil_div(rows, SIDE) * strips; item += gridDim.x) {
        const i64 top = item / strips * SIDE, left = item % strips * SIDE;
        const UnpackedRows weights = {
            step, operand(step, WEIGHT), operand(step, BLOCK_SCALES), operand(step, BLOCK_ZEROS),
            left, outputs - left};
        float totals[EACH][EACH] = {};
        multiply_square(Lines<float>{x, top * depth, rows - top, depth, 1}, weights, rows - top, depth,
                        totals);
        visit_totals(totals, rows - top, weights.count, [&](int row, int column, float sum) {
            const i64 at = (top + row) * outputs + left + column;
            sum += load(bias, left + column);
            out.floats()[at] = activated(step, residual.dtype == ABSENT ? sum : sum + load(residual, at));
        });
    }
}
