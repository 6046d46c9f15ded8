// LinearAttention. The columns of a head's state do not affect each other, so an item is a strip of them,
// which stays in the cache through all tokens.
#include "convert.h"

enum { STATE_VECTORS = 4, STATE_STRIP = STATE_VECTORS * LANES };

typedef struct {
    const float *q, *k, *v, *first_state, *log_decay, *beta;
    float *out, *state, *states;
    int64_t tokens, query_heads, key_heads, heads, output_heads, depth, width, decays;
    float scale;
} LinearHeads;

#define EACH_STATE_VECTOR(n, count) UNROLL for (int n = 0; n < STATE_VECTORS; n++) if (n * LANES < (count))

// `sums` becomes `vector` times a strip of the state, with each row decayed if `logs` is given.
INLINE void read_state(const LinearHeads *job, const float *state, const float *vector, const float *logs,
                       int64_t count, vf *sums) {
    float decay = 1;
    UNROLL for (int n = 0; n < STATE_VECTORS; n++) sums[n] = vf_splat(0);
    for (int64_t i = 0; i < job->depth; i++, state += job->width) {
        if (logs && i < job->decays) decay = expf(logs[i]);
        const vf factor = vf_splat(vector[i] * decay);
        EACH_STATE_VECTOR(n, count)
        sums[n] = vf_fma(factor, vf_load_part(state + n * LANES, count - n * LANES, 0), sums[n]);
    }
}

// Decays a strip of the state and adds `key` times `added`. `sums` becomes `query` times the result.
INLINE void update_state(const LinearHeads *job, float *state, const float *key, const float *query,
                         const float *logs, int64_t count, const vf *added, vf *sums) {
    vf decay = vf_splat(1);
    UNROLL for (int n = 0; n < STATE_VECTORS; n++) sums[n] = vf_splat(0);
    for (int64_t i = 0; i < job->depth; i++, state += job->width) {
        if (i < job->decays) decay = vf_splat(expf(logs[i]));
        const vf writing = vf_splat(key[i]), reading = vf_splat(query[i]);
        EACH_STATE_VECTOR(n, count) {
            const vf old = vf_load_part(state + n * LANES, count - n * LANES, 0);
            const vf row = vf_fma(writing, added[n], vf_mul(old, decay));
            vf_store_part(state + n * LANES, count - n * LANES, row);
            sums[n] = vf_fma(reading, row, sums[n]);
        }
    }
}

INLINE void follow_strip(const LinearHeads *shared, int64_t matrix, int64_t column, int64_t count) {
    const LinearHeads own_copy = *shared, *job = &own_copy;  // Stores to the state cannot change this one.
    const int64_t depth = job->depth, width = job->width, head = matrix % job->heads;
    const int64_t readers = job->output_heads / job->heads;
    float *state = job->state + matrix * depth * width + column;
    for (int64_t i = 0; i < depth; i++)
        memcpy(state + i * width, job->first_state + (matrix * depth + i) * width + column, 4 * count);
    for (int64_t at = 0; at < job->tokens; at++) {
        const int64_t token = matrix / job->heads * job->tokens + at, own = token * job->heads + head;
        const float *k = job->k + (token * job->key_heads + head * job->key_heads / job->heads) * depth;
        const float *logs = job->log_decay + own * job->decays, *v = job->v + own * width + column;
        vf added[STATE_VECTORS], sums[STATE_VECTORS];
        UNROLL for (int n = 0; n < STATE_VECTORS; n++) added[n] =
            n * LANES < count ? vf_load_part(v + n * LANES, count - n * LANES, 0) : vf_splat(0);
        if (job->beta) {
            read_state(job, state, k, logs, count, sums);
            EACH_STATE_VECTOR(n, count) added[n] = vf_mul(vf_splat(job->beta[own]), vf_sub(added[n], sums[n]));
        }
        for (int64_t reader = head * readers; reader < (head + 1) * readers; reader++) {
            const float *q =
                job->q + (token * job->query_heads + reader * job->query_heads / job->output_heads) * depth;
            float *out = job->out + (token * job->output_heads + reader) * width + column;
            if (reader == head * readers)
                update_state(job, state, k, q, logs, count, added, sums);
            else
                read_state(job, state, q, NULL, count, sums);
            EACH_STATE_VECTOR(n, count)
            vf_store_part(out + n * LANES, count - n * LANES, vf_mul(vf_splat(job->scale), sums[n]));
        }
        for (int64_t i = 0; job->states && i < depth; i++)
            memcpy(job->states + (own * depth + i) * width + column, state + i * width, 4 * count);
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
