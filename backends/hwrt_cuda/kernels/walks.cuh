// From a position in a walk to the places in its operands. `walks.py` has merged all the axes that it can.
#pragma once

#include "prelude.cuh"

// Over the axes from `first` up to `end`. The size of the first is not used, so it may be ragged.
template <int count>
DEVICE void locate(const Walk &walk, i64 position, i64 (&offsets)[count], int first, int end) {
#pragma unroll
    for (int n = 0; n < count; n++) offsets[n] = 0;
#pragma unroll 1
    for (int axis = end - 1; axis > first; axis--) {
        const i64 rest = position / walk.sizes[axis], at = position - rest * walk.sizes[axis];
#pragma unroll
        for (int n = 0; n < count; n++) offsets[n] += at * walk.strides[n][axis];
        position = rest;
    }
#pragma unroll
    for (int n = 0; n < count; n++) offsets[n] += position * walk.strides[n][first];
}

DEVICE i64 offset_of(const Walk &walk, i64 position, int first, int end) {
    i64 offsets[1];
    locate(walk, position, offsets, first, end);
    return offsets[0];
}

DEVICE i64 offset_of(const Walk &walk, i64 position) { return offset_of(walk, position, 0, walk.rank); }
