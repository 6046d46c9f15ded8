// Softmax, LogSoftmax and the norms. Where there are rows, a block takes one, and is as wide as it is worth.
#include "prelude.cuh"

// The sum of a softmax's weights. Those of 1 are counted apart, since they would swallow the small ones.
struct WeightSum {
    float ones = 0, others = 0;

    __device__ float add(float shifted) { return shifted == 0 ? ones += 1 : others += expf(shifted); }
    __device__ float normalized(float shifted, bool logarithm) const {
        return logarithm ? shifted - log1pf(others + (ones - 1)) : expf(shifted) / (ones + others);
    }
};

// Calls `use(x, i)` for this thread's share of a row, or with `out`, stores what that returns.
template <class Use>
DEVICE void visit_row(const Tensor &x, i64 start, i64 length, Use use, float *out = nullptr) {
    const i64 quads = x.dtype == F32 && length % 4 == 0 ? length / 4 : 0;
    for (i64 quad = threadIdx.x; quad < quads; quad += blockDim.x) {
        const float4 v = ((const float4 *)x.data)[start / 4 + quad];
        const float4 result = {use(v.x, 4 * quad), use(v.y, 4 * quad + 1), use(v.z, 4 * quad + 2),
                               use(v.w, 4 * quad + 3)};
        if (out) ((float4 *)out)[start / 4 + quad] = result;
    }
    for (i64 i = 4 * quads + threadIdx.x; i < length; i += blockDim.x) {
        const float result = use(load(x, start + i), i);
        if (out) out[start + i] = result;
    }
}

// Along the last axis. options[0] asks for the logarithm.
KERNEL(softmax_rows, 1024) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const i64 length = x.last();
    for (i64 start = blockIdx.x * length; start < x.size; start += gridDim.x * length) {
        float largest = -infinity();
        WeightSum sum;
        visit_row(x, start, length, [&](float v, i64) { return largest = fmaxf(largest, v); });
        largest = block_reduce<Max>(largest);
        visit_row(x, start, length, [&](float v, i64) { return sum.add(v - largest); });
        sum.ones = block_reduce<Sum>(sum.ones), sum.others = block_reduce<Sum>(sum.others);
        visit_row(
            x, start, length, [&](float v, i64) { return sum.normalized(v - largest, step.options[0]); },
            out.floats());
    }
}

// Over the threads of a block that are a multiple of `apart` from this one.
template <class Operation>
DEVICE float column_reduce(float x, int apart) {
    __shared__ float shares[256];
    __syncthreads();  // An earlier call may still be reading.
    shares[threadIdx.x] = x;
    __syncthreads();
    x = shares[threadIdx.x % apart];
    for (int at = threadIdx.x % apart + apart; at < 256; at += apart) x = Operation::of(x, shares[at]);
    return x;
}

// Along the axis options[1], which is not the last. A block takes options[2] neighbouring columns, so that a
// warp's loads are neighbours, and its threads share those out.
KERNEL(softmax_columns, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const int axis = (int)step.options[1], together = (int)step.options[2];
    const i64 inner = x.span(axis + 1, x.rank), stride = 256 / together * inner;
    const i64 span = x.dim(axis) * inner, columns = x.size ? x.size / x.dim(axis) : 0;
    for (i64 left = (i64)blockIdx.x * together; left < columns; left += (i64)gridDim.x * together) {
        const i64 column = left + threadIdx.x % together, top = column / inner * span + column % inner;
        const i64 start = top + threadIdx.x / together * inner, end = column < columns ? top + span : 0;
        float largest = -infinity();
        WeightSum sum;
        for (i64 i = start; i < end; i += stride) largest = fmaxf(largest, load(x, i));
        largest = column_reduce<Max>(largest, together);
        for (i64 i = start; i < end; i += stride) sum.add(load(x, i) - largest);
        sum.ones = column_reduce<Sum>(sum.ones, together),
        sum.others = column_reduce<Sum>(sum.others, together);
        for (i64 i = start; i < end; i += stride)
            out.floats()[i] = sum.normalized(load(x, i) - largest, step.options[0]);
    }
}

KERNEL(rms_norm, 1024) {
    const Tensor x = operand(step, 0), weight = operand(step, 1), out = operand(step, 2);
    const i64 width = weight.size;
    for (i64 start = blockIdx.x * width; start < x.size; start += gridDim.x * width) {
        float squares = 0;
        visit_row(x, start, width, [&](float v, i64) { return squares += v * v; });
        const float scale = 1 / sqrtf(block_reduce<Sum>(squares) / width + (float)step.parameters[0]);
        visit_row(x, start, width, [&](float v, i64 i) { return v * scale * load(weight, i); }, out.floats());
    }
}

// A row is the last options[0] axes. The variance has a pass of its own, so a large mean cannot swamp it.
KERNEL(layer_norm, 1024) {
    const Tensor x = operand(step, 0), weight = operand(step, 1), bias = operand(step, 2),
                 out = operand(step, 3);
    const i64 width = x.span(x.rank - (int)step.options[0], x.rank);
    for (i64 start = blockIdx.x * width; start < x.size; start += gridDim.x * width) {
        float sum = 0, squares = 0;
        visit_row(x, start, width, [&](float v, i64) { return sum += v; });
        const float mean = block_reduce<Sum>(sum) / width;
        visit_row(x, start, width, [&](float v, i64) { return squares += (v - mean) * (v - mean); });
        const float scale = 1 / sqrtf(block_reduce<Sum>(squares) / width + (float)step.parameters[0]);
        const auto affine = [&](float v, i64 i) {
            return (v - mean) * scale * (weight.dtype == ABSENT ? 1 : load(weight, i)) +
                   (bias.dtype == ABSENT ? 0 : load(bias, i));
        };
        visit_row(x, start, width, affine, out.floats());
    }
}

KERNEL(batch_norm, 256) {
    const Tensor x = operand(step, 0), mean = operand(step, 1), variance = operand(step, 2),
                 weight = operand(step, 3), bias = operand(step, 4), out = operand(step, 5);
    const i64 plane = x.span(2, x.rank);
    for (i64 i = thread_index(); i < x.size; i += thread_count()) {
        const i64 channel = i / plane % mean.size;
        const float factor =
            load(weight, channel) / sqrtf(load(variance, channel) + (float)step.parameters[0]);
        out.floats()[i] = (load(x, i) - load(mean, channel)) * factor + load(bias, channel);
    }
}
