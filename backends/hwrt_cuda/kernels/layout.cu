// Reshape, Transpose, BroadcastTo, Slice and Concatenate. Both reads and writes run along neighbours
// wherever the source has any.
#include "moving.cuh"

enum { START };  // options: where the view starts in the source

// The walk is the output's axes with the source's strides. A run of more than one is 16 aligned bytes.
KERNEL(copy_view, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const int run = step.walk.run, bytes = element_bytes(out.dtype);
    for (i64 i = thread_index() * run; i < out.size; i += thread_count() * run) {
        const i64 from = step.options[START] + offset_of(step.walk, i);
        if (run > 1 && i + run <= out.size) {
            *(uint4 *)(out.data + i * bytes) = *(const uint4 *)(x.data + from * bytes);
            continue;
        }
#pragma unroll 1
        for (int n = 0; n < run && i + n < out.size; n++)
            store_bits(out, i + n, bits_as(out.dtype, x, from + n));
    }
}

// The walk has the source's strides and the output's. The source runs along its last axis but one, and the
// output along its last, so a block turns a square of those two over in shared memory.
KERNEL(transpose_view, 256) {
    __shared__ u64 square[WARP][WARP + 1];
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const Walk &walk = step.walk;
    const int down = walk.rank - 2, across = walk.rank - 1, lane = lane_index();
    const i64 height = walk.sizes[down], width = walk.sizes[across];
    const i64 bands = ceil_div(height, WARP), strips = ceil_div(width, WARP);
    for (i64 item = blockIdx.x; item < out.size / (height * width) * bands * strips; item += gridDim.x) {
        const i64 top = item / strips % bands * WARP, left = item % strips * WARP;
        i64 corner[2];
        locate(walk, (item / strips / bands * height + top) * width + left, corner, 0, walk.rank);
        __syncthreads();  // The last square has been written out.
        for (int column = threadIdx.x / WARP; column < WARP; column += 256 / WARP)
            if (top + lane < height && left + column < width)
                square[column][lane] = bits_as(
                    out.dtype, x, step.options[START] + corner[0] + column * walk.strides[0][across] + lane);
        __syncthreads();
        for (int row = threadIdx.x / WARP; row < WARP; row += 256 / WARP)
            if (top + row < height && left + lane < width)
                store_bits(out, corner[1] + row * walk.strides[1][down] + lane, square[lane][row]);
    }
}

// The output comes first. The other operands go into it along the axis options[0], from options[1] on.
KERNEL(concatenate, 256) {
    const Tensor out = operand(step, 0);
    const int axis = (int)step.options[0];
    const i64 line = out.span(axis, out.rank);
    i64 start = step.options[1] * out.span(axis + 1, out.rank);
#pragma unroll 1
    for (int position = 1; position < MAX_OPERANDS && step.operands[position].dtype != ABSENT; position++) {
        const Tensor x = operand(step, position);
        const i64 part = x.span(axis, x.rank);
        for (i64 i = thread_index(); i < x.size; i += thread_count())
            store_bits(out, start + i + i / part * (line - part), bits_as(out.dtype, x, i));
        start += part;
    }
}
