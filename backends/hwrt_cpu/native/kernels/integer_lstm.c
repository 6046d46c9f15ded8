// QuantizedLstm. A track is one direction of a few sequences, and stays on one thread.
#include "byte_product.h"
#include "byte_rounding.h"
#include "rnn_gates.h"

typedef struct {
    bool is_reversed, batch_first, input_forget;
    float clip;
    GateFunction functions[2][3];
    int64_t steps, batch, hidden, directions, tracks, track_rows, strips;
    const float *given, *scales, *firsts[2], *peepholes;
    const int64_t *lengths;  // or NULL
    Tensor recurrence;
    const float *zeros;
    ByteStrip *weights;  // the strips of each direction in turn
    int32_t *totals;     // for each row of those, the sum of its weights less their zero point
    char *strips_room, *room;
    int64_t strip_bytes, room_bytes;
    float *out, *lasts[2];
} IntegerLstm;

// A row's zero point, as int8 weights have it.
static inline int32_t recurrence_zero(const IntegerLstm *job, int64_t row) {
    return (int32_t)job->zeros[row] - (job->recurrence.dtype == U8 ? 128 : 0);
}

static void open_recurrence_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerLstm *job = context;
    for (int64_t index = begin; index < end; index++) {
        const int64_t gates = 4 * job->hidden, first = index % job->strips * WIDEST_STRIP;
        const int64_t row = index / job->strips * gates + first, columns = min(WIDEST_STRIP, gates - first);
        int32_t *totals = job->totals + index * WIDEST_STRIP;
        job->weights[index] = byte_strip(&job->recurrence, job->hidden, row, columns,
                                         job->strips_room + index * job->strip_bytes);
        sum_weights(&job->weights[index], totals);
        for (int64_t n = 0; n < columns; n++)
            totals[n] = (int32_t)((uint32_t)totals[n] -
                                  (uint32_t)job->hidden * (uint32_t)recurrence_zero(job, row + n));
    }
}

// One sequence's state, rounded.
typedef struct {
    float scale;
    uint32_t zero, sum;  // as BYTE_DTYPE has them
} RoundedState;

static RoundedState round_state(const float *h, int64_t hidden, uint8_t *bytes) {
    const int32_t offset = lowest_byte((DType)BYTE_DTYPE);
    float low = 0, high = 0;
    widen_range(h, hidden, &low, &high);
    const Spread spread = spread_of(low, high);
    divide_to_bytes(h, hidden, spread.scale, range_of(U8, spread.zero), bytes);
    uint32_t sum = (uint32_t)(offset * hidden);
    for (int64_t k = 0; k < hidden; k++) sum += bytes[k], bytes[k] ^= (uint8_t)offset;
    return (RoundedState){spread.scale, (uint32_t)(spread.zero + offset), sum};
}

// Takes the zero points out of one sequence's int32 sums, and scales them in place.
static void scale_state_sums(const IntegerLstm *job, int64_t direction, RoundedState state,
                             float *restrict sums) {
    const int64_t gates = 4 * job->hidden, first = direction * gates;
    const int32_t *totals = job->totals + direction * job->strips * WIDEST_STRIP;
    for (int64_t n = 0; n < gates; n++) {
        const uint32_t shift =
            state.zero * (uint32_t)totals[n] + state.sum * (uint32_t)recurrence_zero(job, first + n);
        sums[n] = (float)(int32_t)(bits_of(sums[n]) - shift) * (state.scale * job->scales[first + n]);
    }
}

static void run_integer_track(const IntegerLstm *job, int64_t direction, int64_t first, int64_t rows,
                              char *room) {
    static const int32_t no_starts[WIDEST_STRIP];
    static const GateFunction usual[] = {{GATE_SIGMOID}, {GATE_TANH}, {GATE_TANH}};
    const GateFunction *functions = job->functions[direction];
    const bool is_usual = !job->clip && functions[0].kind == GATE_SIGMOID && functions[1].kind == GATE_TANH &&
                          functions[2].kind == GATE_TANH;
    const int64_t hidden = job->hidden, pitch = round_up(hidden, LANES),
                  sums_pitch = job->strips * WIDEST_STRIP;
    float *const states[2] = {memset(room, 0, (size_t)job->room_bytes), (float *)room + rows * pitch};
    float *sums = states[1] + rows * pitch;
    uint8_t *bytes = (uint8_t *)(sums + rows * sums_pitch);
    const float *peepholes = job->peepholes ? job->peepholes + 3 * direction * hidden : NULL;
    const int64_t state_at = (direction * job->batch + first) * hidden;
    for (int64_t r = 0; r < rows; r++)
        for (int which = 0; which < 2; which++)
            if (job->firsts[which])
                memcpy(states[which] + r * pitch, job->firsts[which] + state_at + r * hidden,
                       4 * (size_t)hidden);

    for (int64_t turn = 0; turn < job->steps; turn++) {
        RoundedState rounded[BYTE_TILE_ROWS];
        for (int64_t r = 0; r < rows; r++)
            rounded[r] = round_state(states[0] + r * pitch, hidden, bytes + r * pitch);
        for (int64_t nth = 0; nth < job->strips; nth++) {
            const int64_t strip =
                turn & 1 ? job->strips - 1 - nth : nth;  // It starts with what is in the cache.
            byte_product(
                &(ByteProduct){bytes, pitch, &job->weights[direction * job->strips + strip], no_starts,
                               .c = sums + strip * WIDEST_STRIP, .c_stride = sums_pitch, .upcoming = room},
                rows);
        }
        for (int64_t r = 0; r < rows; r++) {
            const int64_t length = job->lengths ? job->lengths[first + r] : job->steps;
            const int64_t step = turn < length && (direction || job->is_reversed) ? length - 1 - turn : turn;
            const int64_t row =
                job->batch_first ? (first + r) * job->steps + step : step * job->batch + first + r;
            const int64_t at = (row * job->directions + direction) * hidden;
            if (turn >= length) {
                memset(job->out + at, 0, 4 * (size_t)hidden);
                continue;
            }
            scale_state_sums(job, direction, rounded[r], sums + r * sums_pitch);
            const Units units = {.end = hidden,
                                 .hidden = hidden,
                                 .given = job->given + 4 * at,
                                 .sums = sums + r * sums_pitch,
                                 .next_h = states[0] + r * pitch,
                                 .c = states[1] + r * pitch,
                                 .out = job->out + at};
            if (is_usual)
                lstm_units(&units, usual, 0, peepholes, job->input_forget);
            else
                lstm_units(&units, functions, job->clip, peepholes, job->input_forget);
        }
    }
    for (int64_t r = 0; r < rows; r++)
        for (int which = 0; which < 2; which++)
            memcpy(job->lasts[which] + state_at + r * hidden, states[which] + r * pitch, 4 * (size_t)hidden);
}

static void integer_tracks_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerLstm *job = context;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first = item % job->tracks * job->track_rows;
        run_integer_track(job, item / job->tracks, first, min(job->track_rows, job->batch - first),
                          job->room + thread * job->room_bytes);
    }
}

// Its integers and its real are those of Lstm.
static void quantized_lstm(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *given = &operands[0], *outputs = operands + options->inputs;
    const int64_t *integers = options->integers, threads = pool_threads(context->pool);
    const bool batch_first = integers[1];
    IntegerLstm job = {
        .is_reversed = integers[0],
        .batch_first = batch_first,
        .input_forget = integers[2],
        .clip = (float)fmin(options->reals[0], FLT_MAX),
        .steps = given->shape[batch_first],
        .batch = given->shape[!batch_first],
        .hidden = last_axis(&operands[1]),
        .directions = outputs[1].shape[0],
        .given = as_floats(context, given),
        .recurrence = operands[1],
        .scales = as_floats(context, &operands[2]),
        .zeros = as_floats(context, &operands[3]),
        .firsts = {optional_floats(context, operands, options, 4),
                   optional_floats(context, operands, options, 5)},
        .lengths = options->inputs > 6 ? as_integers(context, &operands[6]) : NULL,
        .peepholes = optional_floats(context, operands, options, 7),
        .out = (float *)outputs[0].data,
        .lasts = {(float *)outputs[1].data, (float *)outputs[2].data},
    };
    for (int64_t row = 0; job.lengths && row < job.batch; row++)
        if (!in_range(context, job.lengths[row], job.steps + 1)) return;
    if (!job.batch || !job.hidden) return;
    for (int at = 0; at < 3 * job.directions; at++)
        job.functions[at / 3][at % 3] = gate_function(integers + 3 + 3 * at);
    if (4 * job.hidden % LANES)  // The second direction would start within a panel.
        job.recurrence.data = (char *)as_plain(context, &operands[1], operands[1].dtype),
        job.recurrence.packed = false;
    job.track_rows = min(BYTE_TILE_ROWS, ceil_div(job.batch, ceil_div(threads, job.directions)));
    job.tracks = ceil_div(job.batch, job.track_rows), job.strips = ceil_div(4 * job.hidden, WIDEST_STRIP);
    const int64_t strips = job.directions * job.strips;
    job.strip_bytes = STREAMS * (panel_room(job.hidden) + split_room(job.hidden));
    job.room_bytes = round_up(
        job.track_rows * (9 * round_up(job.hidden, LANES) + 4 * job.strips * WIDEST_STRIP), ALIGNMENT);
    job.weights = temporary(context, strips * (int64_t)sizeof *job.weights);
    job.totals = temporary(context, bytes_of(I32, strips * WIDEST_STRIP));
    job.strips_room = temporary(context, strips * job.strip_bytes),
    job.room = temporary(context, threads * job.room_bytes);
    if (context->fault.kind) return;
    parallel_for(context->pool, strips, grain_for(job.hidden * LANES), open_recurrence_task, &job);
    parallel_for(context->pool, job.directions * job.tracks, 1, integer_tracks_task, &job);
}
