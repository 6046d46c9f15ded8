// RandomUniform and RandomNormal. Each counter of Philox gives eight values, so any thread can start
// anywhere.
#include "convert.h"
#include "functions.h"

enum { DRAWS = 8, COUNTERS_AT_ONCE = 32 };

// Philox with 4 words of 64 bits and 10 rounds. Like NumPy, it counts from 1 and gives a word's low half
// first.
INLINE void philox(const uint64_t *key, uint64_t block, uint32_t *out) {
    uint64_t x[4] = {block + 1}, first = key[0], second = key[1];
    UNROLL for (int round = 0; round < 10; round++) {
        const unsigned __int128 a = (unsigned __int128)x[0] * 0xD2E7470EE14C6C93u;
        const unsigned __int128 b = (unsigned __int128)x[2] * 0xCA5A826395121157u;
        x[0] = (uint64_t)(b >> 64) ^ x[1] ^ first, x[1] = (uint64_t)b;
        x[2] = (uint64_t)(a >> 64) ^ x[3] ^ second, x[3] = (uint64_t)a;
        first += 0x9E3779B97F4A7C15u, second += 0xBB67AE8584CAA73Bu;
    }
    memcpy(out, x, sizeof x);
}

FUNCTION float unit_fraction(uint32_t bits) { return (float)(int32_t)(bits >> 8) * 0x1p-24f; }

typedef struct {
    const Tensor *operands;
    bool is_normal;
} Noise;

static void noise_task(void *context, int64_t begin, int64_t end, int thread) {
    const Noise *job = context;
    const Tensor *out = &job->operands[1];
    for (int64_t block = begin; block < end; block += COUNTERS_AT_ONCE) {
        uint32_t bits[COUNTERS_AT_ONCE * DRAWS];
        float values[COUNTERS_AT_ONCE * DRAWS];
        const int64_t count = DRAWS * min(COUNTERS_AT_ONCE, end - block);
        for (int64_t i = 0; i < count / DRAWS; i++)
            philox((const uint64_t *)job->operands[0].data, (uint64_t)(block + i), bits + i * DRAWS);
        if (job->is_normal)
            for (int64_t i = 0; i < count; i += 2) {
                const float radius = sqrtf(-2 * logarithm(1 - unit_fraction(bits[i])));
                const float angle = (unit_fraction(bits[i + 1]) - 0.5f) * 6.28318531f;  // half a turn back
                values[i] = -radius * wave(angle, 0.5f), values[i + 1] = -radius * wave(angle, 0);
            }
        else
            for (int64_t i = 0; i < count; i++) values[i] = unit_fraction(bits[i]);
        memcpy((float *)out->data + block * DRAWS, values,
               (size_t)min(count, out->size - block * DRAWS) * sizeof(float));
    }
}

static void draw_noise(Context *context, const Tensor *operands, bool is_normal) {
    Noise job = {operands, is_normal};
    parallel_for(context->pool, ceil_div(operands[1].size, DRAWS), grain_for(DRAWS), noise_task, &job);
}

static void random_uniform(Context *context, const Tensor *operands, const Options *options) {
    draw_noise(context, operands, false);
}

static void random_normal(Context *context, const Tensor *operands, const Options *options) {
    draw_noise(context, operands, true);
}
