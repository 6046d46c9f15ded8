// LinearAttention. The columns of a head's state do not affect each other, so a thread takes one through all
// tokens, and neighbouring threads read neighbouring values.
#include "prelude.cuh"

enum { QUERIES, KEYS, VALUES, FIRST_STATE, LOG_DECAY, BETA, OUT, LAST_STATE, STATES };  // operands

KERNEL(linear_attention, 256) {
    const Tensor q = operand(step, QUERIES), k = operand(step, KEYS), v = operand(step, VALUES);
    const Tensor first = operand(step, FIRST_STATE), log_decay = operand(step, LOG_DECAY);
    const Tensor beta = operand(step, BETA), out = operand(step, OUT), states = operand(step, STATES);
    const i64 tokens = v.dim(1), heads = v.dim(2), width = v.dim(3), depth = k.dim(3);
    const i64 decays = log_decay.dim(3), readers = out.dim(2) / heads;
    for (i64 item = thread_index(); item < v.dim(0) * heads * width; item += thread_count()) {
        const i64 matrix = item / width, column = item % width, head = matrix % heads;
        float *state = operand(step, LAST_STATE).floats() + matrix * depth * width + column;
        for (i64 i = 0; i < depth; i++) state[i * width] = load(first, (matrix * depth + i) * width + column);
        for (i64 token = matrix / heads * tokens; token < (matrix / heads + 1) * tokens; token++) {
            const i64 own = token * heads + head, key = (token * k.dim(2) + head * k.dim(2) / heads) * depth;
            float decay = 1, held = 0, added = load(v, own * width + column);
            for (i64 i = 0; i < depth; i++) {
                if (i < decays) decay = expf(load(log_decay, own * decays + i));
                held += load(k, key + i) * (state[i * width] *= decay);
            }
            if (beta.dtype != ABSENT) added = load(beta, own) * (added - held);
            for (i64 i = 0; i < depth; i++) {
                state[i * width] += load(k, key + i) * added;
                if (states.dtype != ABSENT)
                    states.floats()[(own * depth + i) * width + column] = state[i * width];
            }
            for (i64 reader = head * readers; reader < (head + 1) * readers; reader++) {
                const i64 query = (token * q.dim(2) + reader * q.dim(2) / out.dim(2)) * depth;
                float sum = 0;
                for (i64 i = 0; i < depth; i++) sum += load(q, query + i) * state[i * width];
                out.floats()[(token * out.dim(2) + reader) * width + column] =
                    (float)step.parameters[0] * sum;
            }
        }
    }
}
