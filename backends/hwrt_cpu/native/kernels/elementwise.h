// Runs a loop over each element of up to three inputs, with NumPy's broadcasting.
//
// A loop sees only contiguous chunks of one domain: floats, integers or truth values. Inputs that
// have another dtype, or that repeat, are laid out so on the stack first.
#pragma once

#include "convert.h"
#include "walk.h"

enum { MAX_INPUTS = 3, LONG_RUN = 128 };

typedef void Loop(const void *const *inputs, void *restrict out, int64_t count, const Options *options);

typedef struct {
    Loop *floats, *integers, *truths, *int32s;  // NULL for a domain that it does not work in
    Loop *by_one_float;                         // optional: for a second input that is a single value
    bool tests;                                 // the result is a truth value
    bool chooses;                               // the first input is one
    bool costly;                                // fewer elements are worth a thread
} Operation;

typedef struct {
    const Tensor *tensor;
    DType domain;
    const char *repeated;  // all of its values, if they are broadcast
    Walk walk;
    bool in_runs;  // the loop takes it a run of the walk at a time
    bool spreads;  // a run repeats one value, which is laid out once; any other run is read where it lies
} Source;

typedef struct {
    Loop *loop;
    const Options *options;
    Source sources[MAX_INPUTS];
    const Tensor *out;
    DType result;
} Elementwise;

static Source source_for(Context *context, const Tensor *tensor, DType domain, const Tensor *out) {
    Source source = {tensor, domain};
    if (tensor->size < out->size) {
        source.repeated = as_plain(context, tensor, domain);
        source.walk = broadcast(tensor, tensor->rank, out, out->rank);
        source.in_runs = source.walk.shape[0] >= LONG_RUN, source.spreads = !source.walk.stride[0];
    }
    return source;
}

// What a task knows of one source: the run that it is in, and how much of its buffer holds that run's value.
typedef struct {
    const char *run;
    int64_t first, end, filled;
} Reading;

// As many of `count` elements from `start` as no source's run ends among.
static int64_t within_runs(const Source *sources, Reading *readings, int64_t inputs, int64_t start,
                           int64_t count) {
    for (int i = 0; i < inputs; i++) {
        const Source *source = &sources[i];
        if (!source->in_runs) continue;
        if (start >= readings[i].end) {
            const Cursor at = seek(&source->walk, start);
            readings[i] = (Reading){source->repeated + bytes_of(source->domain, at.offset), start,
                                    start + source->walk.shape[0] - at.index[0]};
        }
        count = min(count, readings[i].end - start);
    }
    return count;
}

static const void *fetch(const Source *source, Reading *reading, int64_t start, int64_t count, void *buffer) {
    if (!source->repeated) return values_at(source->domain, source->tensor, start, count, buffer);
    const int64_t width = bytes_of(source->domain, 1);
    if (!source->in_runs) {
        gather(&source->walk, width, source->repeated, start, count, buffer);
    } else if (!source->spreads) {
        return reading->run + (start - reading->first) * source->walk.stride[0] * width;
    } else if (reading->filled < count) {
        copy_run(width, reading->run, 0, count, buffer);
        reading->filled = count;
    }
    return buffer;
}

static void elementwise_task(void *context, int64_t begin, int64_t end, int thread) {
    const Elementwise *job = context;
    const DType dtype = job->out->dtype;
    Chunk buffers[MAX_INPUTS], results;
    Reading readings[MAX_INPUTS] = {0};
    for (int64_t start = begin, count; start < end; start += count) {
        count = within_runs(job->sources, readings, job->options->inputs, start, min(CHUNK, end - start));
        const void *inputs[MAX_INPUTS];
        for (int i = 0; i < job->options->inputs; i++)
            inputs[i] = fetch(&job->sources[i], &readings[i], start, count, &buffers[i]);
        char *out = job->out->data + bytes_of(dtype, start);
        job->loop(inputs, dtype == job->result ? (void *)out : &results, count, job->options);
        if (dtype != job->result) write_integers(dtype, out, results.integers, count);
    }
}

static DType domain_for(const Operation *operation, const Tensor *operands, int64_t inputs) {
    bool any_floats = false, all_truths = true, all_int32 = true;
    for (int i = operation->chooses; i <= inputs; i++) {
        const DType dtype = operands[i].dtype;
        any_floats |= is_float(dtype), all_truths &= dtype == BOOL,
            all_int32 &= dtype == I32 || (i == inputs && operation->tests);
    }
    if (operation->truths && (all_truths || !operation->integers)) return BOOL;
    return any_floats ? F32 : all_int32 && operation->int32s ? I32 : I64;
}

static void elementwise(Context *context, const Tensor *operands, const Options *options,
                        const Operation *operation) {
    const Tensor *out = &operands[options->inputs];
    const DType domain = domain_for(operation, operands, options->inputs);
    Elementwise job = {
        domain == F32   ? operation->floats
        : domain == I64 ? operation->integers
        : domain == I32 ? operation->int32s
                        : operation->truths,
        options,
        .out = out,
        .result = operation->tests ? BOOL : domain,
    };
    for (int i = 0; i < options->inputs; i++) {
        Source *source = &job.sources[i];
        *source = source_for(context, &operands[i], operation->chooses && i == 0 ? BOOL : domain, out);
        if (i == 1 && domain == F32 && operation->by_one_float && source->in_runs && source->spreads)
            source->spreads = false, job.loop = operation->by_one_float;
    }
    if (!context->fault.kind)
        parallel_for(context->pool, out->size, operation->costly ? grain_for(2) : 4 * grain_for(1),
                     elementwise_task, &job);
}
