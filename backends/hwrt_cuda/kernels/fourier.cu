// Fft. A block takes one signal at a time, in scratch memory of its own. A length that is no power of two
// becomes a convolution of such a length, by Bluestein's method.
#include "prelude.cuh"

enum { X, OUT, SCRATCH };                  // operands
enum { LENGTH, IS_INVERSE, IS_ONESIDED };  // options

DEVICE float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
DEVICE float2 conjugate(float2 a) { return {a.x, -a.y}; }

// e^(-2 pi i power / order), for a power from 0 up to the order.
DEVICE float2 root(i64 power, i64 order) {
    const float angle = (float)(-6.283185307179586 * (2 * power > order ? power - order : power) / order);
    return {cosf(angle), sinf(angle)};
}

DEVICE float2 chirp(i64 at, i64 length) { return root(at * at % (2 * length), 2 * length); }

// Transforms in place, and leaves the bins in bit-reversed order.
DEVICE void transform(float2 *values, i64 size) {
    for (i64 half = size / 2; half; half /= 2) {
        __syncthreads();
        for (i64 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
            const i64 within = pair & (half - 1), at = 2 * pair - within;
            const float2 a = values[at], b = values[at + half];
            values[at] = {a.x + b.x, a.y + b.y};
            values[at + half] = times({a.x - b.x, a.y - b.y}, root(within, 2 * half));
        }
    }
    __syncthreads();
}

// Undoes `transform`, but for a factor of `size`.
DEVICE void transform_back(float2 *values, i64 size) {
    for (i64 half = 1; half < size; half *= 2) {
        __syncthreads();
        for (i64 pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
            const i64 within = pair & (half - 1), at = 2 * pair - within;
            const float2 a = values[at], b = times(values[at + half], conjugate(root(within, 2 * half)));
            values[at] = {a.x + b.x, a.y + b.y};
            values[at + half] = {a.x - b.x, a.y - b.y};
        }
    }
    __syncthreads();
}

DEVICE i64 bit_reversed(i64 at, i64 size) {
    i64 reversed = 0;
    for (i64 bit = 1; bit < size; bit *= 2) reversed = 2 * reversed + ((at & bit) != 0);
    return reversed;
}

// An inverse transform is the forward one of the conjugate. Half a spectrum is mirrored to a whole one.
DEVICE float2 sample(const Step &step, const Tensor &x, i64 signal, i64 at, i64 length) {
    const bool is_half = step.options[IS_INVERSE] && step.options[IS_ONESIDED];
    const bool is_mirrored = is_half && 2 * at > length;
    const i64 samples = x.dim(x.rank - 2), parts = x.last(), from = is_mirrored ? length - at : at;
    if (from >= samples) return {0, 0};
    const i64 first = (signal * samples + from) * parts;
    const bool is_real = parts == 1 || (is_half && 2 * at % length == 0);
    const float2 value = {load(x, first), is_real ? 0 : load(x, first + 1)};
    return step.options[IS_INVERSE] && !is_mirrored ? conjugate(value) : value;
}

KERNEL(fft, 256) {
    const Tensor x = operand(step, X), out = operand(step, OUT), scratch = operand(step, SCRATCH);
    if (!out.size) return;
    const i64 bins = out.dim(out.rank - 2), parts = out.last(), signals = out.size / bins / parts;
    const i64 length = step.options[LENGTH]       ? step.options[LENGTH]
                       : step.options[IS_INVERSE] ? bins
                                                  : x.dim(x.rank - 2);
    const bool is_direct = (length & (length - 1)) == 0;
    i64 size = 1;
    while (size < (is_direct ? length : 2 * length - 1)) size *= 2;
    float2 *values = (float2 *)scratch.data + blockIdx.x * scratch.dim(1), *filter = values + size;
    if (!is_direct) {
        for (i64 at = threadIdx.x; at < size; at += blockDim.x) {
            const i64 lag = at_most(at, size - at);
            filter[at] = lag < length ? conjugate(chirp(lag, length)) : float2{0, 0};
        }
        transform(filter, size);
    }
    const float share = (step.options[IS_INVERSE] ? 1.0f / length : 1) / (is_direct ? 1 : size);
    for (i64 signal = blockIdx.x; signal < signals; signal += gridDim.x) {
        __syncthreads();  // The signal before may still be read.
        for (i64 at = threadIdx.x; at < size; at += blockDim.x) {
            const float2 value = at < length ? sample(step, x, signal, at, length) : float2{0, 0};
            values[at] = is_direct || at >= length ? value : times(value, chirp(at, length));
        }
        transform(values, size);
        if (!is_direct) {
            for (i64 at = threadIdx.x; at < size; at += blockDim.x)
                values[at] = times(values[at], filter[at]);
            transform_back(values, size);
        }
        for (i64 at = threadIdx.x; at < bins; at += blockDim.x) {
            const float2 bin =
                is_direct ? values[bit_reversed(at, size)] : times(values[at], chirp(at, length));
            float *to = out.floats() + (signal * bins + at) * parts;
            to[0] = bin.x * share;
            if (parts == 2) to[1] = (step.options[IS_INVERSE] ? -bin.y : bin.y) * share;
        }
    }
}
