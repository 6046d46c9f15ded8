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
#include "rnn_gates.h"

enum {
    TRACK_ROWS = 48,            // the most sequences in a track
    PROJECTED_ROWS = 96,        // the most rows of inputs in one product
    SHARED_PRODUCTS = 1 << 15,  // the least work in a step that is worth a thread
};

typedef enum { PLAIN_CELL, LSTM_CELL, GRU_CELL, GRU_RESET_FIRST_CELL } Cell;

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
    bool has_usual_gates;  // sigmoid and then tanh, with no clip
    float clip;
    GateFunction functions[2][3];
    int64_t steps, batch, width, hidden, gates, directions, groups, group_rows;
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
    float *sums;      // for each share, the rows' products with the recurrence, laid out as `given` is
    int64_t shares;
    bool is_second_half;  // of a step of such a Gru
} Track;

// One row against panels of floats, without the prefetches of `float_tile`, which take the place of loads.
INLINE void cached_row_tile(const FloatProduct *p, const int panels) {
    vf sum[2 * STREAMS];
    UNROLL for (int n = 0; n < panels; n++) sum[n] = vf_splat(0);
    for (int64_t k = 0; k < p->depth; k++)
        UNROLL for (int n = 0; n < panels; n++)
            sum[n] = vf_fma(vf_splat(p->a[k]), vf_load((const float *)(p->b + n * p->b_panel) + k * LANES), sum[n]);
    UNROLL for (int n = 0; n < panels; n++)
        vf_store(p->c + n * LANES, p->accumulate ? vf_add(vf_load(p->c + n * LANES), sum[n]) : sum[n]);
}

// Like `strip_product`, for fewer than 2 * STREAMS panels that an earlier step has left in the cache.
// Fetching the next strip meanwhile would push this one out of the first level.
static void cached_strip_product(FloatProduct product, int64_t rows, int64_t panels) {
    const int64_t depth = product.depth;
    const bool is_float_row = rows == 1 && product.dtype == F32;
    product.b_step = bytes_of(product.dtype, LANES), product.b_panel = depth * product.b_step;
    for (int64_t k = 0; k < depth || k == 0; k += DEPTH_CHUNK) {
        product.depth = min(DEPTH_CHUNK, depth - k), product.accumulate = k > 0;
        UNROLL for (int count = 1; count < 2 * STREAMS; count++)
            if (is_float_row && panels == count) cached_row_tile(&product, count);
        if (!is_float_row) float_product(&product, rows, panels);
        product.a += product.depth, product.b += product.depth * product.b_step;
    }
}

// Multiplies `rows` rows by the panels from `first` up to `end`, into the same columns of `product.c`. The
// last strip takes in the panels that are left over, which alone would wait for each multiply-add.
static void multiply_panels(const PanelMatrix *matrix, int64_t first, int64_t end, FloatProduct product,
                            int64_t rows, bool is_backwards) {
    const int64_t bytes = bytes_of(matrix->dtype, LANES * matrix->depth), whole = min(end, matrix->whole);
    float *const to = product.c;
    product.dtype = matrix->dtype, product.depth = matrix->depth;
    for (int is_rest = 0; is_rest < 2; is_rest++) {
        const int64_t start = is_rest ? max(first, whole) : first, count = (is_rest ? end : whole) - start;
        const int64_t strips = count > 0 ? max(1, count / STREAMS) : 0;
        for (int64_t nth = 0; nth < strips; nth++) {
            const int64_t strip = is_backwards ? strips - 1 - nth : nth, at = start + strip * STREAMS;
            product.b = is_rest ? matrix->rest + (at - matrix->whole) * bytes : matrix->panels + at * bytes;
            product.c = to + at * LANES;
            cached_strip_product(product, rows, strip == strips - 1 ? start + count - at : STREAMS);
        }
    }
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

INLINE void cell_units(const Track *track, const Units *units, const GateFunction *functions, float clip) {
    const Recurrent *job = track->job;
    const int64_t own = 3 * track->direction * job->hidden;
    if (job->cell == LSTM_CELL)
        lstm_units(units, functions, clip, job->peepholes ? job->peepholes + own : NULL, job->input_forget);
    else if (job->cell != PLAIN_CELL)
        gru_units(units, functions, clip, job->bias ? job->bias + 2 * own + 3 * job->hidden : NULL,
                  job->cell == GRU_RESET_FIRST_CELL, track->is_second_half);
    else
        for (int64_t unit = units->first; unit < units->end; unit += LANES)
            store_output(units, unit, activated(functions[0], clip, total_at(units, 0, unit)));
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
    static const GateFunction usual[] = {{GATE_SIGMOID}, {GATE_TANH}, {GATE_TANH}};
    const Track *track = context;
    const Recurrent *job = track->job;
    const int64_t hidden = job->hidden, vectors = ceil_div(hidden, LANES);
    const bool is_whole = end - begin == track->shares, is_backwards = track->turn & 1;
    const int64_t first = is_whole ? 0 : begin * vectors / track->shares * LANES;
    const int64_t stop = is_whole ? hidden : min(hidden, end * vectors / track->shares * LANES);
    const int64_t first_gate = track->is_second_half ? 2 : 0;
    const int64_t gates = track->is_second_half ? 1 : job->cell == GRU_RESET_FIRST_CELL ? 2 : job->gates;
    const FloatProduct product = {.a = track->is_second_half ? track->c : track->h,
                                  .a_stride = job->pitch,
                                  .c = track->sums + begin * job->group_rows * job->given_pitch,
                                  .c_stride = job->given_pitch};
    for (int64_t together = is_whole ? gates : 1, nth = 0; nth < gates; nth += together) {
        const int64_t gate = first_gate + (is_backwards ? gates - together - nth : nth);
        multiply_panels(&job->recurrences[track->direction], (gate * hidden + first) / LANES,
                        ceil_div((gate + together - 1) * hidden + stop, LANES), product, track->rows,
                        is_backwards);
    }
    for (int64_t row = 0; row < track->rows; row++) {
        const int64_t at = row * job->pitch, shown = row_in_turn(track, row, track->turn);
        const Units units = {.first = first,
                             .end = stop,
                             .hidden = hidden,
                             .given = track->given + row * job->given_pitch,
                             .sums = product.c + row * job->given_pitch,
                             .h = track->h + at,
                             .next_h = track->next_h + at,
                             .c = track->c + at,
                             .kept = track->kept + at,
                             .out = job->out + (shown * job->directions + track->direction) * hidden};
        if (job->has_usual_gates)
            cell_units(track, &units, usual, 0);
        else
            cell_units(track, &units, job->functions[track->direction], job->clip);
    }
}

// An item is a strip of the weight. It adds both biases, but for the one that a Gru's reset gate multiplies.
static void project_inputs_task(void *context, int64_t begin, int64_t end, int thread) {
    const Track *track = context;
    const Recurrent *job = track->job;
    const int64_t outputs = job->gates * job->hidden,
                  with_both = job->cell == GRU_CELL ? 2 * job->hidden : outputs;
    const FloatProduct product = {
        .a = track->inputs, .a_stride = job->width, .c = track->projected, .c_stride = job->given_pitch};
    for (int64_t first = begin * WIDEST_STRIP; first < end * WIDEST_STRIP; first += WIDEST_STRIP) {
        const int64_t count = min(WIDEST_STRIP, outputs - first);
        multiply_panels(&job->weights[track->direction], first / LANES, ceil_div(first + count, LANES), product,
                        track->projected_rows, false);
        if (!job->bias) continue;
        const float *own = job->bias + 2 * track->direction * outputs + first;
        float bias[WIDEST_STRIP] = {0};
        for (int64_t i = 0; i < count; i++)
            bias[i] = first + i < with_both ? own[i] + own[outputs + i] : own[i];
        for (int64_t row = 0; row < track->projected_rows; row++)
            for (int64_t i = 0; i < count; i += LANES) {
                float *to = track->projected + row * job->given_pitch + first + i;
                vf_store(to, vf_add(vf_load(to), vf_load(bias + i)));
            }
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
    const int64_t hidden = job->hidden, state_size = job->group_rows * job->pitch;
    const int64_t threads = job->pool ? pool_threads(job->pool) : 1;
    Track track = {.job = job,
                   .direction = direction,
                   .h = room,
                   .next_h = room + state_size,
                   .c = room + 2 * state_size,
                   .kept = room + 3 * state_size,
                   .projected = room + 4 * state_size};
    track.sums = track.projected + PROJECTED_ROWS * job->given_pitch;
    track.inputs = track.sums + threads * job->group_rows * job->given_pitch;
    memset(room, 0, 4 * 4 * (size_t)state_size);
    for (int64_t at = group; at < job->batch; at += job->groups, track.rows++) {
        const Sequence sequence = track.sequences[track.rows] = job->sequences[at];
        for (int state = 0; state < 2; state++)
            if (job->firsts[state])
                memcpy((state ? track.c : track.h) + track.rows * job->pitch,
                       job->firsts[state] + (direction * job->batch + sequence.row) * hidden, 4 * (size_t)hidden);
    }
    for (int64_t projected_turns = 0;; track.turn++) {
        while (track.rows && track.sequences[track.rows - 1].length == track.turn)
            finish_sequence(&track, --track.rows);
        if (!track.rows) return;
        if (track.turn == projected_turns) projected_turns = project_inputs(&track);
        track.shares = max(1, min(threads, track.rows * job->gates * hidden * hidden / SHARED_PRODUCTS));
        track.shares = min(track.shares, ceil_div(hidden, 2 * LANES));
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
    job->group_rows = ceil_div(job->batch, job->groups);
    const int64_t tracks = job->directions * job->groups;
    return tracks < threads &&
           tracks <= max(1, job->group_rows * weights / SHARED_PRODUCTS / 2);
}

// Its integers are whether it runs in reverse alone, `batch_first`, the brick's own flag, and then the kind
// and the bits of the alpha and beta of each activation. Its real is the clip, or 0.
static void recur(Context *context, const Tensor *operands, const Options *options, Cell cell) {
    const Tensor *x = &operands[0], *recurrence = &operands[2], *outputs = operands + options->inputs;
    const int64_t *integers = options->integers;
    const int states = cell == LSTM_CELL ? 2 : 1;
    const int functions = cell == LSTM_CELL ? 3 : cell == PLAIN_CELL ? 1 : 2;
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
    job.has_usual_gates = !job.clip;
    for (int at = 0; at < job.directions * functions; at++) {
        const int64_t *own = integers + 3 + 3 * at;
        job.functions[at / functions][at % functions] = gate_function(own);
        job.has_usual_gates &= own[0] == (at % functions ? GATE_TANH : GATE_SIGMOID);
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
    job.pitch = round_up(job.hidden, LANES) | LANES;
    job.given_pitch = round_up(job.gates * job.hidden, LANES) | LANES;
    job.room_size = job.group_rows * (4 * job.pitch + (job.pool ? threads : 1) * job.given_pitch) +
                    PROJECTED_ROWS * (job.given_pitch + job.width);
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
