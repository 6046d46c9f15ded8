// ElementwiseChain. A thread takes one element through every link, and keeps what is between in its own
// column of shared memory: registers cannot be indexed by a link's operands.
#include "functions.cuh"
#include "walks.cuh"

enum { THREADS = 256, MAX_LINKS = 12 };
enum { OUT, FIRST_INPUT };           // operands; the walk has each input's strides
enum { INPUTS, LINKS, FIRST_LINK };  // options; each link takes two

// In the order of `elementwise.py`.
enum Pairing { ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MAXIMUM, MINIMUM };

DEVICE float of_pair(int pairing, float a, float b) {
    switch (pairing) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case POWER: return powf(a, b);
    case MAXIMUM: return larger(a, b);
    default: return smaller(a, b);
    }
}

KERNEL(chain, THREADS) {
    __shared__ float values[MAX_WALKED + MAX_LINKS][THREADS];
    const Tensor out = operand(step, OUT);
    const int inputs = (int)step.options[INPUTS], links = (int)step.options[LINKS], own = threadIdx.x;
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        i64 offsets[MAX_WALKED];
        locate(step.walk, i, offsets, 0, step.walk.rank);
#pragma unroll
        for (int n = 0; n < MAX_WALKED; n++)
            if (n < inputs) values[n][own] = load(operand(step, FIRST_INPUT + n), offsets[n]);
        for (int n = 0; n < links; n++) {
            // The bytes of `link` are the function, the count of its operands, and their numbers.
            const u64 link = step.options[FIRST_LINK + 2 * n],
                      parameters = step.options[FIRST_LINK + 2 * n + 1];
            const float a = values[link >> 16 & 0xFF][own], b = values[link >> 24 & 0xFF][own];
            values[inputs + n][own] = (link >> 8 & 0xFF) == 2
                                          ? of_pair(link & 0xFF, a, b)
                                          : of_float(link & 0xFF, a, __uint_as_float((u32)parameters),
                                                     __uint_as_float((u32)(parameters >> 32)));
        }
        out.floats()[i] = values[inputs + links - 1][own];
    }
}
