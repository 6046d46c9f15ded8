// RandomUniform and RandomNormal. A thread takes one counter of Philox, which gives eight values.
#include "prelude.cuh"

enum { IS_NORMAL };  // options

// The high half of a product of 128 bits.
DEVICE u64 high_product(u64 a, u64 b) {
    const u64 a_low = (u32)a, a_high = a >> 32, b_low = (u32)b, b_high = b >> 32;
    const u64 first = a_high * b_low + (a_low * b_low >> 32), second = a_low * b_high + (u32)first;
    return a_high * b_high + (first >> 32) + (second >> 32);
}

// Philox with 4 words of 64 bits and 10 rounds. Like NumPy, it counts from 1 and gives a word's low half
// first.
KERNEL(noise, 256) {
    const Tensor key = operand(step, 0), out = operand(step, 1);
    const u64 factors[2] = {0xD2E7470EE14C6C93ull, 0xCA5A826395121157ull};
    for (i64 block = thread_index(); 8 * block < out.size; block += thread_count()) {
        u64 x[4] = {(u64)block + 1}, first = load_integer(key, 0), second = load_integer(key, 1);
#pragma unroll
        for (int round = 0; round < 10; round++) {
            const u64 a = x[0], b = x[2];
            x[0] = high_product(b, factors[1]) ^ x[1] ^ first, x[1] = b * factors[1];
            x[2] = high_product(a, factors[0]) ^ x[3] ^ second, x[3] = a * factors[0];
            first += 0x9E3779B97F4A7C15ull, second += 0xBB67AE8584CAA73Bull;
        }
#pragma unroll
        for (int word = 0; word < 4; word++) {
            float a = (float)((u32)x[word] >> 8) / 16777216, b = (float)(x[word] >> 40) / 16777216;
            if (step.options[IS_NORMAL]) {
                const float radius = sqrtf(-2 * logf(1 - a)), angle = (b - 0.5f) * 6.28318531f;
                a = -radius * cosf(angle), b = -radius * sinf(angle);  // The angle is half a turn back.
            }
            const i64 at = 8 * block + 2 * word;
            if (at < out.size) out.floats()[at] = a;
            if (at + 1 < out.size) out.floats()[at + 1] = b;
        }
    }
}
