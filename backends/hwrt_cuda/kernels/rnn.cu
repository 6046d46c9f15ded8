// The steps of Lstm, Gru and Rnn, after one product has multiplied all inputs by the weight.
//
// A block takes one direction of one sequence through all of its steps, so it waits for no other block. Its
// states are its rows of the last states. In each step a warp takes a few rows of the recurrence at a time,
// and then a thread takes a hidden unit.
#include "functions.cuh"
#include "quantization.cuh"

enum {
    GIVEN,
    RECURRENCE,
    BIAS,
    FIRST_H,
    FIRST_C,
    LENGTHS,
    PEEPHOLES,
    OUT,
    LAST_H,
    LAST_C,
    SUMS,
    SCALES,  // of the rows of a QuantizedLstm's recurrence
    ZEROS
};  // operands
enum { IS_REVERSED, BATCH_FIRST, OWN_FLAG, ACTIVATIONS };  // options
enum { ROWS_AT_ONCE = 4 };

// One direction of one sequence.
struct Track {
    const Step &step;
    Tensor recurrence, bias;
    i64 direction, hidden, gates;
    i64 given;    // where this step's products with the weight start
    float *sums;  // and those with the recurrence, with their bias

    // Multiplies `h` by the recurrence's rows for the gates from `first` up to `end`.
    __device__ void recur(const float *h, i64 first, i64 end) const {
        const i64 rows = gates * hidden, last = end * hidden - 1;
        const Tensor scales = operand(step, SCALES), zeros = operand(step, ZEROS);
        const bool is_quantized = scales.dtype != ABSENT;
        __syncthreads();
        const ByteScale rounding = is_quantized ? scale_of(h) : ByteScale{};
        for (i64 row = first * hidden + threadIdx.x / WARP * ROWS_AT_ONCE; row <= last;
             row += blockDim.x / WARP * ROWS_AT_ONCE) {
            float own[ROWS_AT_ONCE] = {};
            for (i64 k = lane_index(); k < hidden; k += WARP) {
                const float state = is_quantized ? rounding.rounded(h[k]) : h[k];
#pragma unroll
                for (int n = 0; n < ROWS_AT_ONCE; n++) {
                    const i64 line = direction * rows + at_most(row + n, last);
                    const float weight = load(recurrence, line * hidden + k);
                    own[n] +=
                        state * (is_quantized ? (weight - load(zeros, line)) * load(scales, line) : weight);
                }
            }
#pragma unroll
            for (int n = 0; n < ROWS_AT_ONCE; n++) {
                const float sum = warp_reduce<Sum>(own[n]);
                if (lane_index() == n && row + n <= last) sums[row + n] = sum + bias_at(rows + row + n);
            }
        }
        __syncthreads();
    }

    __device__ ByteScale scale_of(const float *h) const {
        float low = 0, high = 0;
        for (i64 k = threadIdx.x; k < hidden; k += blockDim.x)
            low = smaller(low, h[k]), high = larger(high, h[k]);
        return byte_scale(low, high);
    }

    __device__ float bias_at(i64 at) const {
        return bias.dtype == ABSENT ? 0 : load(bias, 2 * direction * gates * hidden + at);
    }
    __device__ float input(i64 gate, i64 unit) const {
        return load(operand(step, GIVEN), given + gate * hidden + unit) + bias_at(gate * hidden + unit);
    }
    __device__ float total(i64 gate, i64 unit) const {
        return input(gate, unit) + sums[gate * hidden + unit];
    }

    // The kinds are in the order of `hwrt.bricks.RNN_ACTIVATIONS`.
    __device__ float function(int which, float x) const {
        const i64 *own = step.options + ACTIVATIONS + 3 * (direction * (gates > 1 ? gates - 1 : 1) + which);
        const float alpha = __uint_as_float((u32)own[1]), beta = __uint_as_float((u32)own[2]);
        switch (own[0]) {
        case 0: return of_float(SIGMOID, x, 0, 0);
        case 1: return tanhf(x);
        case 2: return larger(x, 0.0f);
        case 3: return x / (1 + fabsf(x));
        case 4: return of_float(SOFTPLUS, x, 0, 0);
        case 5: return x * alpha + beta;
        case 6: return of_float(LEAKY_RELU, x, alpha, 0);
        case 7: return x > alpha ? x : 0;
        case 8: return alpha * tanhf(x * beta);
        case 9: return of_float(CLIP, x * alpha + beta, 0, 1);
        default: return of_float(ELU, x, alpha, 0);
        }
    }

    __device__ float gate(int which, float sum) const {
        const float clip = (float)step.parameters[0];
        return function(which, clip ? of_float(CLIP, sum, -clip, clip) : sum);
    }
};

DEVICE void lstm_step(const Track &track, float *h, float *c) {
    const Tensor peepholes = operand(track.step, PEEPHOLES);
    track.recur(h, 0, 4);
    for (i64 unit = threadIdx.x; unit < track.hidden; unit += blockDim.x) {
        float gates[3], cell = c[unit];
        for (int nth = 0; nth < 3; nth++) {  // The output gate sees the new cell, so it comes last.
            const int gate = nth ? 3 - nth : 0;
            if (gate == 1) {
                const float kept = track.step.options[OWN_FLAG] ? 1 - gates[0] : gates[1];
                cell = kept * cell + gates[0] * track.gate(1, track.total(3, unit));
            }
            float sum = track.total(gate, unit);
            if (peepholes.dtype != ABSENT)
                sum += cell * load(peepholes, (3 * track.direction + gate) * track.hidden + unit);
            gates[nth] = track.gate(0, sum);
        }
        c[unit] = cell, h[unit] = gates[2] * track.function(2, cell);
    }
}

DEVICE void gru_step(const Track &track, float *h) {
    const bool resets_first = !track.step.options[OWN_FLAG];
    float *resets = track.sums + track.hidden;
    track.recur(h, 0, resets_first ? 2 : 3);
    for (i64 unit = threadIdx.x; unit < track.hidden; unit += blockDim.x)
        resets[unit] = track.gate(0, track.total(1, unit)) *
                       (resets_first ? h[unit] : track.sums[2 * track.hidden + unit]);
    if (resets_first) track.recur(resets, 2, 3);
    for (i64 unit = threadIdx.x; unit < track.hidden; unit += blockDim.x) {
        const float kept = track.gate(0, track.total(0, unit));
        const float sum = resets_first ? track.total(2, unit) : track.input(2, unit) + resets[unit];
        h[unit] = kept * h[unit] + (1 - kept) * track.gate(1, sum);
    }
}

KERNEL(recurrent_steps, 512) {
    const Tensor out = operand(step, OUT), recurrence = operand(step, RECURRENCE),
                 lengths = operand(step, LENGTHS);
    const Tensor first_h = operand(step, FIRST_H), first_c = operand(step, FIRST_C);
    const bool batch_first = step.options[BATCH_FIRST];
    const i64 steps = out.dim(batch_first), batch = out.dim(!batch_first), directions = recurrence.rows;
    const i64 rows = recurrence.dim(1), hidden = recurrence.last();
    for (i64 item = blockIdx.x; item < directions * batch; item += gridDim.x) {
        const i64 direction = item / batch, sequence = item % batch;
        const i64 length = lengths.dtype == ABSENT ? steps : load_integer(lengths, sequence);
        if (!in_range(step, length, steps + 1) || !hidden) continue;
        Track track = {step, recurrence, operand(step, BIAS), direction, hidden, rows / hidden};
        track.sums = operand(step, SUMS).floats() + blockIdx.x * rows;
        float *h = operand(step, LAST_H).floats() + item * hidden;
        float *c = track.gates == 4 ? operand(step, LAST_C).floats() + item * hidden : nullptr;
        for (i64 unit = threadIdx.x; unit < hidden; unit += blockDim.x) {
            h[unit] = first_h.dtype == ABSENT ? 0 : load(first_h, item * hidden + unit);
            if (c) c[unit] = first_c.dtype == ABSENT ? 0 : load(first_c, item * hidden + unit);
        }
        for (i64 turn = 0; turn < steps; turn++) {
            const i64 at =
                turn < length && (direction || step.options[IS_REVERSED]) ? length - 1 - turn : turn;
            const i64 row =
                (batch_first ? sequence * steps + at : at * batch + sequence) * directions + direction;
            track.given = row * rows;
            if (turn < length && c) {
                lstm_step(track, h, c);
            } else if (turn < length && track.gates == 3) {
                gru_step(track, h);
            } else if (turn < length) {
                track.recur(h, 0, 1);
                for (i64 unit = threadIdx.x; unit < hidden; unit += blockDim.x)
                    h[unit] = track.gate(0, track.total(0, unit));
            }
            for (i64 unit = threadIdx.x; unit < hidden; unit += blockDim.x)
                out.floats()[row * hidden + unit] = turn < length ? h[unit] : 0;
        }
    }
}
