// Products of any dtypes and sizes, in float32 on the ordinary cores: MatMul, and each Linear that the
// faster kernels cannot take. options[0] says that B is stored as (columns, depth), as Linear has it.
#include "broadcast.cuh"

struct Product {
    Tensor a, b, out;
    i64 matrices, rows, columns, depth;
    i64 b_step, b_column;  // B's strides along the depth and along the columns
};

// With an empty output there are no matrices.
DEVICE Product product(const Step &step) {
    Product p = {operand(step, 0), operand(step, 1), operand(step, 2)};
    const bool transposed = step.options[0];
    p.depth = p.a.last(), p.columns = transposed ? p.b.rows : p.b.rank > 1 ? p.b.last() : 1;
    p.b_step = transposed ? 1 : p.columns, p.b_column = transposed ? p.depth : 1;
    if (!p.out.size) return p;
    // A stack against one matrix is one tall product.
    p.rows = p.b.rank <= 2 ? p.out.size / p.columns : p.a.rank > 1 ? p.a.dim(p.a.rank - 2) : 1;
    p.matrices = p.out.size / p.columns / p.rows;
    return p;
}

DEVICE void locate(const Product &p, i64 matrix, i64 &a, i64 &b) {
    broadcast(p.a, p.b, 2, matrix, a, b);
    a *= p.rows * p.depth, b *= p.depth * p.columns;
}

enum { CHUNK = 256 };  // Partial sums of this many terms keep a long sum accurate.

// A warp for each output, for few rows or columns when both operands run along the depth.
KERNEL(matmul_dots, 256) {
    const Product p = product(step);
    for (i64 i = thread_index() / WARP; i < p.out.size; i += thread_count() / WARP) {
        i64 a, b;
        locate(p, i / p.columns / p.rows, a, b);
        a += i / p.columns % p.rows * p.depth, b += i % p.columns * p.b_column;
        float total = 0;
        for (i64 start = 0; start < p.depth; start += CHUNK * WARP) {
            float sum = 0;
            for (i64 k = start + lane_index(); k < p.depth && k < start + CHUNK * WARP; k += WARP)
                sum += load(p.a, a + k) * load(p.b, b + k * p.b_step);
            total += sum;
        }
        total = warp_reduce<Sum>(total);
        if (lane_index() == 0) p.out.floats()[i] = total;
    }
}

enum { SIDE = 64, STEP = 16, EACH = 4 };

// A block makes 64 × 64 outputs and a thread 4 × 4, from slices of 16 along the depth in shared memory.
KERNEL(matmul_blocks, 256) {
    __shared__ float4 slices[2][STEP][SIDE / EACH + 1];  // A's then B's, as [depth][row or column], padded
    const Product p = product(step);
    const i64 bands = ceil_div(p.rows, SIDE), strips = ceil_div(p.columns, SIDE);
    const int across = threadIdx.x % (SIDE / EACH), down = threadIdx.x / (SIDE / EACH);
    for (i64 item = blockIdx.x; item < p.matrices * bands * strips; item += gridDim.x) {
        const i64 matrix = item / strips / bands, row = item / strips % bands * SIDE,
                  column = item % strips * SIDE;
        i64 a, b;
        locate(p, matrix, a, b);
        float total[EACH][EACH] = {}, sum[EACH][EACH] = {};
        for (i64 start = 0; start < p.depth; start += STEP) {
            __syncthreads();
            for (int i = threadIdx.x; i < STEP * SIDE; i += blockDim.x) {
                // Neighbouring threads read neighbouring values, whichever way the operand is stored.
                int k = i % STEP, n = i / STEP;
                ((float *)slices[0][k])[n] = row + n < p.rows && start + k < p.depth
                                                 ? load(p.a, a + (row + n) * p.depth + start + k)
                                                 : 0;
                if (p.b_step != 1) k = i / SIDE, n = i % SIDE;
                ((float *)slices[1][k])[n] =
                    column + n < p.columns && start + k < p.depth
                        ? load(p.b, b + (start + k) * p.b_step + (column + n) * p.b_column)
                        : 0;
            }
            __syncthreads();
#pragma unroll
            for (int k = 0; k < STEP; k++) {
                const float4 u = slices[0][k][down], v = slices[1][k][across];
                const float left[EACH] = {u.x, u.y, u.z, u.w}, right[EACH] = {v.x, v.y, v.z, v.w};
#pragma unroll
                for (int i = 0; i < EACH * EACH; i++)
                    sum[i / EACH][i % EACH] += left[i / EACH] * right[i % EACH];
            }
            if ((start + STEP) % CHUNK == 0) {
#pragma unroll
                for (int i = 0; i < EACH * EACH; i++)
                    total[i / EACH][i % EACH] += sum[i / EACH][i % EACH], sum[i / EACH][i % EACH] = 0;
            }
        }
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++) {
            const i64 r = row + down * EACH + i / EACH, c = column + across * EACH + i % EACH;
            if (r < p.rows && c < p.columns)
                p.out.floats()[(matrix * p.rows + r) * p.columns + c] =
                    total[i / EACH][i % EACH] + sum[i / EACH][i % EACH];
        }
    }
}
