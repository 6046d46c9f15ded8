// Quantize, with GGUF's rounding. A thread takes four neighbours, so eight lanes share a block.
#include "runs.cuh"

KERNEL(quantize, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    // Whole warps go round, for the reduction.
    for (i64 i = 4 * thread_index(); i - 4 * lane_index() < x.size; i += 4 * thread_count()) {
        Four<float> run;
        load_run(x, i, 1, i < x.size ? 4 : 0, run);
        float peak = 0;
#pragma unroll
        for (int n = 0; n < 4; n++) peak = larger(peak, fabsf(run.at[n]));
        peak = warp_reduce<MaxOrNan>(peak, BLOCK / 4);
        if (i >= x.size) continue;

        const bool fits = peak <= 127 * 65504.0f;
        const float scale = peak / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
        store_converted<signed char>(out, i, 4, run, [&](float v) { return fits ? roundf(v * inverse) : 0; });
        if (i % BLOCK == 0)
            ((u16 *)block_scales(out, Q8_0))[i / BLOCK] = fits ? float_to_half(scale) : 0x7E00;
    }
}
