// TakeAlongAxis and Scatter. The integers of both are the axis, and then for Scatter the reduction.
#include "convert.h"
#include "walk.h"

typedef enum { REPLACE, SCATTER_ADD, SCATTER_MULTIPLY, SCATTER_MAX, SCATTER_MIN } ScatterReduction;

// Where the first `rank` axes of `part` lie in `whole`, with nothing counted for `axis`.
static Walk walk_within(const Tensor *whole, const Tensor *part, int rank, int axis) {
    int64_t strides[MAX_RANK] = {0};
    for (int at = 0; at < rank; at++) strides[at] = at == axis ? 0 : extent(whole, at + 1, whole->rank);
    return strided(rank, part->shape, strides);
}

// Makes a negative index count from the start. False if it is out of range.
static inline bool count_back(int64_t *index, int64_t length) {
    if (*index < 0 && *index >= -length) *index += length;
    return (uint64_t)*index < (uint64_t)length;
}

typedef struct {
    const Tensor *indices, *out;
    const char *x;
    Walk walk;
    int64_t length, stride;  // of the axis
    int64_t outside;         // an index that is out of range, if `has_fault`
    bool has_fault;
} Gathering;

static void take_along_task(void *context, int64_t begin, int64_t end, int thread) {
    Gathering *job = context;
    const int64_t width = bytes_of(job->out->dtype, 1), step = job->walk.stride[0];
    const int64_t length = job->length, stride = job->stride;
    int64_t indices[CHUNK];
    for (Cursor at = seek(&job->walk, begin); begin < end;) {
        const int64_t count = min(min(CHUNK, end - begin), job->walk.shape[0] - at.index[0]);
        const char *from = job->x + at.offset * width;
        char *to = job->out->data + begin * width;
        read_integers(job->indices, begin, count, indices);
        for (int64_t i = 0; i < count; i++) {
            int64_t index = indices[i];
            if (!count_back(&index, length)) {
                __atomic_store_n(&job->outside, index, __ATOMIC_RELAXED);
                __atomic_store_n(&job->has_fault, true, __ATOMIC_RELAXED);
                return;
            }
            const int64_t source = i * step + index * stride;
            if (width == 4)
                memcpy(to + 4 * i, from + 4 * source, 4);
            else
                copy_run(width, from + width * source, 0, 1, to + width * i);
        }
        advance(&job->walk, &at, count);
        begin += count;
    }
}

static void take_along_axis(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *indices = &operands[1], *out = &operands[2];
    const int axis = (int)options->integers[0];
    Gathering job = {indices,
                     out,
                     as_plain(context, x, out->dtype),
                     walk_within(x, out, x->rank, axis),
                     x->shape[axis],
                     extent(x, axis + 1, x->rank)};
    if (context->fault.kind) return;
    parallel_for(context->pool, out->size, grain_for(1), take_along_task, &job);
    if (job.has_fault) in_range(context, job.outside, job.length);
}

#define COMBINE(Type, value)                                         \
    for (int64_t i = 0; i < count; i++) {                            \
        const Type a = ((Type *)to)[i], b = ((const Type *)from)[i]; \
        ((Type *)to)[i] = (value);                                   \
    }                                                                \
    break

// Unless it only replaces, `dtype` is F32 or I64.
static inline void combine_run(ScatterReduction reduction, DType dtype, char *restrict to, const char *from,
                               int64_t count) {
    if (reduction == REPLACE) {
        copy_run(bytes_of(dtype, 1), from, count > 1, count, to);
    } else if (dtype == F32) {
        switch (reduction) {
        case SCATTER_ADD: COMBINE(float, a + b);
        case SCATTER_MULTIPLY: COMBINE(float, a *b);
        case SCATTER_MAX: COMBINE(float, larger(a, b));
        default: COMBINE(float, smaller(a, b));
        }
    } else {
        switch (reduction) {
        case SCATTER_ADD: COMBINE(uint64_t, a + b);
        case SCATTER_MULTIPLY: COMBINE(uint64_t, a *b);
        case SCATTER_MAX: COMBINE(int64_t, max(a, b));
        default: COMBINE(int64_t, min(a, b));
        }
    }
}

// One thread applies the updates, in their order. Those along the last axes that share an index go as one
// run.
static void scatter(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *given = &operands[1], *updates = &operands[2], *out = &operands[3];
    const int axis = (int)options->integers[0];
    const ScatterReduction reduction = (ScatterReduction)options->integers[1];
    const DType dtype = reduction == REPLACE || is_float(out->dtype) ? out->dtype : I64;
    int64_t *indices = as_integers(context, given);
    const char *from = as_plain(context, updates, dtype);
    char *to = dtype == out->dtype ? out->data : temporary(context, bytes_of(dtype, out->size));
    if (context->fault.kind) return;
    for (int64_t i = 0; i < given->size; i++)
        if (!count_back(&indices[i], x->shape[axis]) && !in_range(context, indices[i], x->shape[axis]))
            return;
    convert(context, x, dtype, to);

    int rank = x->rank;
    while (rank - 1 > axis && given->shape[rank - 1] == 1 && updates->shape[rank - 1] == x->shape[rank - 1])
        rank--;
    const int64_t run = extent(x, rank, x->rank), stride = extent(x, axis + 1, x->rank);
    const int64_t width = bytes_of(dtype, 1);
    const Walk places = walk_within(x, updates, rank, axis), picks = broadcast(given, rank, updates, rank);
    Cursor place = {0}, pick = {0};
    for (int64_t done = 0; done < updates->size;) {
        const int64_t count = min(places.shape[0] - place.index[0], picks.shape[0] - pick.index[0]);
        for (int64_t i = 0; i < count; i++, done += run) {
            const int64_t index = indices[pick.offset + i * picks.stride[0]];
            const int64_t offset = place.offset + i * places.stride[0] + index * stride;
            combine_run(reduction, dtype, to + offset * width, from + done * width, run);
        }
        advance(&places, &place, count), advance(&picks, &pick, count);
    }
    if (to != out->data) write_integers(out->dtype, out->data, (const int64_t *)to, out->size);
}
