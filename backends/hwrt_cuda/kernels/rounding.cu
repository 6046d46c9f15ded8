// Rounds rows of activations to the weights' format, after their RMS norm if there is one.
//
// Int8 gets a scale for each block of 32, and the sum of its rounded values if there is a row for those.
// Float16 gets one scale for the row, so that no value overflows.
#include "projection.cuh"

DEVICE float largest_of(const float4 &v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

DEVICE float4 weighted(const float4 &v, const Tensor &norm, i64 quad, float scale) {
    const float4 w = norm.dtype == ABSENT ? float4{1, 1, 1, 1} : ((const float4 *)norm.data)[quad];
    return {v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w};
}

DEVICE u32 byte_of(float x, int position) { return ((u32)__float2int_rn(x) & 0xFF) << 8 * position; }
DEVICE u32 pair_of(int dtype, float low, float high) {
    return narrow(dtype, low) | (u32)narrow(dtype, high) << 16;
}

// A block takes a row, and a thread four neighbours at a time.
KERNEL(round_rows, 1024) {
    const Tensor x = operand(step, X), scales = operand(step, X_SCALES), norm = operand(step, NORM),
                 out = operand(step, OUTPUTS);
    const i64 quads = x.last() / 4, first = blockIdx.x * quads;
    if (4 * first >= x.size) return;
    const float4 *row = (const float4 *)x.data + first;

    float scale = 1, squares = 0, largest = 0;
    if (norm.dtype != ABSENT || out.dtype == F16) {
        for (i64 quad = threadIdx.x; quad < quads; quad += blockDim.x) {
            const float4 v = row[quad];
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            largest = fmaxf(largest, largest_of(weighted(v, norm, quad, 1)));
        }
    }
    if (norm.dtype != ABSENT)
        scale = 1 / sqrtf(block_reduce<Sum>(squares) / x.last() + (float)step.parameters[NORM_EPS]);

    if (out.dtype != I8) {
        largest = out.dtype == F16 ? block_reduce<Max>(largest) * scale : 0;
        const float unit = largest > 1e-30f && largest < infinity() ? largest / 16384 : 1;
        if (threadIdx.x == 0) scales.floats()[blockIdx.x] = unit;
        for (i64 quad = threadIdx.x; quad < quads; quad += blockDim.x) {
            const float4 v = weighted(row[quad], norm, quad, scale / unit);
            ((uint2 *)out.data)[first + quad] = {pair_of(out.dtype, v.x, v.y), pair_of(out.dtype, v.z, v.w)};
        }
        return;
    }
    for (i64 start = 0; start < quads; start += blockDim.x) {  // Whole warps go round, for the reductions.
        const i64 quad = start + threadIdx.x;
        const float4 v = quad < quads ? weighted(row[quad], norm, quad, scale) : float4{0, 0, 0, 0};
        // A NaN or an infinity must show in the output, and fmaxf would drop a NaN.
        const float poison = warp_reduce<Sum>(v.x * 0 + v.y * 0 + v.z * 0 + v.w * 0, BLOCK / 4);
        const float peak = warp_reduce<Max>(largest_of(v), BLOCK / 4),
                    inverse = peak > 1e-36f ? 127 / peak : 0;
        const u32 bytes = byte_of(v.x * inverse, 0) | byte_of(v.y * inverse, 1) | byte_of(v.z * inverse, 2) |
                          byte_of(v.w * inverse, 3);
        const float sum =
            scales.rows > 1 ? warp_reduce<Sum>((float)__dp4a((int)bytes, 0x01010101, 0), BLOCK / 4) : 0;
        if (quad >= quads) continue;
        ((u32 *)out.data)[first + quad] = bytes;
        if (quad % (BLOCK / 4)) continue;
        const i64 block = (first + quad) / (BLOCK / 4);
        scales.floats()[block] = peak / 127 + poison;
        if (scales.rows > 1) block_sums(scales)[block] = peak / 127 * sum;
    }
}
