// A group makes a square of 32 × 32 outputs, and each of its 8 × 8 work-items a square of 4 × 4. The two
// inputs pass through local memory in slabs of depth 16. The walk leads to each pair of matrices.

#ifdef INTEGERS
typedef long4 Four;
#else
typedef float4 Four;
#endif

KERNEL matmul(long rows, long columns, long depth, Walk stack, Bytes a, int a_dtype, Bytes b, int b_dtype,
              global uchar *out, int out_dtype) {
    local Number left[32][17], right[16][32];  // The spare column keeps rows in different banks.
    long across = (columns + 31) / 32, down = (rows + 31) / 32, matrix = get_group_id(0) / (across * down);
    long top = get_group_id(0) / across % down * 32, side = get_group_id(0) % across * 32;
    long4 at = locate(&stack, matrix);
    int lane = get_local_id(0), y = lane / 8 * 4, x = lane % 8 * 4;
    Four sums[4] = {0};
    for (long start = 0; start < depth; start += 16) {
        for (int i = lane; i < 32 * 16; i += LANES) {
            long row = top + i / 16, k = start + i % 16;
            left[i / 16][i % 16] =
                row < rows && k < depth ? load_number(a, a_dtype, at.s0 + row * depth + k) : 0;
            long column = side + i % 32;
            k = start + i / 32;
            right[i / 32][i % 32] =
                column < columns && k < depth ? load_number(b, b_dtype, at.s1 + k * columns + column) : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
        for (int r = 0; r < 4; r++) {
            Four slab = 0;
#pragma unroll
            for (int k = 0; k < 16; k++) slab += left[y + r][k] * vload4(0, &right[k][x]);
            sums[r] += slab;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    Number square[16];
#pragma unroll
    for (int r = 0; r < 4; r++) vstore4(sums[r], r, square);
    for (int i = 0; i < 16; i++) {
        long row = top + y + i / 4, column = side + x + i % 4;
        if (row < rows && column < columns)
            store_number(out, out_dtype, (matrix * rows + row) * columns + column, square[i]);
    }
}
