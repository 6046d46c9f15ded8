// CausalConv1d and GatedDeltaRule.
//
// A first kernel sorts the rows by their slots, for all of a model's layers. A sequence is then a run of
// neighbours in that order, and sequences go in parallel. Each value of a state is read and written by one
// thread alone.
#include "prelude.cuh"

enum { ORDER, STATE, OUT, X, REST };  // operands

struct alignas(16) Place {
    int row, slot;
    int earlier;       // how many rows of its sequence come before it
    int length : 31;   // of its sequence
    u32 restarts : 1;  // whether its position is 0
};

// A warp takes one row, and counts the rows that go before it. Its operands after the state are the positions
// and the slots. A slot out of range is the program's fault, and no later kernel then touches a state.
KERNEL(sort_by_slot, 256) {
    const Tensor positions = operand(step, 2), slots = operand(step, 3);
    for (i64 row = thread_index() / WARP; row < slots.size; row += thread_count() / WARP) {
        const i64 own = load_integer(slots, row);
        in_range(step, own, operand(step, STATE).rows);
        u64 lower = 0, earlier = 0, length = 0;
        for (i64 other = lane_index(); other < slots.size; other += WARP) {
            const i64 slot = load_integer(slots, other);
            lower += slot < own, length += slot == own, earlier += slot == own && other < row;
        }
        lower = warp_reduce<Sum>(lower), earlier = warp_reduce<Sum>(earlier),
        length = warp_reduce<Sum>(length);
        if (lane_index() == 0)
            ((Place *)operand(step, ORDER).data)[lower + earlier] = {
                (int)row, (int)own, (int)earlier, (int)length, load_integer(positions, row) == 0};
    }
}

enum { WEIGHT = REST, BIAS };  // the convolution's operands; its option is whether SiLU follows

// One channel of a sequence: its rows in this run, and before those the lines of its state.
struct Channel {
    const Tensor &x;
    const Place *places;
    float *state;
    i64 channel, lines;

    // Rows count from the sequence's first in this run, so the state has those below 0.
    __device__ float at(i64 row) const {
        return row < 0 ? state[(lines + row) * x.last()] : load(x, places[row].row * x.last() + channel);
    }
    __device__ bool restarts(i64 row) const { return row >= 0 && places[row].restarts; }
};

// A thread takes one channel of one row. The thread of a sequence's first row also takes the other rows that
// reach back into the state, and then writes the state.
KERNEL(causal_convolution, 256) {
    const Tensor x = operand(step, X), weight = operand(step, WEIGHT), bias = operand(step, BIAS),
                 state = operand(step, STATE), out = operand(step, OUT);
    if (step.mailbox->fault.node) return;
    const i64 channels = x.last(), lines = weight.rows - 1;
    for (i64 i = thread_index(); i < x.size; i += thread_count()) {
        const Place *place = (const Place *)operand(step, ORDER).data + i / channels;
        const i64 channel = i % channels, earlier = place->earlier, length = place->length;
        if (earlier && earlier < lines) continue;
        const Channel own = {x, place - earlier, state.floats() + place->slot * lines * channels + channel,
                             channel, lines};
        const i64 end = earlier || !lines ? earlier + 1 : at_most(lines, length);
        for (i64 row = earlier; row < end; row++) {
            float sum = 0;
            bool is_cleared = false;
            for (i64 back = 0; back <= lines; back++) {
                sum +=
                    (is_cleared ? 0 : own.at(row - back)) * load(weight, (lines - back) * channels + channel);
                is_cleared |= own.restarts(row - back);
            }
            if (bias.dtype != ABSENT) sum += load(bias, channel);
            out.floats()[own.places[row].row * channels + channel] =
                step.options[0] ? sigmoid_weighted(sum) : sum;
        }
        if (earlier) continue;
        i64 cleared = lines - 1;  // The lines before the last restart are zeros.
        while (cleared > 0 && !own.restarts(length - lines + cleared)) cleared--;
        // Oldest first, since a line that stays moves towards the front.
        for (i64 line = 0; line < lines; line++)
            own.state[line * channels] = line < cleared ? 0 : own.at(length - lines + line);
    }
}

// The delta rule. The columns of a head's state do not depend on each other, so a block takes 32 of them for
// one sequence, and holds them in registers for all of its rows. Four lanes share a column, and take turns at
// its keys in fours. Eight neighbouring lanes have neighbouring columns, which fill a sector of memory.
//
// The rows go through shared memory in batches, with their queries and keys normalised on the way.
enum { LOG_DECAY = REST, BETA };  // operands
enum { KEY_HEADS, TILED };        // options
enum { THREADS = 128, COLUMNS = 32, SHARES = 4, BATCH = 16 };

template <int most_keys>
struct Batch {
    Four<float> queries[BATCH][most_keys / 4], keys[BATCH][most_keys / 4];  // with zeros beyond key_dim
    float values[BATCH][COLUMNS], decays[BATCH], betas[BATCH];
    Place places[BATCH];
};

// The whole warp must call it.
template <int most_keys>
DEVICE void stage_normalised(const Tensor &qkv, i64 start, int key_dim, float scale, float *to) {
    float own[most_keys / WARP], squares = 0;
#pragma unroll
    for (int i = 0; i < most_keys / WARP; i++) {
        const int d = i * WARP + lane_index();
        own[i] = d < key_dim ? load(qkv, start + d) : 0, squares += own[i] * own[i];
    }
    scale /= sqrtf(warp_reduce<Sum>(squares) + 1e-6f);
#pragma unroll
    for (int i = 0; i < most_keys / WARP; i++) to[i * WARP + lane_index()] = own[i] * scale;
}

// Each warp brings in every fourth row.
template <int most_keys>
DEVICE void stage(const Step &step, const Place *places, int count, i64 head, i64 left,
                  Batch<most_keys> &batch) {
    const Tensor qkv = operand(step, X);
    const i64 *shape = step.operands[STATE].shape;
    const i64 heads = shape[1], key_dim = shape[2], value_dim = shape[3], key_heads = step.options[KEY_HEADS];
    const i64 key_head =
        step.options[TILED] ? (u32)head % (u32)key_heads : (u32)head / ((u32)heads / (u32)key_heads);
    const int lane = lane_index();
    for (int i = threadIdx.x / WARP; i < count; i += THREADS / WARP) {
        const i64 row = places[i].row, start = row * qkv.last();
        const i64 value = start + 2 * key_heads * key_dim + head * value_dim + left + lane;
        batch.values[i][lane] = left + lane < value_dim ? load(qkv, value) : 0;
        if (lane == 0) {
            batch.decays[i] = expf(load(operand(step, LOG_DECAY), row * heads + head));
            batch.betas[i] = load(operand(step, BETA), row * heads + head), batch.places[i] = places[i];
        }
        stage_normalised<most_keys>(qkv, start + key_head * key_dim, (int)key_dim, 1 / sqrtf((float)key_dim),
                                    batch.queries[i]->at);
        stage_normalised<most_keys>(qkv, start + (key_heads + key_head) * key_dim, (int)key_dim, 1,
                                    batch.keys[i]->at);
    }
}

// Sums four partial sums from each of the lanes that share a column.
DEVICE float column_sum(const float (&parts)[4]) {
    float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    sum += exchange(sum, 8);
    return sum + exchange(sum, 16);
}

template <int most_keys>
DEVICE void delta_rule(const Step &step) {
    constexpr int HELD = most_keys / SHARES;
    __shared__ Batch<most_keys> batch;
    const Tensor order = operand(step, ORDER), state = operand(step, STATE), out = operand(step, OUT);
    if (step.mailbox->fault.node) return;
    const u32 heads = (u32)state.shape[1], strips = (u32)ceil_div(state.shape[3], COLUMNS);
    const int key_dim = (int)state.shape[2], value_dim = (int)state.shape[3];
    const int head = blockIdx.x / strips % heads, left = blockIdx.x % strips * COLUMNS;
    const int share = lane_index() / 8, column = threadIdx.x / WARP * 8 + lane_index() % 8;
    const bool is_live = left + column < value_dim;
    const auto key_of = [&](int i) { return (i / 4 * SHARES + share) * 4 + i % 4; };

    for (i64 first = blockIdx.x / strips / heads; first < order.rows; first += gridDim.x / strips / heads) {
        const Place *places = (const Place *)order.data + first;
        if (places->earlier) continue;
        const int length = places->length;
        float *const stored =
            state.floats() + ((i64)places->slot * heads + head) * key_dim * value_dim + left + column;
        float held[HELD];
#pragma unroll
        for (int i = 0; i < HELD; i++)
            held[i] = is_live && key_of(i) < key_dim ? stored[key_of(i) * value_dim] : 0;

        for (int start = 0; start < length; start += BATCH) {
            const int count = min(BATCH, length - start);
            __syncthreads();  // Everyone has left the batch before.
            stage(step, places + start, count, head, left, batch);
            __syncthreads();
#pragma unroll 1
            for (int at = 0; at < count; at++) {
                if (batch.places[at].restarts) {
#pragma unroll
                    for (int i = 0; i < HELD; i++) held[i] = 0;
                }
                const float decay = batch.decays[at];
                float recalled[4] = {}, answer[4] = {};
#pragma unroll
                for (int i = 0; i < HELD; i += 4) {
                    const Four<float> k = batch.keys[at][i / 4 * SHARES + share];
#pragma unroll
                    for (int j = 0; j < 4; j++) held[i + j] *= decay, recalled[j] += k.at[j] * held[i + j];
                }
                const float change = batch.betas[at] * (batch.values[at][column] - column_sum(recalled));
#pragma unroll
                for (int i = 0; i < HELD; i += 4) {
                    const Four<float> k = batch.keys[at][i / 4 * SHARES + share],
                                      q = batch.queries[at][i / 4 * SHARES + share];
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        held[i + j] += k.at[j] * change, answer[j] += q.at[j] * held[i + j];
                }
                const float sum = column_sum(answer);
                if (is_live && share == 0)
                    out.floats()[((i64)batch.places[at].row * heads + head) * value_dim + left + column] =
                        sum;
            }
        }
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if (is_live && key_of(i) < key_dim) stored[key_of(i) * value_dim] = held[i];
    }
}

KERNEL(delta_rule_128, THREADS) { delta_rule<128>(step); }
KERNEL(delta_rule_256, THREADS) { delta_rule<256>(step); }
