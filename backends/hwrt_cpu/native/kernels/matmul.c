// MatMul: of floats in blocks, with ways of their own for one column, for a few rows, and for integers.
#include "blocked_product.h"
#include "convert.h"
#include "folds.h"
#include "walk.h"

enum { DOT_SPAN = 8192, FEW_ROWS = 3 };

typedef struct {
    const Tensor *right, *out;
    const void *a, *b;  // plain, in the dtype of the sums
    Walk a_stack, b_stack;
    int64_t matrices, rows, depth, columns;
    int64_t strip, strips;  // how an item cuts the columns, or for one column the depth
    void *sums;
} MatMul;

// Both count elements.
static int64_t a_start(const MatMul *job, int64_t matrix) {
    return seek(&job->a_stack, matrix).offset * job->rows * job->depth;
}
static int64_t b_start(const MatMul *job, int64_t matrix) {
    return seek(&job->b_stack, matrix).offset * job->depth * job->columns;
}

static Left matmul_left(const void *source, int64_t matrix) {
    const MatMul *job = source;
    return (Left){(const float *)job->a + a_start(job, matrix)};
}

static void matmul_gather(const void *source, const Block *block) {
    const MatMul *job = source;
    int64_t start = b_start(job, block->matrix) + block->k * job->columns + block->column;
    for (int64_t k = 0; k < block->depth; k++, start += job->columns) {
        float converted[BLOCK_COLUMNS];
        place_row(block, k, values_at(F32, job->right, start, block->columns, converted));
    }
}

// Adds `depth` rows of B, each times its value of `a`, in order.
INLINE void add_rows(float *restrict sums, const float *a, const float *b, int64_t stride, int64_t columns,
                     const int depth) {
    for (int64_t n = 0; n < columns; n += LANES) {
        vf sum = vf_load(sums + n);
        for (int k = 0; k < depth; k++)
            sum = vf_fma(vf_splat(a[k]), vf_load_part(b + k * stride + n, columns - n, 0), sum);
        vf_store(sums + n, sum);
    }
}

// B is read once, so it is read where it lies. The sums are those of `blocked_product`, to the bit.
static void few_rows_task(void *context, int64_t begin, int64_t end, int thread) {
    enum { STEP = 4 };
    const MatMul *job = context;
    const int64_t depth = job->depth, stride = job->columns;
    for (int64_t item = begin; item < end; item++) {
        const int64_t matrix = item / job->strips, column = item % job->strips * job->strip;
        const int64_t columns = min(job->strip, stride - column);
        const float *a = (const float *)job->a + a_start(job, matrix),
                    *b = (const float *)job->b + b_start(job, matrix) + column;
        float *out = (float *)job->out->data + matrix * job->rows * stride + column;
        for (int64_t first = 0; first < depth; first += BLOCK_DEPTH) {
            Chunk sums[FEW_ROWS];
            const int64_t last = min(first + BLOCK_DEPTH, depth);
            for (int64_t r = 0; r < job->rows; r++) memset(sums[r].floats, 0, 4 * (size_t)job->strip);
            for (int64_t k = first; k < last; k += k + STEP <= last ? STEP : 1)
                for (int64_t r = 0; r < job->rows; r++) {
                    if (k + STEP <= last)
                        add_rows(sums[r].floats, a + r * depth + k, b + k * stride, stride, columns, STEP);
                    else
                        add_rows(sums[r].floats, a + r * depth + k, b + k * stride, stride, columns, 1);
                }
            for (int64_t r = 0; r < job->rows; r++)
                for (int64_t n = 0; n < columns; n++)
                    out[r * stride + n] = first ? out[r * stride + n] + sums[r].floats[n] : sums[r].floats[n];
        }
    }
}

static void multiply_few_rows(Context *context, MatMul *job) {
    const int64_t share = ceil_div(job->columns, ceil_div(pool_threads(context->pool), job->matrices));
    job->b = job->right->data;
    job->strip = min(CHUNK, round_up(share, 4 * LANES)), job->strips = ceil_div(job->columns, job->strip);
    parallel_for(context->pool, job->matrices * job->strips, 4 * grain_for(job->strip * job->depth),
                 few_rows_task, job);
}

// An item is a span of one row's dot product.
static void dots_task(void *context, int64_t begin, int64_t end, int thread) {
    const MatMul *job = context;
    const int64_t items = job->rows * job->strips;
    for (int64_t matrix = begin / items; matrix * items < end; matrix++) {
        const float *a = (const float *)job->a + a_start(job, matrix),
                    *b = (const float *)job->b + b_start(job, matrix);
        for (int64_t item = max(begin - matrix * items, 0); item < min(end - matrix * items, items); item++) {
            const int64_t row = item / job->strips, k = item % job->strips * DOT_SPAN;
            ((float *)job->sums)[matrix * items + item] =
                dot_of(a + row * job->depth + k, b + k, min(DOT_SPAN, job->depth - k));
        }
    }
}

static void multiply_column(Context *context, MatMul *job) {
    float *out = (float *)job->out->data;
    job->b = as_floats(context, job->right);
    job->strips = ceil_div(job->depth, DOT_SPAN);
    job->sums = job->strips == 1 ? out : temporary(context, 4 * job->out->size * job->strips);
    if (context->fault.kind) return;
    parallel_for(context->pool, job->out->size * job->strips, 4 * grain_for(min(job->depth, DOT_SPAN) + 32),
                 dots_task, job);
    for (int64_t i = 0; job->strips > 1 && i < job->out->size; i++)
        out[i] = sum_of((const float *)job->sums + i * job->strips, job->strips);
}

// An item is a row of the output. Sums wrap around, so 32 bits are enough for any dtype but int64.
#define INTEGER_ROWS_TASK(name, Sum)                                                                         \
    static void name(void *context, int64_t begin, int64_t end, int thread) {                                \
        const MatMul *job = context;                                                                         \
        const int64_t depth = job->depth, columns = job->columns;                                            \
        for (int64_t row = begin; row < end; row++) {                                                        \
            const Sum *a = (const Sum *)job->a + a_start(job, row / job->rows) + row % job->rows * depth;    \
            const Sum *b = (const Sum *)job->b + b_start(job, row / job->rows);                              \
            Sum *restrict sums = memset((Sum *)job->sums + row * columns, 0, (size_t)columns * sizeof(Sum)); \
            if (columns == 1)                                                                                \
                for (int64_t k = 0; k < depth; k++) *sums += a[k] * b[k];                                    \
            else                                                                                             \
                for (int64_t k = 0; k < depth; k++)                                                          \
                    for (int64_t n = 0; n < columns; n++) sums[n] += a[k] * b[k * columns + n];              \
        }                                                                                                    \
    }

INTEGER_ROWS_TASK(narrow_rows_task, uint32_t)
INTEGER_ROWS_TASK(wide_rows_task, uint64_t)

static void multiply_integers(Context *context, MatMul *job, const Tensor *left) {
    const Tensor *out = job->out;
    const DType dtype = bytes_of(out->dtype, 1) == 1 ? I32 : out->dtype;
    job->a = as_plain(context, left, dtype), job->b = as_plain(context, job->right, dtype);
    job->sums = dtype == out->dtype ? out->data : temporary(context, bytes_of(dtype, out->size));
    if (context->fault.kind) return;
    parallel_for(context->pool, job->matrices * job->rows, 4 * grain_for(job->depth * job->columns),
                 dtype == I64 ? wide_rows_task : narrow_rows_task, job);
    if (dtype != out->dtype)
        convert(context, &(Tensor){job->sums, dtype, .size = out->size}, out->dtype, out->data);
}

static void matmul(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *a = &operands[0], *b = &operands[1], *out = &operands[2];
    const int stack = (int)max(max(a->rank, b->rank) - 2, 0);
    MatMul job = {
        b,
        out,
        .a_stack = broadcast(a, a->rank - 2, out, stack),
        .b_stack = broadcast(b, b->rank - 2, out, stack),
        .matrices = extent(out, 0, stack),
        .rows = a->rank > 1 ? a->shape[a->rank - 2] : 1,
        .depth = last_axis(a),
        .columns = b->rank > 1 ? last_axis(b) : 1,
    };
    if (!out->size || !job.depth) {
        memset(out->data, 0, (size_t)bytes_of(out->dtype, out->size));
        return;
    }
    if (b->size == job.depth * job.columns) job.rows *= job.matrices, job.matrices = 1;  // one tall product
    if (out->dtype != F32) {
        multiply_integers(context, &job, a);
    } else if (!(job.a = as_floats(context, a))) {
        return;
    } else if (job.columns == 1) {
        multiply_column(context, &job);
    } else if (job.rows <= FEW_ROWS && is_plain(F32, b)) {
        multiply_few_rows(context, &job);
    } else {
        blocked_product(context, (BlockedProduct){&job, matmul_left, matmul_gather, (float *)out->data,
                                                  job.matrices, job.rows, job.depth, job.columns});
    }
}
