// Lstm, Gru and Rnn.
//
// A track is one direction of a group of sequences, longest first, so those that still run are its first
// rows. It multiplies the inputs of a few steps by the weight in one product, and then takes those steps.
// Where there are enough tracks, each stays on one thread and waits for no other. Else the threads share the
// hidden units of each step, and so each keeps its part of the recurrence in its own cache.
//
// Every sum is a chain of `float_product.h`, so none of these choices changes a bit.
#include <stdlib.h>

#include "projection.h"

enum {
    TRACK_ROWS = 48,            // the most sequences in a track
    PROJECTED_ROWS = 96,        // the most rows of inputs in one product
    UNITS = WIDEST_STRIP,       // the hidden units whose gates are computed together
    SHARED_PRODUCTS = 1 << 15,  // the least work in a step that is worth a thread
};

typedef enum { PLAIN_CELL, LSTM_CELL, GRU_CELL, GRU_RESET_FIRST_CELL } Cell;

// In the order of `hwrt.bricks.RNN_ACTIVATIONS`.
typedef enum {
    GATE_SIGMOID,
    GATE_TANH,
    GATE_RELU,
    GATE_SOFTSIGN,
    GATE_SOFTPLUS,
    GATE_AFFINE,
    GATE_LEAKY_RELU,
    GATE_THRESHOLDED_RELU,
    GATE_SCALED_TANH,
    GATE_HARD_SIGMOID,
    GATE_ELU,
} GateFunctionKind;

typedef struct {
    GateFunctionKind kind;
    float alpha, beta;
} GateFunction;

// A matrix in panels: `whole` of them at `panels`, and any others at `rest`.
typedef struct {
    const char *panels, *rest;
    DType dtype;
    int64_t whole, depth;
} PanelMatrix;

typedef struct {
    int64_t length, row;
} Sequence;

typedef struct {
    Cell cell;
    bool input_forget, is_reversed, batch_first;
    float clip;
    GateFunction functions[2][3];
    int64_t steps, batch, width, hidden, gates, directions, groups;
    const float *x, *bias, *firsts[2], *peepholes;
    PanelMatrix weights[2], recurrences[2];
    const Sequence *sequences;  // longest first; group g has those at g, g + groups and so on
    float *out, *lasts[2];
    Pool *pool;  // NULL if each track stays on one thread
    float *room;
    int64_t room_size;
    int64_t pitch, given_pitch;  // of a row of a state, and of a row of projected inputs
} Recurrent;

typedef struct {
    const Recurrent *job;
    int64_t direction, rows, turn;  // `rows` counts those that still run, and `turn` the steps taken
    Sequence sequences[TRACK_ROWS];
    float *inputs, *projected;
    int64_t projected_rows;
    const float *given;  // this step's rows of `projected`
    float *h, *next_h;
    float *c, *kept;  // A Gru that resets first has r * h in `c`, and its update gate in `kept`.
    int64_t shares, units;
    bool is_second_half;  // of a step of such a Gru
} Track;

// The sums of a few units' gates. A gate may start in the middle of a panel, so a row has one to spare.
typedef struct {
    _Alignas(ALIGNMENT) float values[4][TRACK_ROWS][UNITS + LANES];
} GateSums;

// `to` gets `rows` rows of the products with `count` panels from `first` on.
static void multiply_panels(const PanelMatrix *matrix, int64_t first, int64_t count, const float *x,
                            int64_t pitch, int64_t rows, float *to, int64_t to_pitch) {
    const int64_t bytes = bytes_of(matrix->dtype, LANES * matrix->depth);
    const int64_t whole = max(0, min(count, matrix->whole - first));
    FloatProduct product = {.a = x,
                            .a_stride = pitch,
                            .dtype = matrix->dtype,
                            .depth = matrix->depth,
                            .c = to,
                            .c_stride = to_pitch};
    if (whole) product.b = matrix->panels + first * bytes, strip_product(product, rows, whole);
    if (whole == count) return;
    product.b = matrix->rest + (first + whole - matrix->whole) * bytes, product.c += whole * LANES;
    strip_product(product, rows, count - whole);
}

// The matrices of a stack. What is not in panels already goes into a temporary.
static void open_matrices(Context *context, const Tensor *stack, PanelMatrix *matrices) {
    Tensor floats = *stack;
    if (in_blocks(stack->dtype))
        floats.data = (char *)as_floats(context, stack), floats.dtype = F32, floats.packed = false;
    const int64_t rows = stack->shape[1], depth = stack->shape[2], whole = floats.packed ? rows / LANES : 0;
    const int64_t left = rows - whole * LANES, bytes = bytes_of(floats.dtype, round_up(left, LANES) * depth);
    char *spare = temporary(context, stack->shape[0] * bytes);
    floats.packed = false;
    for (int64_t at = 0; at < stack->shape[0] && !context->fault.kind; at++) {
        matrices[at] = (PanelMatrix){floats.data + bytes_of(floats.dtype, at * rows * depth), NULL,
                                     floats.dtype, whole, depth};
        if (left) matrices[at].rest = strip_of(&floats, at * rows + whole * LANES, left, spare + at * bytes);
    }
}

#define EACH_UNIT(value)                  \
    for (int64_t i = 0; i < count; i++) { \
        const float x = values[i];        \
        values[i] = (value);              \
    }                                     \
    break

static void apply_rare_function(GateFunction function, float *values, int64_t count) {
    const float alpha = function.alpha, beta = function.beta;
    switch (function.kind) {
    case GATE_RELU: EACH_UNIT(at_least(x, 0));
    case GATE_AFFINE: EACH_UNIT(x * alpha + beta);
    case GATE_LEAKY_RELU: EACH_UNIT(choose(x > 0, x, x * alpha));
    case GATE_THRESHOLDED_RELU: EACH_UNIT(choose(x > alpha, x, 0));
    case GATE_SCALED_TANH: EACH_UNIT(alpha * hyperbolic_tangent(x * beta));
    case GATE_HARD_SIGMOID: EACH_UNIT(clamp(x * alpha + beta, 0, 1));
    case GATE_ELU: EACH_UNIT(choose(x > 0, x, alpha * exponential_less_one(clamp(x, -87, 0))));
    case GATE_SOFTSIGN: EACH_UNIT(x / (1 + fabsf(x)));
    default: EACH_UNIT(softplus(x));
    }
}

static void apply_function(GateFunction function, float clip, float *values, int64_t count) {
    for (int64_t i = 0; clip && i < count; i++) values[i] = clamp(values[i], -clip, clip);
    switch (function.kind) {
    case GATE_SIGMOID: EACH_UNIT(sigmoid_times(x, 1));
    case GATE_TANH: EACH_UNIT(hyperbolic_tangent(x));
    default: apply_rare_function(function, values, count);
    }
}

static inline void add_to(float *restrict sums, const float *added, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += added[i];
}

static inline void add_products(float *restrict sums, const float *a, const float *b, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += a[i] * b[i];
}

// These three take one row's `count` units from `unit` on. `sums` has each gate's product with the
// recurrence.
static void lstm_units(const Track *track, int64_t row, int64_t unit, int64_t count, float *const *sums) {
    const Recurrent *job = track->job;
    const GateFunction *functions = job->functions[track->direction];
    const int64_t hidden = job->hidden;
    const float *peepholes = job->peepholes ? job->peepholes + 3 * track->direction * hidden + unit : NULL;
    float *restrict taken = sums[0], *restrict shown = sums[1], *restrict kept = sums[2],
                    *restrict new = sums[3];
    float *restrict c = track->c + row * job->pitch + unit, *restrict h =
                                                                track->next_h + row * job->pitch + unit;
    for (int gate = 0; gate < 4; gate++)
        add_to(sums[gate], track->given + row * job->given_pitch + gate * hidden + unit, count);
    if (peepholes)
        add_products(taken, peepholes, c, count), add_products(kept, peepholes + 2 * hidden, c, count);
    apply_function(functions[0], job->clip, taken, count);
    if (job->input_forget)
        for (int64_t i = 0; i < count; i++) kept[i] = 1 - taken[i];
    else
        apply_function(functions[0], job->clip, kept, count);
    apply_function(functions[1], job->clip, new, count);
    for (int64_t i = 0; i < count; i++) new[i] = c[i] = kept[i] * c[i] + taken[i] * new[i];
    if (peepholes) add_products(shown, peepholes + hidden, c, count);
    apply_function(functions[0], job->clip, shown, count);
    apply_function(functions[2], 0, new, count);
    for (int64_t i = 0; i < count; i++) h[i] = shown[i] * new[i];
}

static void gru_units(const Track *track, int64_t row, int64_t unit, int64_t count, float *const *sums) {
    const Recurrent *job = track->job;
    const GateFunction *functions = job->functions[track->direction];
    const int64_t hidden = job->hidden, at = row * job->pitch + unit;
    const float *given = track->given + row * job->given_pitch + unit, *h = track->h + at, *kept = sums[0];
    for (int gate = 0; gate < 2 && !track->is_second_half; gate++) {
        add_to(sums[gate], given + gate * hidden, count);
        apply_function(functions[0], job->clip, sums[gate], count);
    }
    float *new = sums[2];
    if (job->cell == GRU_CELL) {
        if (job->bias) add_to(new, job->bias + (6 * track->direction + 5) * hidden + unit, count);
        for (int64_t i = 0; i < count; i++) new[i] *= sums[1][i];
    } else if (track->is_second_half) {
        kept = track->kept + at;
    } else {
        for (int64_t i = 0; i < count; i++) track->c[at + i] = sums[1][i] * h[i];
        memcpy(track->kept + at, kept, 4 * (size_t)count);
        return;
    }
    add_to(new, given + 2 * hidden, count);
    apply_function(functions[1], job->clip, new, count);
    for (int64_t i = 0; i < count; i++) track->next_h[at + i] = kept[i] * h[i] + (1 - kept[i]) * new[i];
}

static void plain_units(const Track *track, int64_t row, int64_t unit, int64_t count, float *const *sums) {
    const Recurrent *job = track->job;
    add_to(sums[0], track->given + row * job->given_pitch + unit, count);
    apply_function(job->functions[track->direction][0], job->clip, sums[0], count);
    memcpy(track->next_h + row * job->pitch + unit, sums[0], 4 * (size_t)count);
}

// The row of `x` and of the output that a sequence has at a step.
static inline int64_t row_at(const Recurrent *job, Sequence sequence, int64_t step) {
    return job->batch_first ? sequence.row * job->steps + step : step * job->batch + sequence.row;
}

static inline int64_t row_in_turn(const Track *track, int64_t row, int64_t turn) {
    const Sequence sequence = track->sequences[row];
    const bool is_reversed = track->direction || track->job->is_reversed;
    return row_at(track->job, sequence, is_reversed ? sequence.length - 1 - turn : turn);
}

// An item is a share of the hidden units. Every other step goes through the recurrence backwards, and so
// starts with the part that is still in the cache.
static void step_task(void *context, int64_t begin, int64_t end, int thread) {
    const Track *track = context;
    const Recurrent *job = track->job;
    const int64_t hidden = job->hidden, blocks = ceil_div(hidden, track->units);
    const int64_t first = begin * blocks / track->shares, last = end * blocks / track->shares - 1;
    const bool is_backwards = track->turn & 1,
               is_first_half = job->cell == GRU_RESET_FIRST_CELL && !track->is_second_half;
    const int64_t first_gate = track->is_second_half ? 2 : 0, last_gate = is_first_half ? 1 : job->gates - 1;
    GateSums sums;
    for (int64_t block = first; block <= last; block++) {
        const int64_t unit = (is_backwards ? first + last - block : block) * track->units;
        const int64_t count = min(track->units, hidden - unit);
        for (int64_t nth = first_gate; nth <= last_gate; nth++) {
            const int64_t gate = is_backwards ? first_gate + last_gate - nth : nth,
                          start = gate * hidden + unit;
            multiply_panels(&job->recurrences[track->direction], start / LANES,
                            ceil_div(start % LANES + count, LANES),
                            track->is_second_half ? track->c : track->h, job->pitch, track->rows,
                            *sums.values[gate], UNITS + LANES);
        }
        for (int64_t row = 0; row < track->rows; row++) {
            float *own[4];
            for (int gate = 0; gate < 4; gate++)
                own[gate] = sums.values[gate][row] + (gate * hidden + unit) % LANES;
            (job->cell == LSTM_CELL    ? lstm_units
             : job->cell == PLAIN_CELL ? plain_units
                                       : gru_units)(track, row, unit, count, own);
            if (is_first_half) continue;
            float *out = job->out +
                         (row_in_turn(track, row, track->turn) * job->directions + track->direction) * hidden;
            memcpy(out + unit, track->next_h + row * job->pitch + unit, 4 * (size_t)count);
        }
    }
}

// An item is a strip of the weight. It adds both biases, but for the one that a Gru's reset gate multiplies.
static void project_inputs_task(void *context, int64_t begin, int64_t end, int thread) {
    const Track *track = context;
    const Recurrent *job = track->job;
    const int64_t outputs = job->gates * job->hidden,
                  with_both = job->cell == GRU_CELL ? 2 * job->hidden : outputs;
    for (int64_t first = begin * WIDEST_STRIP; first < end * WIDEST_STRIP; first += WIDEST_STRIP) {
        const int64_t count = min(WIDEST_STRIP, outputs - first);
        multiply_panels(&job->weights[track->direction], first / LANES, ceil_div(count, LANES), track->inputs,
                        job->width, track->projected_rows, track->projected + first, job->given_pitch);
        if (!job->bias) continue;
        const float *own = job->bias + 2 * track->direction * outputs + first;
        float bias[WIDEST_STRIP];
        for (int64_t i = 0; i < count; i++)
            bias[i] = first + i < with_both ? own[i] + own[outputs + i] : own[i];
        for (int64_t row = 0; row < track->projected_rows; row++)
            add_to(track->projected + row * job->given_pitch + first, bias, count);
    }
}

static void for_each_item(Track *track, int64_t count, int64_t grain, Task *task) {
    if (track->job->pool)
        parallel_for(track->job->pool, count, grain, task, track);
    else
        task(track, 0, count, 0);
}

// Projects the inputs of as many turns as fit, from the next one on. Returns the turn after those.
static int64_t project_inputs(Track *track) {
    const Recurrent *job = track->job;
    const int64_t left = track->sequences[0].length - track->turn;
    const int64_t end = track->turn + ceil_div(left, ceil_div(left, PROJECTED_ROWS / track->rows));
    track->projected_rows = 0;
    for (int64_t turn = track->turn; turn < end; turn++)
        for (int64_t row = 0; row < track->rows && turn < track->sequences[row].length; row++)
            memcpy(track->inputs + track->projected_rows++ * job->width,
                   job->x + row_in_turn(track, row, turn) * job->width, 4 * (size_t)job->width);
    const int64_t grain = ceil_div(TASK_PRODUCTS, max(1, track->projected_rows * job->width * WIDEST_STRIP));
    for_each_item(track, ceil_div(job->gates * job->hidden, WIDEST_STRIP), grain, project_inputs_task);
    track->given = track->projected;
    return end;
}

// Gives the states of a sequence that has ended, and clears the rest of its output.
static void finish_sequence(const Track *track, int64_t row) {
    const Recurrent *job = track->job;
    const Sequence sequence = track->sequences[row];
    const int64_t hidden = job->hidden, at = (track->direction * job->batch + sequence.row) * hidden;
    memcpy(job->lasts[0] + at, track->h + row * job->pitch, 4 * (size_t)hidden);
    if (job->cell == LSTM_CELL) memcpy(job->lasts[1] + at, track->c + row * job->pitch, 4 * (size_t)hidden);
    for (int64_t step = sequence.length; step < job->steps; step++)
        memset(job->out + (row_at(job, sequence, step) * job->directions + track->direction) * hidden, 0,
               4 * (size_t)hidden);
}

static void run_track(const Recurrent *job, int64_t direction, int64_t group, float *room) {
    const int64_t hidden = job->hidden, state_size = ceil_div(job->batch, job->groups) * job->pitch;
    const int64_t threads = job->pool ? pool_threads(job->pool) : 1;
    Track track = {job,
                   direction,
                   .h = room,
                   .next_h = room + state_size,
                   .c = room + 2 * state_size,
                   .kept = room + 3 * state_size,
                   .projected = room + 4 * state_size};
    track.inputs = track.projected + PROJECTED_ROWS * job->given_pitch;
    for (int64_t at = group; at < job->batch; at += job->groups, track.rows++) {
        const Sequence sequence = track.sequences[track.rows] = job->sequences[at];
        for (int state = 0; state < 2; state++) {
            float *to = (state ? track.c : track.h) + track.rows * job->pitch;
            if (job->firsts[state])
                memcpy(to, job->firsts[state] + (direction * job->batch + sequence.row) * hidden,
                       4 * (size_t)hidden);
            else
                memset(to, 0, 4 * (size_t)hidden);
        }
    }
    for (int64_t projected_turns = 0;; track.turn++) {
        while (track.rows && track.sequences[track.rows - 1].length == track.turn)
            finish_sequence(&track, --track.rows);
        if (!track.rows) return;
        if (track.turn == projected_turns) projected_turns = project_inputs(&track);
        track.shares = max(1, min(threads, track.rows * job->gates * hidden * hidden / SHARED_PRODUCTS));
        track.units = hidden >= track.shares * UNITS ? UNITS : UNITS / 2;
        track.shares = min(track.shares, ceil_div(hidden, track.units));
        for (int half = 0; half <= (job->cell == GRU_RESET_FIRST_CELL); half++) {
            track.is_second_half = half;
            for_each_item(&track, track.shares, 1, step_task);
        }
        float *const used = track.h;
        track.h = track.next_h, track.next_h = used, track.given += track.rows * job->given_pitch;
    }
}

static void tracks_task(void *context, int64_t begin, int64_t end, int thread) {
    const Recurrent *job = context;
    for (int64_t item = begin; item < end; item++)
        run_track(job, item / job->groups, item % job->groups, job->room + thread * job->room_size);
}

static int longer_first(const void *a, const void *b) {
    const Sequence *first = a, *second = b;
    const int64_t order =
        first->length != second->length ? second->length - first->length : first->row - second->row;
    return (order > 0) - (order < 0);
}

// The sequences in order of length, or NULL after a fault.
static const Sequence *sorted_sequences(Context *context, const Recurrent *job, const Tensor *lengths) {
    Sequence *sequences = temporary(context, job->batch * (int64_t)sizeof *sequences);
    for (int64_t row = 0; sequences && row < job->batch; row++) {
        sequences[row] = (Sequence){job->steps, row};
        if (lengths) read_integers(lengths, row, 1, &sequences[row].length);
        if (!in_range(context, sequences[row].length, job->steps + 1)) return NULL;
    }
    if (sequences && lengths) qsort(sequences, (size_t)job->batch, sizeof *sequences, longer_first);
    return sequences;
}

// Chooses the groups of sequences. Returns whether the threads are to share each step of each track.
static bool plan_tracks(Recurrent *job, int64_t threads) {
    const int64_t weights = job->gates * job->hidden * job->hidden,
                  wanted = ceil_div(threads, job->directions);
    // Each group reads all of the recurrence in each step, so a large one is worth that only for a tile of
    // rows.
    const int64_t most = weights < 2 * SHARED_PRODUCTS ? job->batch : job->batch / FLOAT_TILE_ROWS;
    job->groups = ceil_div(job->batch, TRACK_ROWS);
    if (most >= wanted) job->groups = min(job->batch, round_up(job->groups, wanted));
    const int64_t tracks = job->directions * job->groups;
    return tracks < threads &&
           tracks <= max(1, ceil_div(job->batch, job->groups) * weights / SHARED_PRODUCTS / 2);
}

// Its integers are whether it runs in reverse alone, `batch_first`, the brick's own flag, and then the kind
// and the bits of the alpha and beta of each activation. Its real is the clip, or 0.
static void recur(Context *context, const Tensor *operands, const Options *options, Cell cell) {
    const Tensor *x = &operands[0], *recurrence = &operands[2], *outputs = operands + options->inputs;
    const int64_t *integers = options->integers;
    const int states = cell == LSTM_CELL ? 2 : 1, functions = cell == LSTM_CELL    ? 3
                                                              : cell == PLAIN_CELL ? 1
                                                                                   : 2;
    const bool batch_first = integers[1];
    Recurrent job = {
        .cell = cell,
        .input_forget = integers[2],
        .is_reversed = integers[0],
        .batch_first = batch_first,
        .clip = (float)fmin(options->reals[0], FLT_MAX),
        .steps = x->shape[batch_first],
        .batch = x->shape[!batch_first],
        .width = x->shape[2],
        .hidden = recurrence->shape[2],
        .gates = cell == PLAIN_CELL ? 1 : functions + 1,
        .directions = recurrence->shape[0],
        .x = as_floats(context, x),
        .bias = optional_floats(context, operands, options, 3),
        .peepholes = optional_floats(context, operands, options, 7),
        .out = (float *)outputs[0].data,
    };
    for (int at = 0; at < job.directions * functions; at++) {
        const int64_t *own = integers + 3 + 3 * at;
        job.functions[at / functions][at % functions] =
            (GateFunction){(GateFunctionKind)own[0], float_of((uint32_t)own[1]), float_of((uint32_t)own[2])};
    }
    for (int state = 0; state < states; state++) {
        job.firsts[state] = optional_floats(context, operands, options, 4 + state);
        job.lasts[state] = (float *)outputs[1 + state].data;
    }
    job.sequences =
        sorted_sequences(context, &job, options->inputs > 4 + states ? &operands[4 + states] : NULL);
    if (context->fault.kind || !job.batch || !job.hidden) return;
    open_matrices(context, &operands[1], job.weights), open_matrices(context, recurrence, job.recurrences);

    const int64_t threads = pool_threads(context->pool);
    job.pool = plan_tracks(&job, threads) ? context->pool : NULL;
    // Rows that are a power of two apart would fall into few sets of the cache.
    job.pitch = round_up(job.hidden, LANES) | LANES,
    job.given_pitch = round_up(job.gates * job.hidden, LANES) | LANES;
    job.room_size =
        4 * ceil_div(job.batch, job.groups) * job.pitch + PROJECTED_ROWS * (job.given_pitch + job.width);
    job.room = temporary(context, 4 * (job.pool ? 1 : threads) * job.room_size);
    if (context->fault.kind) return;
    if (job.pool)
        tracks_task(&job, 0, job.directions * job.groups, 0);
    else
        parallel_for(context->pool, job.directions * job.groups, 1, tracks_task, &job);
}

static void lstm(Context *context, const Tensor *operands, const Options *options) {
    recur(context, operands, options, LSTM_CELL);
}
static void gru(Context *context, const Tensor *operands, const Options *options) {
    recur(context, operands, options, options->integers[2] ? GRU_CELL : GRU_RESET_FIRST_CELL);
}
static void plain_rnn(Context *context, const Tensor *operands, const Options *options) {
    recur(context, operands, options, PLAIN_CELL);
}
