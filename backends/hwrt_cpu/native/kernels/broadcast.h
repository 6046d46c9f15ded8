// Walks an output in order, and two inputs with it, by NumPy's broadcasting.
#pragma once

#include "../kernel.h"

// Axis 0 is the innermost. Neighbouring axes that both inputs cross alike are merged into one.
typedef struct {
    int rank;
    int64_t shape[MAX_RANK], stride[2][MAX_RANK];
} Broadcast;

typedef struct {
    int64_t index[MAX_RANK], offset[2];
} Cursor;

// Covers all but the last `skipped` axes of each input, and counts strides in units of those axes.
static Broadcast broadcast(const Tensor inputs[2], int skipped) {
    Broadcast b = {0};
    int64_t step[2] = {1, 1};
    for (int back = skipped + 1; back <= max(inputs[0].rank, inputs[1].rank); back++) {
        int64_t size[2], stride[2];
        for (int i = 0; i < 2; i++) {
            size[i] = back <= inputs[i].rank ? inputs[i].shape[inputs[i].rank - back] : 1;
            stride[i] = size[i] == 1 ? 0 : step[i];
            step[i] *= size[i];
        }
        const int64_t length = size[0] == 1 ? size[1] : size[0];
        if (length == 1) continue;
        const int inner = b.rank - 1;
        if (b.rank && stride[0] == b.stride[0][inner] * b.shape[inner] &&
            stride[1] == b.stride[1][inner] * b.shape[inner]) {
            b.shape[inner] *= length;
        } else {
            b.shape[b.rank] = length, b.stride[0][b.rank] = stride[0], b.stride[1][b.rank] = stride[1];
            b.rank++;
        }
    }
    if (!b.rank) b.shape[b.rank++] = 1;
    return b;
}

static Cursor seek(const Broadcast *b, int64_t position) {
    Cursor cursor = {0};
    for (int axis = 0; axis < b->rank; position /= b->shape[axis++]) {
        cursor.index[axis] = position % b->shape[axis];
        for (int i = 0; i < 2; i++) cursor.offset[i] += cursor.index[axis] * b->stride[i][axis];
    }
    return cursor;
}

// Moves on by `count` positions, which go no further than the end of the innermost axis.
static inline void advance(const Broadcast *b, Cursor *cursor, int64_t count) {
    for (int axis = 0; axis < b->rank; axis++, count = 1) {
        const bool wraps = cursor->index[axis] + count == b->shape[axis];
        const int64_t move = wraps ? -cursor->index[axis] : count;
        cursor->index[axis] += move;
        for (int i = 0; i < 2; i++) cursor->offset[i] += move * b->stride[i][axis];
        if (!wraps) return;
    }
}
