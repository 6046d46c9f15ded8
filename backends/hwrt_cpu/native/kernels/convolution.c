// Conv2d and FusedConv2d. Filters that fill panels go by Winograd's transforms, with pixels in the lanes
// if the image fills those, or else as strips. Those that read one channel go as a stencil. Any others are
// the rows of a product whose lanes are pixels.
#include "blocked_product.h"
#include "patches.h"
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

static void convolve_planes(Context *context, Convolution job) {
    const Epilogue *epilogue = job.epilogue.residual || job.epilogue.activation ? &job.epilogue : NULL;
    const int64_t channels = job.groups * job.outputs;
    if (!(job.filters.data = (char *)as_floats(context, &job.filters))) return;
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
    if (job.inputs == 1 && job.outputs <= MOST_DEPTHWISE_FILTERS && run_stencil(context, depthwise)) return;
    blocked_product(context, (BlockedProduct){&job, filters_of, gather_patches, job.epilogue.out,
                                              job.images * job.groups, job.outputs, last_axis(&job.filters),
                                              job.down.windows * job.across.windows, epilogue});
}

// Its own integers are the count of groups, whether the filters go in panels, and the activation.
static void convolve_images(Context *context, const Tensor *operands, const Options *options, bool is_fused) {
    const Tensor *x = &operands[0], *weight = &operands[1], *out = &operands[options->inputs];
    const int64_t *own = options->integers + OWN_INTEGER, groups = own[0];
    const Convolution job = {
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
    if (!own[1])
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
