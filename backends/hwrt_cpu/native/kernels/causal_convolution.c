// CausalConv1d. An item is a strip of channels, which goes through all the rows in their order.
//
// An output is one chain of multiply-adds from the oldest tap on, whether its rows come from x or from the
// state, so a prompt gives the same bits in any chunks.
#include "recurrent_rows.h"

enum { CHANNEL_STRIP = 512 };

typedef struct {
    RecurrentRows rows;
    const float *x, *weight, *bias;  // the bias may be NULL
    float *state, *out;
    int64_t channels, taps;
    bool is_activated;
} CausalConvolution;

// `count` channels from `channel` on, for a run of `length` rows.
static void convolve_run(const CausalConvolution *job, int64_t first, int64_t length, int64_t channel,
                         int64_t count) {
    const int64_t channels = job->channels, held = job->taps - 1;
    const float *x = job->x + first * channels + channel;
    float *state = job->state + job->rows.slots[first] * held * channels + channel;
    for (int64_t i = 0; !job->rows.positions[first] && i < held; i++)
        memset(state + i * channels, 0, 4 * (size_t)count);

    for (int64_t r = 0; r < length; r++) {
        float *restrict out = job->out + (first + r) * channels + channel;
        for (int64_t n = 0; r + 2 < length && n < count; n += LANES) prefetch(x + (r + 2) * channels, 4 * n);
        for (int64_t n = 0; n < count; n++) out[n] = job->bias ? job->bias[channel + n] : 0;
        for (int64_t tap = 0; tap <= held; tap++) {
            const float *row =
                r + tap < held ? state + (r + tap) * channels : x + (r + tap - held) * channels;
            const float *weight = job->weight + tap * channels + channel;
            for (int64_t n = 0; n < count; n++) out[n] = fused(row[n], weight[n], out[n]);
        }
        for (int64_t n = 0; job->is_activated && n < count; n += LANES)
            vf_store_part(out + n, count - n, vf_silu(vf_load_part(out + n, count - n, 0)));
    }

    for (int64_t i = 0, from = length; i < held; i++, from++)
        memcpy(state + i * channels, from < held ? state + from * channels : x + (from - held) * channels,
               4 * (size_t)count);
}

static void causal_convolution_task(void *context, int64_t begin, int64_t end, int thread) {
    const CausalConvolution *job = context;
    for (int64_t channel = begin * CHANNEL_STRIP; channel < end * CHANNEL_STRIP; channel += CHANNEL_STRIP)
        for (int64_t first = 0, length; first < job->rows.rows; first += length) {
            length = run_length(&job->rows, first, job->rows.rows);
            convolve_run(job, first, length, channel, min(CHANNEL_STRIP, job->channels - channel));
        }
}

// Its integer is whether SiLU follows.
static void causal_convolution(Context *context, const Tensor *operands, const Options *options) {
    CausalConvolution job = {
        .x = as_floats(context, &operands[0]),
        .weight = as_floats(context, &operands[1]),
        .bias = optional_floats(context, operands, options, 5),
        .state = (float *)operands[2].data,
        .out = (float *)operands[options->inputs].data,
        .channels = operands[1].shape[1],
        .taps = operands[1].shape[0],
        .is_activated = options->integers[0] != 0,
    };
    if (!open_recurrent_rows(context, operands + 2, &job.rows)) return;
    parallel_for(context->pool, ceil_div(job.channels, CHANNEL_STRIP),
                 grain_for(2 * job.rows.rows * job.taps * CHANNEL_STRIP), causal_convolution_task, &job);
}
