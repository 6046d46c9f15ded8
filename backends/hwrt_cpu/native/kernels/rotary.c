// RopeAngles and Rope.
#include "convert.h"

typedef struct {
    const int64_t *positions;
    const float *frequencies;
    float *cos, *sin;
    int64_t half;
} Angles;

// In double precision: at position 100,000 a float32 angle is off by up to 0.004.
static void angles_task(void *context, int64_t begin, int64_t end, int thread) {
    const Angles *job = context;
    for (int64_t i = begin; i < end; i++) {
        const double angle = (double)job->positions[i / job->half] * job->frequencies[i % job->half];
        job->cos[i] = (float)cos(angle), job->sin[i] = (float)sin(angle);
    }
}

static void rope_angles(Context *context, const Tensor *operands, const Options *options) {
    Angles job = {as_integers(context, &operands[0]), as_floats(context, &operands[1]),
                  (float *)operands[2].data, (float *)operands[3].data, operands[1].size};
    if (!context->fault.kind) parallel_for(context->pool, operands[2].size, grain_for(16), angles_task, &job);
}

typedef struct {
    const float *x, *cos, *sin;
    float *out;
    int64_t width, half, head_dim;
    bool neighbours;
} Rotation;

// Pair i is (x[i * step], x[i * step + gap]).
INLINE void rotate(const float *x, const float *cos, const float *sin, float *restrict out, int64_t half,
                   int64_t step, int64_t gap) {
    for (int64_t i = 0; i < half; i++) out[i * step] = x[i * step] * cos[i] - x[i * step + gap] * sin[i];
    for (int64_t i = 0; i < half; i++)
        out[i * step + gap] = x[i * step + gap] * cos[i] + x[i * step] * sin[i];
}

static void rope_task(void *context, int64_t begin, int64_t end, int thread) {
    const Rotation *job = context;
    const int64_t half = job->half, kept = job->head_dim - 2 * half;
    for (int64_t row = begin; row < end; row++) {
        const float *cos = job->cos + row * half, *sin = job->sin + row * half;
        for (int64_t head = row * job->width; head < (row + 1) * job->width; head += job->head_dim) {
            if (kept) memcpy(job->out + head + 2 * half, job->x + head + 2 * half, 4 * (size_t)kept);
            if (job->neighbours)
                rotate(job->x + head, cos, sin, job->out + head, half, 2, 1);
            else
                rotate(job->x + head, cos, sin, job->out + head, half, 1, half);
        }
    }
}

// Its integers are whether pairs are neighbours, and the size of a head.
static void rope(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0];
    Rotation job = {
        as_floats(context, x),
        as_floats(context, &operands[1]),
        as_floats(context, &operands[2]),
        (float *)operands[3].data,
        x->shape[1],
        operands[1].shape[1],
        options->integers[1],
        options->integers[0] != 0,
    };
    if (!context->fault.kind) parallel_for(context->pool, x->shape[0], grain_for(job.width), rope_task, &job);
}
