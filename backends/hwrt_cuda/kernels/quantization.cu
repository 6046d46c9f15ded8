// QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and QuantizedAdd.
#include "quantization.cuh"

enum { X, SCALE, ZERO, OUT };          // operands
enum { LOW, HIGH, AXIS, BLOCK_SIZE };  // options

// Which entry of the scale and the zero point covers each value.
struct Coverage {
    i64 length, inner, block;  // A length of 0 means that there is only one entry.

    __device__ i64 entry(i64 at) const {
        if (!length) return 0;
        const i64 index = at / inner % length;
        return block ? (at / inner / length * ceil_div(length, block) + index / block) * inner + at % inner
                     : index;
    }
};

DEVICE Coverage coverage(const Step &step, const Tensor &x) {
    if (operand(step, SCALE).size == 1) return {0, 0, 0};
    const int axis = (int)step.options[AXIS];
    return {x.dim(axis), x.span(axis + 1, x.rank), step.options[BLOCK_SIZE]};
}

DEVICE void store_steps(const Step &step, const Tensor &out, i64 at, float steps, float zero) {
    store_bits(out, at, (i64)saturated(steps, zero, (float)step.options[LOW], (float)step.options[HIGH]));
}

// The product is rounded by itself, since a sum that follows decides which integer results.
DEVICE float dequantized(const Step &step, int first, i64 at, i64 entry) {
    const float steps = load(operand(step, first + X), at) - load(operand(step, first + ZERO), entry);
    return __fmul_rn(steps, load(operand(step, first + SCALE), entry));
}

KERNEL(quantize_linear, 256) {
    const Tensor x = operand(step, X), scale = operand(step, SCALE), zero = operand(step, ZERO),
                 out = operand(step, OUT);
    const Coverage covered = coverage(step, x);
    for (i64 at = thread_index(); at < x.size; at += thread_count()) {
        const i64 entry = covered.entry(at);
        store_steps(step, out, at, load(x, at) / load(scale, entry), load(zero, entry));
    }
}

KERNEL(dequantize_linear, 256) {
    const Tensor out = operand(step, OUT);
    const Coverage covered = coverage(step, out);
    for (i64 at = thread_index(); at < out.size; at += thread_count())
        out.floats()[at] = dequantized(step, 0, at, covered.entry(at));
}

// One block writes the scale and the zero point of `x`.
KERNEL(choose_byte_scale, 1024) {
    const Tensor x = operand(step, X);
    float low = 0, high = 0;
    for (i64 at = threadIdx.x; at < x.size; at += blockDim.x) {
        const float value = load(x, at);
        low = smaller(low, value), high = larger(high, value);
    }
    const ByteScale chosen = byte_scale(low, high);
    if (threadIdx.x) return;
    *operand(step, SCALE).floats() = chosen.scale;
    store_bits(operand(step, ZERO), 0, (i64)chosen.zero);
}

// The operands are two tensors, each with its scale and zero point, and then those of the sum.
KERNEL(quantized_add, 256) {
    const Tensor out = operand(step, 8);
    const float scale = load(operand(step, 6), 0), zero = load(operand(step, 7), 0);
    for (i64 at = thread_index(); at < out.size; at += thread_count())
        store_steps(step, out, at, (dequantized(step, 0, at, 0) + dequantized(step, 3, at, 0)) / scale, zero);
}
