// Runs several elementwise loops over one chunk after another, so that what is between them stays in L1.
// The loops are those of the single bricks, so a chain gives the same bits as its steps do, run apart.
#include "operations.c"

enum { MAX_LINKS = MAX_INTEGERS / 2, MAX_CHAINED = MAX_OPERANDS - 1, CHAIN_CHUNK = 256 };

// `chain.py` has the same order.
static Loop *const LINK_LOOPS[] = {
    Add_floats,      Subtract_floats, Multiply_floats, quotients,          float_powers,      Maximum_floats,
    Minimum_floats,  Negative_floats, Abs_floats,      Square_floats,      Reciprocal_floats, Sqrt_floats,
    Rsqrt_floats,    Exp_floats,      Log_floats,      Tanh_floats,        Erf_floats,        sines,
    cosines,         Clip_floats,     Relu_floats,     LeakyRelu_floats,   Sigmoid_floats,    Silu_floats,
    Softplus_floats, Elu_floats,      exact_gelus,     Hardsigmoid_floats, Hardswish_floats,  tanh_gelus,
};

// Two of the options' integers. The first link without operands ends the chain.
typedef struct {
    uint16_t loop, count, operands[2];
    float parameters[2];
} Link;

typedef struct {
    int inputs, length;
    Link links[MAX_LINKS];
    Options options[MAX_LINKS];
    Source sources[MAX_CHAINED];
    float *out;
} Chain;

static void chain_task(void *context, int64_t begin, int64_t end, int thread) {
    const Chain *job = context;
    _Alignas(ALIGNMENT) float buffers[MAX_CHAINED + MAX_LINKS][CHAIN_CHUNK];
    const void *values[MAX_CHAINED + MAX_LINKS];
    Reading readings[MAX_CHAINED] = {0};
    for (int64_t start = begin, count; start < end; start += count) {
        count = within_runs(job->sources, readings, job->inputs, start, min(CHAIN_CHUNK, end - start));
        for (int i = 0; i < job->inputs; i++)
            values[i] = fetch(&job->sources[i], &readings[i], start, count, buffers[i]);
        for (int i = 0; i < job->length; i++) {
            const Link *link = &job->links[i];
            const void *operands[] = {values[link->operands[0]], values[link->operands[1]]};
            float *result = i + 1 == job->length ? job->out + start : buffers[job->inputs + i];
            LINK_LOOPS[link->loop](operands, result, count, &job->options[i]);
            values[job->inputs + i] = result;
        }
    }
}

// Integers: a `Link` for each step.
static void elementwise_chain(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *out = &operands[options->inputs];
    Chain job = {(int)options->inputs, .out = (float *)out->data};
    memcpy(job.links, options->integers, sizeof job.links);
    for (; job.length < MAX_LINKS && job.links[job.length].count; job.length++) {
        const Link *link = &job.links[job.length];
        job.options[job.length] = (Options){link->count, .reals = {link->parameters[0], link->parameters[1]}};
    }
    for (int i = 0; i < job.inputs; i++) job.sources[i] = source_for(context, &operands[i], F32, out);
    if (!context->fault.kind) parallel_for(context->pool, out->size, grain_for(2), chain_task, &job);
}
