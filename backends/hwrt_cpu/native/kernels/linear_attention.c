// LinearAttention. The columns of a head's state do not affect each other, so an item is a strip of them,
// which stays in the cache through all tokens.
#include <math.h>
#include <string.h>

#include "convert.h"

enum { STATE_STRIP = 64 };

typedef struct {
    const float *q, *k, *v, *first_state, *log_decay, *beta;
    float *out, *state, *states;
    int64_t tokens, query_heads, key_heads, heads, output_heads, depth, width, decays;
    float scale;
} LinearHeads;

// `sums` becomes `vector` times a strip of the state.
static inline void read_state(const LinearHeads *job, const float *state, const float *vector, int64_t count,
                              float *restrict sums) {
    for (int64_t j = 0; j < count; j++) sums[j] = 0;
    for (int64_t i = 0; i < job->depth; i++)
        for (int64_t j = 0; j < count; j++) sums[j] += vector[i] * state[i * job->width + j];
}

static inline __attribute__((always_inline)) void follow_strip(const LinearHeads *job, int64_t matrix,
                                                               int64_t column, int64_t count) {
    const int64_t depth = job->depth, width = job->width, head = matrix % job->heads;
    const int64_t readers = job->output_heads / job->heads;
    float *state = job->state + matrix * depth * width + column, added[STATE_STRIP], sums[STATE_STRIP];
    for (int64_t i = 0; i < depth; i++)
        memcpy(state + i * width, job->first_state + (matrix * depth + i) * width + column, 4 * count);
    for (int64_t at = 0; at < job->tokens; at++) {
        const int64_t token = matrix / job->heads * job->tokens + at, own = token * job->heads + head;
        const float *k = job->k + (token * job->key_heads + head * job->key_heads / job->heads) * depth;
        float decay = 1;
        for (int64_t i = 0; i < depth; i++) {
            if (i < job->decays) decay = expf(job->log_decay[own * job->decays + i]);
            for (int64_t j = 0; j < count; j++) state[i * width + j] *= decay;
        }
        memcpy(added, job->v + own * width + column, 4 * count);
        if (job->beta) {
            read_state(job, state, k, count, sums);
            for (int64_t j = 0; j < count; j++) added[j] = job->beta[own] * (added[j] - sums[j]);
        }
        for (int64_t i = 0; i < depth; i++) {
            const float key = k[i];
            for (int64_t j = 0; j < count; j++) state[i * width + j] += key * added[j];
        }
        for (int64_t i = 0; job->states && i < depth; i++)
            memcpy(job->states + (own * depth + i) * width + column, state + i * width, 4 * count);
        for (int64_t reader = head * readers; reader < (head + 1) * readers; reader++) {
            const int64_t query = token * job->query_heads + reader * job->query_heads / job->output_heads;
            float *out = job->out + (token * job->output_heads + reader) * width + column;
            read_state(job, state, job->q + query * depth, count, sums);
            for (int64_t j = 0; j < count; j++) out[j] = job->scale * sums[j];
        }
    }
}

static void linear_attention_task(void *context, int64_t begin, int64_t end, int thread) {
    const LinearHeads *job = context;
    const int64_t strips = ceil_div(job->width, STATE_STRIP);
    for (int64_t item = begin; item < end; item++) {
        const int64_t column = item % strips * STATE_STRIP;
        if (job->width - column >= STATE_STRIP)  // With a constant count, a strip's sums stay in registers.
            follow_strip(job, item / strips, column, STATE_STRIP);
        else
            follow_strip(job, item / strips, column, job->width - column);
    }
}

// Its integer is `keeps_states`, and its real the scale.
static void linear_attention(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *q = &operands[0], *k = &operands[1], *v = &operands[2], *out = &operands[options->inputs];
    LinearHeads job = {
        .q = as_floats(context, q),
        .k = as_floats(context, k),
        .v = as_floats(context, v),
        .first_state = as_floats(context, &operands[3]),
        .log_decay = as_floats(context, &operands[4]),
        .beta = optional_floats(context, operands, options, 5),
        .out = (float *)out[0].data,
        .state = (float *)out[1].data,
        .states = options->integers[0] ? (float *)out[2].data : NULL,
        .tokens = q->shape[1],
        .query_heads = q->shape[2],
        .key_heads = k->shape[2],
        .heads = v->shape[2],
        .output_heads = out->shape[2],
        .depth = k->shape[3],
        .width = v->shape[3],
        .decays = operands[4].shape[3],
        .scale = (float)options->reals[0],
    };
    if (context->fault.kind) return;
    parallel_for(context->pool, q->shape[0] * job.heads * ceil_div(job.width, STATE_STRIP),
                 grain_for(job.tokens * job.depth * min(job.width, STATE_STRIP)), linear_attention_task,
                 &job);
}
