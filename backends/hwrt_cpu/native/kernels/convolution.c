// Conv1d, Conv2d and their fused forms. A signal is an image of one row, and needs no patches if it fills the
// lanes. Otherwise filters that fill panels go by Winograd's transforms, with pixels in the lanes if the
// image fills those, or else as strips. Those that read one channel go as depthwise.h has it, or as a
// stencil. Any others are the rows of a product whose lanes are pixels.
#include "blocked_product.h"
#include "depthwise.h"
#include "patches.h"
#include "signal_convolution.h"
#include "stencil.h"
#include "strip_convolution.h"
#include "wide_convolution.h"
#include "winograd.h"

enum { MOST_DEPTHWISE_FILTERS = 4 };

static Left filters_of(const void *source, int64_t matrix) {
    const Convolution *job = source;
    const int64_t first = matrix % job->groups * job->outputs;
    return (Left){(const float *)job->filters.data + first * last_axis(&job->filters),
                  job->epilogue.bias ? job->epilogue.bias + first : NULL};
}

static bool is_depthwise(const Convolution *job) {
    return job->inputs == 1 && job->outputs <= MOST_DEPTHWISE_FILTERS;
}

static void convolve_planes(Context *context, Convolution job) {
    const Epilogue *epilogue = job.epilogue.residual || job.epilogue.activation ? &job.epilogue : NULL;
    const int64_t channels = job.groups * job.outputs;
    const Stencil depthwise = {WEIGHTED,
                               job.down,
                               job.across,
                               job.x,
                               job.epilogue.out,
                               job.images * channels,
                               (const float *)job.filters.data,
                               job.epilogue.bias,
                               channels,
                               job.outputs,
                               epilogue};
    if (is_depthwise(&job) && run_stencil(context, depthwise)) return;
    blocked_product(context, (BlockedProduct){&job, filters_of, gather_patches, job.epilogue.out,
                                              job.images * job.groups, job.outputs, last_axis(&job.filters),
                                              job.down.windows * job.across.windows, epilogue});
}

// Strips gather and turn their patches, which costs more than a few empty lanes do.
static bool suits_signal(const Convolution *job, bool in_panels) {
    const int64_t windows = job->across.windows, lanes = round_up(windows, LANES);
    if (!is_signal(job) || job->filters.dtype != F32) return false;
    if (!in_panels) return !is_depthwise(job);
    return is_wide(job) || 16 * (lanes - windows) <= lanes;
}

// Its own integers are the count of groups, whether the filters go in panels, the activation, and the bits of
// the float that is the slope of a LeakyRelu on the input.
static void convolve_images(Context *context, const Tensor *operands, const Options *options, bool is_fused) {
    const Tensor *x = &operands[0], *weight = &operands[1], *out = &operands[options->inputs];
    const int64_t *own = options->integers + OWN_INTEGER, groups = own[0];
    const float slope = float_of((uint32_t)own[3]);
    Convolution job = {
        slide_of(x, out, options, DOWN),
        slide_of(x, out, options, ACROSS),
        as_floats(context, x),
        {weight->data,
         weight->dtype,
         weight->packed,
         2,
         weight->size,
         {weight->shape[0], extent(weight, 1, 4)}},
        extent(x, 0, x->rank - 3),
        groups,
        weight->shape[1],
        weight->shape[0] / groups,
        epilogue_of(context, operands, options, own[2]),
    };
    if (context->fault.kind || !out->size) return;
    if (!own[1]) {
        if (!(job.filters.data = (char *)as_floats(context, &job.filters))) return;
        job.filters.dtype = F32, job.filters.packed = false;
    }
    if (suits_signal(&job, own[1])) {
        convolve_signal(context, &job, slope);
        return;
    }
    if (slope != 1) {
        float *rectified = temporary(context, 4 * x->size);
        if (!rectified) return;
        rectify(job.x, x->size, slope, rectified), job.x = rectified;
    }
    if (!own[1] && suits_depthwise(&job))
        convolve_depthwise(context, &job);
    else if (!own[1])
        convolve_planes(context, job);
    else if (is_fused && suits_winograd(&job))
        convolve_by_winograd(context, &job);
    else if (is_wide(&job))
        convolve_wide(context, &job);
    else
        convolve_strips(context, &job, NULL);
}

static void convolve(Context *context, const Tensor *operands, const Options *options) {
    convolve_images(context, operands, options, false);
}
static void fused_convolution(Context *context, const Tensor *operands, const Options *options) {
    convolve_images(context, operands, options, true);
}

// Conv1d and FusedConv1d, whose operands are given a height of 1.
static void convolve_signals(Context *context, const Tensor *operands, const Options *options) {
    Tensor images[MAX_OPERANDS];
    memcpy(images, operands, (size_t)(options->inputs + 1) * sizeof(Tensor));
    Tensor *const signals[] = {&images[0], &images[options->inputs], &images[1]};
    for (int i = 0; i < (operands[1].rank == 3 ? 3 : 2); i++) {
        Tensor *each = signals[i];
        if (each->packed)  // Its panels follow from its shape.
            each->data = (char *)as_floats(context, each), each->dtype = F32, each->packed = false;
        each->shape[each->rank] = last_axis(each), each->shape[each->rank - 1] = 1, each->rank++;
    }
    if (!context->fault.kind) convolve_images(context, images, options, false);
}
