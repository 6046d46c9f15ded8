// Finds the elements of a strided or broadcast view, in the view's own row-major order.
#pragma once

#include "../kernel.h"
#include "../vector/vector.h"

// Axis 0 is the innermost. Neighbouring axes that one stride crosses are merged, so runs are long.
typedef struct {
    int rank;
    int64_t shape[MAX_RANK], stride[MAX_RANK];
} Walk;

typedef struct {
    int64_t index[MAX_RANK], offset;
} Cursor;

static Walk strided(int rank, const int64_t *shape, const int64_t *strides) {
    Walk walk = {0};
    for (int axis = rank - 1; axis >= 0; axis--) {
        const int inner = walk.rank - 1;
        if (shape[axis] == 1) continue;
        if (walk.rank && strides[axis] == walk.stride[inner] * walk.shape[inner])
            walk.shape[inner] *= shape[axis];
        else
            walk.shape[walk.rank] = shape[axis], walk.stride[walk.rank++] = strides[axis];
    }
    if (!walk.rank) walk.shape[walk.rank++] = 1;
    return walk;
}

// The first `from_rank` axes of one tensor, repeated to fill the first `rank` of another, as NumPy does.
// Offsets count in units of the axes that are left out.
static Walk broadcast(const Tensor *from, int from_rank, const Tensor *to, int rank) {
    int64_t strides[MAX_RANK] = {0}, step = 1;
    for (int back = 1; back <= from_rank; step *= from->shape[from_rank - back++])
        if (from->shape[from_rank - back] != 1) strides[rank - back] = step;
    return strided(rank, to->shape, strides);
}

static Cursor seek(const Walk *walk, int64_t position) {
    Cursor cursor = {0};
    for (int axis = 0; axis < walk->rank && position; position /= walk->shape[axis++]) {
        cursor.index[axis] = position % walk->shape[axis];
        cursor.offset += cursor.index[axis] * walk->stride[axis];
    }
    return cursor;
}

// Moves on by `count` positions, which go no further than the end of the innermost axis.
static inline void advance(const Walk *walk, Cursor *cursor, int64_t count) {
    for (int axis = 0; axis < walk->rank; axis++, count = 1) {
        const bool wraps = cursor->index[axis] + count == walk->shape[axis];
        const int64_t move = wraps ? -cursor->index[axis] : count;
        cursor->index[axis] += move, cursor->offset += move * walk->stride[axis];
        if (!wraps) return;
    }
}

#define COPY_RUN(Type)                                                             \
    if (stride == 0)                                                               \
        for (int64_t i = 0; i < count; i++) ((Type *)to)[i] = *(const Type *)from; \
    else                                                                           \
        for (int64_t i = 0; i < count; i++) ((Type *)to)[i] = ((const Type *)from)[i * stride]

// Copies `count` elements of `width` bytes, which are `stride` elements apart, next to each other.
static inline void copy_run(int64_t width, const char *from, int64_t stride, int64_t count,
                            char *restrict to) {
    if (stride == 1) {
        memcpy(to, from, (size_t)(count * width));
        return;
    }
    switch (width) {
    case 1: COPY_RUN(uint8_t); break;
    case 2: COPY_RUN(uint16_t); break;
    case 4: COPY_RUN(uint32_t); break;
    default: COPY_RUN(uint64_t);
    }
}

// Copies the view's elements [start, start + count).
static void gather(const Walk *walk, int64_t width, const char *data, int64_t start, int64_t count,
                   char *to) {
    for (Cursor at = seek(walk, start); count > 0;) {
        const int64_t run = min(count, walk->shape[0] - at.index[0]);
        copy_run(width, data + at.offset * width, walk->stride[0], run, to);
        advance(walk, &at, run);
        count -= run, to += run * width;
    }
}
