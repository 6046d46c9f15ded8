// The product on ordinary cores that MatMul, Conv2d and attention share.
//
// A block of 256 threads makes a square of 64 × 64 outputs, and a thread 4 × 4 of them. Both factors are 64
// lines along the depth, which go through shared memory in slices of 16. The next slice is fetched into
// registers while this one is multiplied.
#pragma once

#include "prelude.cuh"

enum { SIDE = 64, SLICE = 16, EACH = 4, SQUARE_THREADS = 256 };
enum { CHUNK = 256 };  // Partial sums of this many terms keep a long sum accurate.

// Where this thread's outputs start in the square. Sixteen neighbouring lanes have the same rows.
DEVICE int own_row() { return threadIdx.x / SLICE * EACH; }
DEVICE int own_column() { return threadIdx.x % SLICE * EACH; }

// What a thread fetches of each slice of a factor: one depth of four lines. Neighbouring threads read
// neighbouring values, whichever way the factor is stored.
struct Share {
    bool along_depth;

    __device__ int depth() const { return along_depth ? threadIdx.x % SLICE : threadIdx.x / SLICE; }
    __device__ int line(int i) const {
        return (along_depth ? threadIdx.x / SLICE : threadIdx.x % SLICE) + SLICE * i;
    }
};

// A factor that is a matrix in a tensor. Lines past its edge are zeros.
template <class T>
struct Lines {
    const Tensor &tensor;
    i64 start, count, line_stride, depth_stride;

    __device__ Share share() const { return {depth_stride == 1}; }
    __device__ void fetch(i64 k, T (&to)[EACH]) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int line = share().line(i);
            if (line < count) to[i] = load_as<T>(tensor, start + line * line_stride + k * depth_stride);
        }
    }
};

template <class T>
struct Slices {
    Four<T> of[2][SLICE][SIDE / EACH + 1];  // the left factor's and the right's, as [depth][line], padded
};

// Adds the terms from `first` up to `end`. The whole block must call it. Rows from `rows` on are left out.
template <class T, class Left, class Right>
DEVICE void add_square(Slices<T> &slices, const Left &left, const Right &right, i64 rows, i64 first, i64 end,
                       T (&sums)[EACH][EACH]) {
    const Share shares[2] = {left.share(), right.share()};
    T fetched[2][EACH];
#pragma unroll 1
    for (i64 next = first; next < end + SLICE; next += SLICE) {
        if (next > first) {
            __syncthreads();  // Everyone has left the slice before.
#pragma unroll
            for (int i = 0; i < 2 * EACH; i++)
                ((T *)slices.of[i / EACH][shares[i / EACH].depth()])[shares[i / EACH].line(i % EACH)] =
                    fetched[i / EACH][i % EACH];
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 2 * EACH; i++) fetched[i / EACH][i % EACH] = 0;
        if (next + shares[0].depth() < end) left.fetch(next + shares[0].depth(), fetched[0]);
        if (next + shares[1].depth() < end) right.fetch(next + shares[1].depth(), fetched[1]);
        if (next == first || own_row() >= rows) continue;
#pragma unroll 8
        for (int k = 0; k < SLICE; k++) {
            const Four<T> a = slices.of[0][k][own_row() / EACH], b = slices.of[1][k][own_column() / EACH];
#pragma unroll
            for (int row = 0; row < EACH; row++)
#pragma unroll
                for (int column = 0; column < EACH; column++) sums[row][column] += a.at[row] * b.at[column];
        }
    }
}

// The same over a whole depth, however long.
template <class T, class Left, class Right>
DEVICE void multiply_square(const Left &left, const Right &right, i64 rows, i64 depth,
                            T (&totals)[EACH][EACH]) {
    __shared__ Slices<T> slices;
    for (i64 first = 0; first < depth; first += CHUNK) {
        T sums[EACH][EACH] = {};
        add_square(slices, left, right, rows, first, at_most(first + CHUNK, depth), sums);
#pragma unroll
        for (int i = 0; i < EACH * EACH; i++) totals[i / EACH][i % EACH] += sums[i / EACH][i % EACH];
    }
}
