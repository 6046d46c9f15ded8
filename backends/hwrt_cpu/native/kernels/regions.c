// RoiAlign. Places are computed in double, so that a sample falls on the same side of an edge as the
// reference's. An item is a few channels of one box, which share that work.
#include <math.h>

#include "convert.h"

enum { REGION_CHANNELS = 16 };

typedef struct {
    const float *x, *boxes;
    const int64_t *images;
    const Tensor *out;
    int64_t height, width, ratio;
    bool aligned, takes_largest;
    double scale;
} Regions;

// The samples of one bin on one axis. Of `count`, the `listed` from `first` on lie around the image.
typedef struct {
    double origin, step, count, first;
    int64_t listed;
} BinSamples;

static BinSamples bin_samples(const Regions *job, double start, double end, int64_t bin, int64_t bins,
                              int64_t length) {
    const double extent = (end - start) * job->scale, size = (job->aligned ? extent : fmax(extent, 1)) / bins;
    const double count = job->ratio ? job->ratio : ceil(size);
    if (!isfinite(extent) || count < 1) return (BinSamples){.count = 1};
    BinSamples own = {start * job->scale - 0.5 * job->aligned + bin * size, size / count, count, 0,
                      job->ratio ? job->ratio : (int64_t)fmin(count, 2 * length + 8)};
    if (own.listed < count)
        own.first = fmin(fmax(floor((-1 - own.origin) / own.step) - 1, 0), count - own.listed);
    return own;
}

// The two pixels around a sample, with their weights. False if it is outside.
static bool bin_sample(const BinSamples *bin, int64_t at, int64_t length, int64_t *pixels, float *weights) {
    double place = bin->origin + (bin->first + at + 0.5) * bin->step;
    if (!(place >= -1 && place <= length)) return false;
    place = place < 0 ? 0 : place > length - 1 ? length - 1 : place;
    pixels[0] = (int64_t)place, pixels[1] = min(pixels[0] + 1, length - 1);
    weights[0] = (float)(1 - (place - pixels[0])), weights[1] = (float)(place - pixels[0]);
    return true;
}

static inline float larger_or_nan(float a, float b) { return b > a || b != b ? b : a; }

static void pool_bin(const Regions *job, const float *x, int64_t channels, const BinSamples *down,
                     const BinSamples *across, float *pooled) {
    const int64_t plane = job->height * job->width;
    const bool takes_largest = job->takes_largest && down->listed && across->listed;
    for (int64_t c = 0; c < channels; c++) pooled[c] = takes_largest ? -INFINITY : 0;
    for (int64_t i = 0; i < down->listed; i++) {
        int64_t rows[2] = {0}, columns[2];
        float upright[2] = {0}, level[2];
        const bool has_row = bin_sample(down, i, job->height, rows, upright);
        for (int64_t j = 0; j < across->listed; j++) {
            if (!has_row || !bin_sample(across, j, job->width, columns, level)) {
                for (int64_t c = 0; takes_largest && c < channels; c++)
                    pooled[c] = larger_or_nan(pooled[c], 0);
                continue;
            }
            const float *top = x + rows[0] * job->width, *bottom = x + rows[1] * job->width;
            const float w[4] = {upright[0] * level[0], upright[0] * level[1], upright[1] * level[0],
                                upright[1] * level[1]};
            for (int64_t c = 0; c < channels; c++, top += plane, bottom += plane) {
                const float a = w[0] * top[columns[0]], b = w[1] * top[columns[1]];
                const float d = w[2] * bottom[columns[0]], e = w[3] * bottom[columns[1]];
                pooled[c] =
                    takes_largest
                        ? larger_or_nan(pooled[c], larger_or_nan(larger_or_nan(a, b), larger_or_nan(d, e)))
                        : pooled[c] + ((a + b) + (d + e));
            }
        }
    }
}

// Items run through the boxes first, so that the planes of a few channels stay in the cache.
static void regions_task(void *context, int64_t begin, int64_t end, int thread) {
    const Regions *job = context;
    const int64_t *shape = job->out->shape, bins = shape[2] * shape[3];
    for (int64_t item = begin; item < end; item++) {
        const int64_t box = item % shape[0], first = item / shape[0] * REGION_CHANNELS;
        const int64_t channels = min(REGION_CHANNELS, shape[1] - first);
        const float *edges = job->boxes + 4 * box;
        const float *x = job->x + (job->images[box] * shape[1] + first) * job->height * job->width;
        float *out = (float *)job->out->data + (box * shape[1] + first) * bins, pooled[REGION_CHANNELS];
        for (int64_t row = 0; row < shape[2]; row++) {
            const BinSamples down = bin_samples(job, edges[1], edges[3], row, shape[2], job->height);
            for (int64_t column = 0; column < shape[3]; column++, out++) {
                const BinSamples across = bin_samples(job, edges[0], edges[2], column, shape[3], job->width);
                const double share = job->takes_largest ? 1 : 1 / (down.count * across.count);
                pool_bin(job, x, channels, &down, &across, pooled);
                for (int64_t c = 0; c < channels; c++) out[c * bins] = (float)(pooled[c] * share);
            }
        }
    }
}

// Its integers are `sampling_ratio`, `aligned` and whether it takes the largest. Its real is the scale.
static void roi_align(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *out = &operands[3];
    Regions job = {as_floats(context, x),
                   as_floats(context, &operands[1]),
                   as_integers(context, &operands[2]),
                   out,
                   x->shape[2],
                   x->shape[3],
                   options->integers[0],
                   options->integers[1],
                   options->integers[2],
                   options->reals[0]};
    if (context->fault.kind) return;
    for (int64_t box = 0; box < out->shape[0]; box++)
        if (!in_range(context, job.images[box], x->shape[0])) return;
    parallel_for(context->pool, out->shape[0] * ceil_div(out->shape[1], REGION_CHANNELS),
                 grain_for(4 * REGION_CHANNELS * out->shape[2] * out->shape[3]), regions_task, &job);
}
