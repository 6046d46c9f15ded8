// RoiAlign. A thread takes one bin of one channel. Places are computed in double, so that a sample falls on
// the same side of an edge as the reference's.
#include "prelude.cuh"

enum { SAMPLING_RATIO, ALIGNED, TAKES_LARGEST };  // options

// The samples of one bin on one axis. Of `count`, the `listed` from `first` on lie around the image.
struct BinSamples {
    double origin = 0, pace = 0, count = 1, first = 0;
    i64 listed = 0, length;

    __device__ BinSamples(const Step &step, double start, double end, i64 bin, i64 bins, i64 length)
        : length(length) {
        const double scale = step.parameters[0], extent = (end - start) * scale;
        const double size = (step.options[ALIGNED] || extent > 1 ? extent : 1) / bins;
        const i64 ratio = step.options[SAMPLING_RATIO];
        if (extent - extent != 0 || (!ratio && size <= 0)) return;
        count = ratio ? ratio : ceil(size), pace = size / count;
        origin = start * scale - 0.5 * step.options[ALIGNED] + bin * size;
        listed = ratio || count < 2 * length + 8 ? (i64)count : 2 * length + 8;
        if (listed < count) first = fmin(fmax(floor((-1 - origin) / pace) - 1, 0.0), count - listed);
    }

    // The two pixels around a sample, with their weights. False if it is outside.
    __device__ bool sample(i64 at, i64 *pixels, float *weights) const {
        double place = origin + (first + at + 0.5) * pace;
        if (!(place >= -1 && place <= length)) return false;
        place = fmin(fmax(place, 0.0), length - 1.0);
        pixels[0] = (i64)place, pixels[1] = at_most(pixels[0] + 1, length - 1);
        weights[0] = (float)(1 - (place - pixels[0])), weights[1] = (float)(place - pixels[0]);
        return true;
    }
};

KERNEL(roi_align, 256) {
    const Tensor x = operand(step, 0), boxes = operand(step, 1), images = operand(step, 2),
                 out = operand(step, 3);
    const i64 height = x.dim(2), width = x.dim(3), rows = out.dim(2), columns = out.dim(3);
    for (i64 box = thread_index(); box < images.size; box += thread_count())
        in_range(step, load_integer(images, box), x.dim(0));
    for (i64 at = thread_index(); at < out.size; at += thread_count()) {
        const i64 plane = at / (rows * columns), box = plane / x.dim(1), image = load_integer(images, box);
        if (image < 0 || image >= x.dim(0)) continue;
        const BinSamples down(step, load(boxes, 4 * box + 1), load(boxes, 4 * box + 3), at / columns % rows,
                              rows, height);
        const BinSamples across(step, load(boxes, 4 * box), load(boxes, 4 * box + 2), at % columns, columns,
                                width);
        const i64 start = (image * x.dim(1) + plane % x.dim(1)) * height * width;
        const bool takes_largest = step.options[TAKES_LARGEST] && down.listed && across.listed;
        float pooled = takes_largest ? __uint_as_float(0xff800000) : 0;
        for (i64 i = 0; i < down.listed; i++)
            for (i64 j = 0; j < across.listed; j++) {
                i64 ys[2], xs[2];
                float upright[2], level[2];
                const bool is_inside = down.sample(i, ys, upright) && across.sample(j, xs, level);
#pragma unroll
                for (int corner = 0; corner < 4; corner++) {
                    const int y = corner / 2, z = corner % 2;
                    const float term =
                        is_inside ? upright[y] * level[z] * load(x, start + ys[y] * width + xs[z]) : 0;
                    pooled = takes_largest ? larger(pooled, term) : pooled + term;
                }
            }
        out.floats()[at] = takes_largest ? pooled : (float)(pooled / (down.count * across.count));
    }
}
