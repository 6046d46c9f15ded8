// Softmax, LogSoftmax and RmsNorm. A block takes a row, and is as wide as the row is worth.
#include "prelude.cuh"

DEVICE float normalized(float shifted, float sum, bool logarithm) {
    return logarithm ? shifted - logf(sum) : expf(shifted) / sum;
}

// Along the last axis. options[0] asks for the logarithm.
KERNEL(softmax_rows, 1024) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const i64 length = x.last();
    for (i64 start = blockIdx.x * length; start < x.size; start += gridDim.x * length) {
        float largest = -infinity(), sum = 0;
        for (i64 i = threadIdx.x; i < length; i += blockDim.x) largest = fmaxf(largest, load(x, start + i));
        largest = block_reduce<Max>(largest);
        for (i64 i = threadIdx.x; i < length; i += blockDim.x) sum += expf(load(x, start + i) - largest);
        sum = block_reduce<Sum>(sum);
        for (i64 i = threadIdx.x; i < length; i += blockDim.x)
            out.floats()[start + i] = normalized(load(x, start + i) - largest, sum, step.options[0]);
    }
}

// Along the axis options[1], which is not the last. A thread takes a column, so a warp's loads are
// neighbours.
KERNEL(softmax_columns, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const int axis = (int)step.options[1];
    i64 inner = 1;
    for (int later = axis + 1; later < x.rank; later++) inner *= x.shape[later];
    const i64 span = x.dim(axis) * inner, columns = x.size ? x.size / x.dim(axis) : 0;
    for (i64 column = thread_index(); column < columns; column += thread_count()) {
        const i64 start = column / inner * span + column % inner;
        float largest = -infinity(), sum = 0;
        for (i64 i = start; i < start + span; i += inner) largest = fmaxf(largest, load(x, i));
        for (i64 i = start; i < start + span; i += inner) sum += expf(load(x, i) - largest);
        for (i64 i = start; i < start + span; i += inner)
            out.floats()[i] = normalized(load(x, i) - largest, sum, step.options[0]);
    }
}

KERNEL(rms_norm, 1024) {
    const Tensor x = operand(step, 0), weight = operand(step, 1), out = operand(step, 2);
    const i64 width = weight.size;
    for (i64 start = blockIdx.x * width; start < x.size; start += gridDim.x * width) {
        float squares = 0;
        for (i64 i = threadIdx.x; i < width; i += blockDim.x)
            squares += load(x, start + i) * load(x, start + i);
        const float scale = 1 / sqrtf(block_reduce<Sum>(squares) / width + (float)step.parameter);
        for (i64 i = threadIdx.x; i < width; i += blockDim.x)
            out.floats()[start + i] = load(x, start + i) * scale * load(weight, i);
    }
}
