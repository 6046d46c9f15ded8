// NumPy's broadcasting.
#pragma once

#include "prelude.cuh"

// Where position `index` of the broadcast of `a` and `b` lies in each. The last `skipped` axes are
// left out, and positions are counted in units of them.
DEVICE void broadcast(const Tensor &a, const Tensor &b, int skipped, i64 index, i64 &in_a, i64 &in_b) {
    i64 a_stride = 1, b_stride = 1;
    in_a = in_b = 0;
    for (int back = skipped + 1; back <= a.rank || back <= b.rank; back++) {
        const i64 a_size = back <= a.rank ? a.dim(a.rank - back) : 1,
                  b_size = back <= b.rank ? b.dim(b.rank - back) : 1;
        const i64 size = a_size == 1 ? b_size : a_size, at = index % size;
        index /= size;
        in_a += a_size == 1 ? 0 : at * a_stride, in_b += b_size == 1 ? 0 : at * b_stride;
        a_stride *= a_size, b_stride *= b_size;
    }
}
