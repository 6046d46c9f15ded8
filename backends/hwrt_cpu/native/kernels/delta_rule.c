// GatedDeltaRule. An item is a head, which goes through all the rows in their order.
//
// It applies the recurrence row by row, since the chunked form would round differently for each chunking of a
// prompt. The columns of a state do not interact, so a strip of them stays in the first-level cache for a run
// of rows. One pass over the strip updates it, reads the row's output, and reads what the next key recalls.
#include "folds.h"
#include "functions.h"
#include "recurrent_rows.h"

enum { DELTA_ROWS = 64, DELTA_STRIP = PANELS_AT_ONCE * LANES };

// A smaller decay counts as zero. It would make the state subnormal, which processors multiply slowly.
#define LEAST_DECAY 0x1p-100f

typedef struct {
    RecurrentRows rows;
    const float *qkv, *log_decay, *beta;
    float *state, *out;
    int64_t heads, key_heads, key_dim, value_dim;
    int64_t padded;  // value_dim in whole strips
    bool is_tiled;
    float *scratch;
    int64_t scratch_floats;  // for each thread
} DeltaRule;

// One head's part of a run of rows.
typedef struct {
    int64_t rows;
    bool is_new;            // whether it starts from zeros
    float *state;           // [key_dim][value_dim]
    float *strip;           // [key_dim][DELTA_STRIP]
    float *values;          // [row][padded], which the outputs replace
    float *queries, *keys;  // [row][key_dim], normalised
    float decay[DELTA_ROWS], beta[DELTA_ROWS];
    const float *next_state;  // which the thread will need next
} DeltaRun;

static void scale_to_length(const float *x, int64_t count, float length, float *restrict to) {
    const float factor = length / sqrtf(dot_of(x, x, count) + 1e-6f);
    for (int64_t i = 0; i < count; i++) to[i] = x[i] * factor;
}

static void load_delta_run(const DeltaRule *job, int64_t head, int64_t first, DeltaRun *run) {
    const int64_t key_dim = job->key_dim, value_dim = job->value_dim, key_width = job->key_heads * key_dim;
    const int64_t key_head = job->is_tiled ? head % job->key_heads : head / (job->heads / job->key_heads);
    for (int64_t r = 0; r < run->rows; r++) {
        const float *row = job->qkv + (first + r) * (2 * key_width + job->heads * value_dim);
        const float *q = row + key_head * key_dim, *v = row + 2 * key_width + head * value_dim;
        scale_to_length(q, key_dim, 1 / sqrtf((float)key_dim), run->queries + r * key_dim);
        scale_to_length(q + key_width, key_dim, 1, run->keys + r * key_dim);
        for (int64_t n = 0; n < job->padded; n += LANES)
            vf_store(run->values + r * job->padded + n,
                     n < value_dim ? vf_load_part(v + n, value_dim - n, 0) : vf_splat(0));
        const float decay = exponential(job->log_decay[(first + r) * job->heads + head]);
        run->decay[r] = decay < LEAST_DECAY ? 0 : decay;
        run->beta[r] = job->beta[(first + r) * job->heads + head];
    }
}

// Takes the strip at `column` through the run's rows. Only `columns` of its columns exist.
//
// Decoding waits for memory, so the first two passes each prefetch half of this strip's share of the next
// state.
INLINE void advance_strip(const DeltaRule *job, const DeltaRun *run, int64_t column, int64_t columns) {
    const int64_t key_dim = job->key_dim, value_dim = job->value_dim;
    float *const state = run->state + column, *const strip = run->strip;
    const float *const first_key = run->keys, *const wanted = run->next_state + column * key_dim;
    const bool is_new = run->is_new, is_whole = columns == DELTA_STRIP;
    vf recalled[PANELS_AT_ONCE];
    UNROLL for (int n = 0; n < PANELS_AT_ONCE; n++) recalled[n] = vf_splat(0);
    for (int64_t i = 0; i < key_dim; i++) {
        prefetch(wanted, 2 * i * DELTA_STRIP);
        UNROLL for (int n = 0; n < PANELS_AT_ONCE; n++) {
            const int64_t left = columns - n * LANES;
            const vf held = is_new || left <= 0 ? vf_splat(0) : vf_load_part(state + i * value_dim + n * LANES, left, 0);
            vf_store(strip + i * DELTA_STRIP + n * LANES, held);
            recalled[n] = vf_fma(vf_splat(first_key[i]), held, recalled[n]);
        }
    }

    for (int64_t r = 0; r < run->rows; r++) {
        const float *q = run->queries + r * key_dim, *k = run->keys + r * key_dim;
        const bool is_last = r + 1 == run->rows;
        const float *next_key = is_last ? k : k + key_dim;
        float *values = run->values + r * job->padded + column, *to = is_last && is_whole ? state : strip;
        const int64_t pitch = to == state ? value_dim : DELTA_STRIP;
        const vf decay = vf_splat(run->decay[r]);
        vf change[PANELS_AT_ONCE], read[PANELS_AT_ONCE];
        UNROLL for (int n = 0; n < PANELS_AT_ONCE; n++) {
            change[n] = vf_mul(vf_splat(run->beta[r]), vf_sub(vf_load(values + n * LANES), vf_mul(decay, recalled[n])));
            read[n] = recalled[n] = vf_splat(0);
        }
        for (int64_t i = 0; i < key_dim; i++, to += pitch) {
            const vf key = vf_splat(k[i]), query = vf_splat(q[i]), next = vf_splat(next_key[i]);
            if (!r) prefetch(wanted, 2 * (key_dim + i) * DELTA_STRIP);
            UNROLL for (int n = 0; n < PANELS_AT_ONCE; n++) {
                const vf held = vf_fma(key, change[n], vf_mul(decay, vf_load(strip + i * DELTA_STRIP + n * LANES)));
                vf_store(to + n * LANES, held);
                read[n] = vf_fma(query, held, read[n]), recalled[n] = vf_fma(next, held, recalled[n]);
            }
        }
        UNROLL for (int n = 0; n < PANELS_AT_ONCE; n++) vf_store(values + n * LANES, read[n]);
    }

    for (int64_t i = 0; !is_whole && i < key_dim; i++)
        memcpy(state + i * value_dim, strip + i * DELTA_STRIP, 4 * (size_t)columns);
}

static float *state_of(const DeltaRule *job, int64_t row, int64_t head) {
    return job->state + (job->rows.slots[row] * job->heads + head) * job->key_dim * job->value_dim;
}

static void delta_rule_task(void *context, int64_t begin, int64_t end, int thread) {
    const DeltaRule *job = context;
    const int64_t value_dim = job->value_dim, rows = job->rows.rows;
    DeltaRun run = {.strip = job->scratch + thread * job->scratch_floats};
    run.values = run.strip + job->key_dim * DELTA_STRIP;
    run.queries = run.values + DELTA_ROWS * job->padded;
    run.keys = run.queries + DELTA_ROWS * job->key_dim;
    for (int64_t head = begin; head < end; head++)
        for (int64_t first = 0; first < rows; first += run.rows) {
            run.rows = run_length(&job->rows, first, DELTA_ROWS);
            run.is_new = !job->rows.positions[first];
            run.state = state_of(job, first, head);
            run.next_state = first + run.rows < rows ? state_of(job, first + run.rows, head)
                                                     : state_of(job, 0, min(head + 1, job->heads - 1));
            load_delta_run(job, head, first, &run);
            int64_t column = 0;
            for (; column + DELTA_STRIP <= value_dim; column += DELTA_STRIP) advance_strip(job, &run, column, DELTA_STRIP);
            if (column < value_dim) advance_strip(job, &run, column, value_dim - column);
            for (int64_t r = 0; r < run.rows; r++)
                memcpy(job->out + ((first + r) * job->heads + head) * value_dim, run.values + r * job->padded,
                       4 * (size_t)value_dim);
        }
}

// Its integers are the count of key heads, and whether they are tiled.
static void gated_delta_rule(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *state = &operands[3];
    DeltaRule job = {
        .qkv = as_floats(context, &operands[0]),
        .log_decay = as_floats(context, &operands[1]),
        .beta = as_floats(context, &operands[2]),
        .state = (float *)state->data,
        .out = (float *)operands[6].data,
        .heads = state->shape[1],
        .key_heads = options->integers[0],
        .key_dim = state->shape[2],
        .value_dim = state->shape[3],
        .padded = round_up(state->shape[3], DELTA_STRIP),
        .is_tiled = options->integers[1] != 0,
    };
    job.scratch_floats = job.key_dim * DELTA_STRIP + DELTA_ROWS * (job.padded + 2 * job.key_dim);
    job.scratch = temporary(context, 4 * job.scratch_floats * pool_threads(context->pool));
    if (!open_recurrent_rows(context, operands + 3, &job.rows)) return;
    parallel_for(context->pool, job.heads, grain_for(job.rows.rows * job.key_dim * job.value_dim), delta_rule_task, &job);
}
