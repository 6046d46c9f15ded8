// Products of any dtypes and sizes on the ordinary cores. The walk goes over the stack, with A's strides and
// B's in matrices.
//
// Where the outputs are too few to fill the GPU, the depth is cut into SPLITS. Each leaves a whole output of
// partial sums, for matmul_merge.
#pragma once

#include "squares.cuh"
#include "walks.cuh"

enum { A, B, OUT, PARTIALS };  // operands
enum { TRANSPOSED, SPLITS };   // options; a transposed B is stored as (columns, depth), as Linear has it

struct Product {
    Tensor a, b, out, sums;  // The sums go to the output, or to the partials.
    i64 splits;
    i64 matrices, rows, columns, depth;
    i64 b_step, b_column;  // B's strides along the depth and along the columns

    __device__ i64 start_of(i64 split) const { return at_most(split * ceil_div(depth, splits), depth); }
};

// With an empty output there are no matrices.
DEVICE Product product(const Step &step) {
    const i64 splits = step.options[SPLITS];
    Product p = {operand(step, A), operand(step, B), operand(step, OUT),
                 operand(step, splits > 1 ? PARTIALS : OUT), splits};
    const bool transposed = step.options[TRANSPOSED];
    p.depth = p.a.last(), p.columns = transposed ? p.b.rows : p.b.rank > 1 ? p.b.last() : 1;
    p.b_step = transposed ? 1 : p.columns, p.b_column = transposed ? p.depth : 1;
    if (!p.out.size) return p;
    // A stack against one matrix is one tall product.
    p.rows = p.b.rank <= 2 ? p.out.size / p.columns : p.a.rank > 1 ? p.a.dim(p.a.rank - 2) : 1;
    p.matrices = p.out.size / p.columns / p.rows;
    return p;
}

DEVICE void find_factors(const Step &step, const Product &p, i64 matrix, i64 &a, i64 &b) {
    i64 matrices[2];
    locate(step.walk, matrix, matrices, 0, step.walk.rank);
    a = matrices[0] * p.rows * p.depth, b = matrices[1] * p.depth * p.columns;
}

DEVICE void store_sum(const Tensor &out, i64 i, float sum) { out.floats()[i] = sum; }
DEVICE void store_sum(const Tensor &out, i64 i, u64 sum) { store_bits(out, i, sum); }
DEVICE void store_sum(const Tensor &out, i64 i, u32 sum) { store_bits(out, i, sum); }

// A warp for each output, for few rows or columns when both operands run along the depth.
template <class T>
DEVICE void multiply_dots(const Step &step) {
    const Product p = product(step);
    for (i64 item = thread_index() / WARP; item < p.splits * p.out.size; item += thread_count() / WARP) {
        const i64 split = item / p.out.size, i = item % p.out.size, end = p.start_of(split + 1);
        i64 a, b;
        find_factors(step, p, i / p.columns / p.rows, a, b);
        a += i / p.columns % p.rows * p.depth, b += i % p.columns * p.b_column;
        T total = 0;
        for (i64 start = p.start_of(split); start < end; start += CHUNK * WARP) {
            T sum = 0;
            for (i64 k = start + lane_index(); k < end && k < start + CHUNK * WARP; k += WARP)
                sum += load_as<T>(p.a, a + k) * load_as<T>(p.b, b + k * p.b_step);
            total += sum;
        }
        total = warp_reduce<Sum>(total);
        if (lane_index() == 0) store_sum(p.sums, item, total);
    }
}

// A block for each square of the output.
template <class T>
DEVICE void multiply_squares(const Step &step) {
    const Product p = product(step);
    const i64 bands = ceil_div(p.rows, SIDE), strips = ceil_div(p.columns, SIDE);
    for (i64 item = blockIdx.x; item < p.splits * p.matrices * bands * strips; item += gridDim.x) {
        const i64 layer = item / strips / bands, top = item / strips % bands * SIDE,
                  left = item % strips * SIDE;
        const i64 split = layer / p.matrices, first = p.start_of(split);
        i64 a, b;
        find_factors(step, p, layer % p.matrices, a, b);
        a += top * p.depth + first, b += left * p.b_column + first * p.b_step;
        T totals[EACH][EACH] = {};
        multiply_square(Lines<T>{p.a, a, p.rows - top, p.depth, 1},
                        Lines<T>{p.b, b, p.columns - left, p.b_column, p.b_step}, p.rows - top,
                        p.start_of(split + 1) - first, totals);
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++) {
            const i64 row = top + own_row() + i / EACH, column = left + own_column() + i % EACH;
            if (row < p.rows && column < p.columns)
                store_sum(p.sums, (layer * p.rows + row) * p.columns + column, totals[i / EACH][i % EACH]);
        }
    }
}
