// MatMul in float32, and each Linear that the faster kernels cannot take.
#include "matmul.cuh"

KERNEL(matmul_dots, 256) { multiply_dots<float>(step); }
KERNEL(matmul_squares, SQUARE_THREADS) { multiply_squares<float>(step); }

KERNEL(matmul_merge, 256) {
    const Tensor out = operand(step, OUT), partials = operand(step, PARTIALS);
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        float sum = 0;
        for (i64 split = 0; split < step.options[SPLITS]; split++)
            sum += partials.floats()[split * out.size + i];
        out.floats()[i] = sum;
    }
}
