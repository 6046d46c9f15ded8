// MatMul. B is (depth, columns) and not packed, so each task copies it, a block at a time, into
// float32 panels that a band of A's rows then shares.
#include "broadcast.h"
#include "convert.h"
#include "float_product.h"

enum { MATMUL_ROWS = 192, MATMUL_COLUMNS = 128, MATMUL_DEPTH = 128 };

typedef struct {
    float b[MATMUL_COLUMNS / LANES][MATMUL_DEPTH][LANES];
    float c[MATMUL_ROWS][MATMUL_COLUMNS];
} MatMulScratch;

typedef struct {
    const float *a;
    const Tensor *b;
    float *out;
    Broadcast stack;
    int64_t rows, depth, columns, bands, blocks;
    MatMulScratch *scratch;  // one for each thread
} MatMul;

static void gather_block(const MatMul *job, int64_t start, int64_t depth, int64_t columns,
                         MatMulScratch *to) {
    for (int64_t k = 0; k < depth; k++, start += job->columns) {
        float converted[MATMUL_COLUMNS];
        const float *row = converted;
        if (job->b->dtype == F32 && !job->b->packed)
            row = (const float *)job->b->data + start;
        else
            read_floats(job->b, start, columns, converted);
        for (int64_t n = 0; n < columns; n += LANES)
            vf_store(to->b[n / LANES][k], vf_load_part(row + n, columns - n, 0));
    }
}

static void matmul_task(void *context, int64_t begin, int64_t end, int thread) {
    const MatMul *job = context;
    MatMulScratch *scratch = &job->scratch[thread];
    for (int64_t item = begin; item < end; item++) {
        const int64_t matrix = item / job->blocks / job->bands;
        const int64_t row = item / job->blocks % job->bands * MATMUL_ROWS,
                      rows = min(MATMUL_ROWS, job->rows - row);
        const int64_t column = item % job->blocks * MATMUL_COLUMNS,
                      columns = min(MATMUL_COLUMNS, job->columns - column);
        const Cursor at = seek(&job->stack, matrix);
        for (int64_t k = 0; k < job->depth || k == 0; k += MATMUL_DEPTH) {
            const FloatProduct product = {
                .a = job->a + (at.offset[0] * job->rows + row) * job->depth + k,
                .a_stride = job->depth,
                .b = (const char *)scratch->b,
                .dtype = F32,
                .b_step = sizeof scratch->b[0][0],
                .b_panel = sizeof scratch->b[0],
                .depth = min(MATMUL_DEPTH, job->depth - k),
                .c = (float *)scratch->c,
                .c_stride = MATMUL_COLUMNS,
                .accumulate = k > 0,
            };
            gather_block(job, (at.offset[1] * job->depth + k) * job->columns + column, product.depth, columns,
                         scratch);
            float_product(&product, rows, ceil_div(columns, LANES));
        }
        for (int64_t r = 0; r < rows; r++)
            memcpy(job->out + (matrix * job->rows + row + r) * job->columns + column, scratch->c[r],
                   4 * (size_t)columns);
    }
}

static void matmul(Context *context, const Tensor *operands, double unused) {
    const Tensor *a = &operands[0], *b = &operands[1], *out = &operands[2];
    if (!out->size) return;
    MatMul job = {
        as_floats(context, a),
        b,
        (float *)out->data,
        broadcast(operands, 2),
        .rows = a->rank > 1 ? a->shape[a->rank - 2] : 1,
        .depth = last_axis(a),
        .columns = b->rank > 1 ? last_axis(b) : 1,
    };
    if (b->rank <= 2) job.rows = out->size / job.columns;  // A stack against one matrix is one tall product.
    job.bands = ceil_div(job.rows, MATMUL_ROWS), job.blocks = ceil_div(job.columns, MATMUL_COLUMNS);
    job.scratch = temporary(context, (int64_t)sizeof(MatMulScratch) * pool_threads(context->pool));
    if (context->fault.kind) return;
    const int64_t grain =
        grain_for(min(job.rows, MATMUL_ROWS) * ceil_div(min(job.columns, MATMUL_COLUMNS), LANES) * job.depth);
    parallel_for(context->pool, out->size / job.rows / job.columns * job.bands * job.blocks, grain,
                 matmul_task, &job);
}
