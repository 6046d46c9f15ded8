// One work-item for each value of the output, so that neighbours read neighbouring pixels.

// How windows cross one axis. Tap t of window w reads pixel w * stride + t * dilation - before.
typedef struct {
    long length, taps, stride, dilation, before, after, windows;
} Slide;

long pixel(Slide slide, long window, long tap) {
    return window * slide.stride + tap * slide.dilation - slide.before;
}

// The weights are (outputs, channels, taps down, taps across), where `channels` are those of one group.
KERNEL convolve(long count, Slide down, Slide across, long outputs, long groups, long channels,
                global const float *x, global const float *weights, global const float *bias,
                global float *out) {
    long i = get_global_id(0);
    if (i >= count) return;
    long column = i % across.windows, row = i / across.windows % down.windows;
    long plane = i / (across.windows * down.windows), output = plane % outputs;
    x += plane / (outputs / groups) * channels * down.length * across.length;
    weights += output * channels * down.taps * across.taps;
    float total = 0;
    for (long u = 0; u < down.taps; u++) {
        for (long v = 0; v < across.taps; v++) {
            long top = pixel(down, row, u), side = pixel(across, column, v);
            bool is_inside = top >= 0 && top < down.length && side >= 0 && side < across.length;
            float sum = 0;
            for (long c = 0; c < channels; c++)
                sum += (is_inside ? x[(c * down.length + top) * across.length + side] : 0) *
                       weights[(c * down.taps + u) * across.taps + v];
            total += sum;
        }
    }
    out[i] = bias ? total + bias[output] : total;
}

KERNEL pool(long count, Slide down, Slide across, long is_max, long counts_padding, global const float *x,
            global float *out) {
    long i = get_global_id(0);
    if (i >= count) return;
    long column = i % across.windows, row = i / across.windows % down.windows, taps = 0;
    x += i / (across.windows * down.windows) * down.length * across.length;
    float result = is_max ? -INFINITY : 0;
    for (long u = 0; u < down.taps; u++) {
        for (long v = 0; v < across.taps; v++) {
            long top = pixel(down, row, u), side = pixel(across, column, v);
            if (top >= 0 && top < down.length && side >= 0 && side < across.length) {
                float value = x[top * across.length + side];
                result = !is_max ? result + value : value > result || isnan(value) ? value : result;
                taps++;
            } else {
                taps +=
                    counts_padding && top < down.length + down.after && side < across.length + across.after;
            }
        }
    }
    out[i] = is_max ? result : result / taps;
}
