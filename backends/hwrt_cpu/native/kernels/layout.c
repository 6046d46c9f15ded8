// Reshape, Transpose, BroadcastTo and Slice, which are all one strided copy, and Concatenate.
#include "convert.h"
#include "transpose.h"
#include "walk.h"

enum { TURNED_ROWS = 64, TURNED_COLUMNS = 32 };

typedef struct {
    const char *from;
    char *to;
    int64_t width;  // the bytes of an element
    Walk walk;
    int across;  // the axis that is contiguous in the input, where that is not the innermost
} ViewCopy;

static void view_task(void *context, int64_t begin, int64_t end, int thread) {
    const ViewCopy *job = context;
    gather(&job->walk, job->width, job->from, begin, end - begin, job->to + begin * job->width);
}

// A tile of few rows is wider.
static int64_t turned_columns(const Walk *walk) {
    return TURNED_COLUMNS * max(1, TURNED_ROWS / walk->shape[0]);
}

// An item is a tile of the innermost axis and `across`, so that each cache line is used whole on both sides.
static void turning_task(void *context, int64_t begin, int64_t end, int thread) {
    const ViewCopy *job = context;
    const Walk *walk = &job->walk;
    const int64_t length = walk->shape[0], breadth = walk->shape[job->across], width = job->width;
    const int64_t most = turned_columns(walk), down = ceil_div(length, TURNED_ROWS),
                  over = ceil_div(breadth, most);
    int64_t between = 1;
    for (int axis = 1; axis < job->across; axis++) between *= walk->shape[axis];
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item % down * TURNED_ROWS, rows = min(TURNED_ROWS, length - row);
        const int64_t column = item / down % over * most, columns = min(most, breadth - column);
        const int64_t plane = item / down / over, to_stride = between * length;
        const int64_t start =
            (plane / between * breadth + column) * to_stride + plane % between * length + row;
        const char *from = job->from + seek(walk, start).offset * width;
        char *to = job->to + start * width;
        if (width == sizeof(float))
            transpose((const float *)from, walk->stride[0], (float *)to, to_stride, rows, columns);
        else
            for (int64_t i = 0; i < columns; i++)
                copy_run(width, from + i * width, walk->stride[0], rows, to + i * to_stride * width);
    }
}

// A slice of ragged rows may name a row that is not live in this run.
static bool stays_inside(Context *context, const Tensor *x, const Walk *walk, int64_t start) {
    int64_t lowest = start, highest = start;
    for (int axis = 0; axis < walk->rank; axis++) {
        const int64_t reach = (walk->shape[axis] - 1) * walk->stride[axis];
        lowest += min(reach, 0), highest += max(reach, 0);
    }
    if (lowest >= 0 && highest < x->size) return true;
    const int64_t row = extent(x, 1, x->rank);
    return in_range(context, lowest < 0 ? -ceil_div(-lowest, row) - x->shape[0] : highest / row, x->shape[0]);
}

// Its integers are where the view starts, how far that moves with each row of the input, and the strides.
static void copy_view(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *out = &operands[1];
    const int64_t start = options->integers[0] + options->integers[1] * x->shape[0];
    ViewCopy job = {
        .to = out->data, bytes_of(out->dtype, 1), strided(out->rank, out->shape, options->integers + 2)};
    if (x->size && x->data == out->data) return;  // a reshape that shares its input's memory
    if (!out->size || !stays_inside(context, x, &job.walk, start)) return;
    if (!(job.from = as_plain(context, x, out->dtype))) return;
    job.from += start * job.width;
    for (int axis = 1; axis < job.walk.rank && job.walk.stride[0] > 1; axis++)
        if (job.walk.stride[axis] == 1) job.across = axis;
    if (!job.across) {
        parallel_for(context->pool, out->size, 4 * grain_for(1), view_task, &job);
        return;
    }
    const int64_t length = job.walk.shape[0], breadth = job.walk.shape[job.across];
    const int64_t tiles = out->size / length / breadth * ceil_div(length, TURNED_ROWS) *
                          ceil_div(breadth, turned_columns(&job.walk));
    parallel_for(context->pool, tiles, 4 * grain_for(out->size / tiles), turning_task, &job);
}

// A row of the output is a piece of each input in turn.
typedef struct {
    const Tensor *inputs, *out;
    int64_t row, pieces[MAX_OPERANDS];  // their lengths
} Concatenation;

static void concatenation_task(void *context, int64_t begin, int64_t end, int thread) {
    const Concatenation *job = context;
    const DType dtype = job->out->dtype;
    int64_t row = begin / job->row, skipped = begin % job->row;
    for (int input = 0; begin < end; input++) {
        if (job->inputs + input == job->out) input = 0, row++;
        const int64_t length = job->pieces[input], count = min(length - skipped, end - begin);
        if (count > 0)
            read_as(dtype, &job->inputs[input], row * length + skipped, count,
                    job->out->data + bytes_of(dtype, begin));
        begin += max(count, 0), skipped = max(skipped - length, 0);
    }
}

// Its integer is the axis.
static void concatenate(Context *context, const Tensor *operands, const Options *options) {
    Concatenation job = {operands, &operands[options->inputs]};
    for (int i = 0; i < options->inputs; i++)
        job.row += job.pieces[i] = extent(&operands[i], (int)options->integers[0], operands[i].rank);
    parallel_for(context->pool, job.out->size, 4 * grain_for(1), concatenation_task, &job);
}
