// QuantizedConv. With the channels last, a window is a few runs of bytes, which are gathered into a row.
// A convolution that has one channel in each group instead keeps a channel in each lane.
#include "integer_layer.h"
#include "slides.h"

enum { WINDOW_AXES = 3, MOST_CHANNELWISE_TAPS = 256 };  // So many products sum exactly in float32.

typedef struct {
    IntegerLayer layer;
    Slide slides[WINDOW_AXES];
    int64_t channels;  // in a group
    int64_t pixels;    // in an image of the input
    int64_t x_pitch;   // from one pixel to the next
    uint8_t padding;
} IntegerConvolution;

// An image's channels, to be turned into pixels of `pitch` bytes.
typedef struct {
    const uint8_t *from;
    uint8_t *to;
    int64_t channels, pixels, pitch;
    uint8_t flip;
    bool is_turned;  // if so, it is only copied
} Turning;

enum { TURNED_PIXELS = 64, TURNED_QUADS = 16 };

// An item is a few pixels. Four channels are merged into one word, and words are transposed as floats are.
static void turn_channels_task(void *context, int64_t begin, int64_t end, int thread) {
    const Turning *job = context;
    const int64_t pixels = job->pixels, channels = job->channels, runs = ceil_div(pixels, TURNED_PIXELS);
    const uint32_t flip = job->flip * 0x01010101u;
    for (int64_t item = begin; item < end; item++) {
        const int64_t image = item / runs, first = item % runs * TURNED_PIXELS,
                      count = min(TURNED_PIXELS, pixels - first);
        uint8_t *restrict to = job->to + (image * pixels + first) * job->pitch;
        if (job->is_turned) {
            const uint8_t *from = job->from + (image * pixels + first) * channels;
            for (int64_t i = 0; i < count * channels; i++) to[i] = from[i] ^ (uint8_t)flip;
            continue;
        }
        if (job->pitch % QUAD) {
            for (int64_t channel = 0; channel < channels; channel++) {
                const uint8_t *from = job->from + (image * channels + channel) * pixels + first;
                for (int64_t i = 0; i < count; i++) to[i * channels + channel] = from[i] ^ (uint8_t)flip;
            }
            continue;
        }
        for (int64_t channel = 0; channel < channels; channel += TURNED_QUADS * QUAD) {
            _Alignas(ALIGNMENT) uint32_t words[TURNED_QUADS][TURNED_PIXELS];
            const int64_t quads = min(TURNED_QUADS, ceil_div(channels - channel, QUAD));
            for (int64_t quad = 0; quad < quads; quad++) {
                const uint8_t *rows[QUAD];
                for (int k = 0; k < QUAD; k++)
                    rows[k] = job->from +
                              (image * channels + min(channel + quad * QUAD + k, channels - 1)) * pixels +
                              first;
                for (int64_t i = 0; i < count; i++)
                    words[quad][i] =
                        (rows[0][i] | rows[1][i] << 8 | rows[2][i] << 16 | (uint32_t)rows[3][i] << 24) ^ flip;
            }
            transpose((const float *)words, TURNED_PIXELS, (float *)(to + channel), job->pitch / QUAD, quads,
                      count);
        }
    }
}

// Sets `x` to the input with its channels last, and `flip` applied. A copy has a vector to spare at its end.
static void take_pixels(Context *context, IntegerConvolution *job, bool is_turned, bool must_copy,
                        uint8_t flip) {
    const Tensor *x = job->layer.operands;
    const int64_t channels = job->channels * job->layer.groups, images = job->layer.images;
    job->layer.x = as_plain(context, x, x->dtype);
    job->x_pitch = is_turned || channels < LANES ? channels : round_up(channels, QUAD);
    job->padding = (uint8_t)(int32_t)first_float(&x[X_ZERO_OPERAND]) ^ flip;
    if (is_turned && !must_copy) return;
    const int64_t bytes = images * job->pixels * job->x_pitch;
    Turning turning = {
        job->layer.x, temporary(context, bytes + ALIGNMENT), channels, job->pixels, job->x_pitch, flip,
        is_turned};
    if (context->fault.kind) return;
    memset(turning.to + bytes, 0, ALIGNMENT);
    parallel_for(context->pool, images * ceil_div(job->pixels, TURNED_PIXELS),
                 4 * grain_for(TURNED_PIXELS * channels), turn_channels_task, &turning);
    job->layer.x = turning.to;
}

// A window's place along each axis.
typedef struct {
    int64_t at[WINDOW_AXES];
} WindowPlace;

static inline WindowPlace window_place(const Slide *slides, int64_t window) {
    const int64_t row = window / slides[2].windows;
    return (WindowPlace){{row / slides[1].windows, row % slides[1].windows, window % slides[2].windows}};
}

static inline void next_window(const Slide *slides, WindowPlace *place) {
    for (int axis = WINDOW_AXES - 1; ++place->at[axis] == slides[axis].windows && axis > 0; axis--)
        place->at[axis] = 0;
}

static inline int64_t pixel_of(const Slide *slide, int64_t window, int64_t tap) {
    return window * slide->stride + tap * slide->dilation - slide->before;
}

// The row of pixels that a window's taps (`deep`, `down`) read, or -1 if that is padding.
static inline int64_t line_of(const Slide *slides, const WindowPlace *place, int64_t deep, int64_t down) {
    const int64_t z = pixel_of(&slides[0], place->at[0], deep), y = pixel_of(&slides[1], place->at[1], down);
    return z < 0 || z >= slides[0].length || y < 0 || y >= slides[1].length ? -1 : z * slides[1].length + y;
}

// Copies a short run. A call of memcpy would take longer.
INLINE void copy_run_of_bytes(uint8_t *to, const uint8_t *from, int64_t count) {
    if (count >= ALIGNMENT) {
        for (int64_t i = 0; i < count - ALIGNMENT; i += ALIGNMENT) vi_store(to + i, vi_load(from + i));
        vi_store(to + count - ALIGNMENT, vi_load(from + count - ALIGNMENT));
        return;
    }
    UNROLL for (int size = ALIGNMENT / 2; size; size /= 2)
        if (count >= size) {
            memcpy(to, from, (size_t)size), memcpy(to + count - size, from + count - size, (size_t)size);
            return;
        }
}

static void gather_windows(const IntegerLayer *layer, const ByteBand *band, uint8_t *rows) {
    const IntegerConvolution *job = (const IntegerConvolution *)layer;
    const Slide *slides = job->slides, across = slides[2];
    const int64_t channels = job->channels, pitch = job->x_pitch, run = across.taps * channels;
    const bool are_neighbours = across.dilation == 1 && pitch == channels;
    const uint8_t *image = layer->x + band->image * job->pixels * pitch + band->group * channels;
    WindowPlace place = window_place(slides, band->first);
    for (int64_t r = 0; r < band->rows; r++, next_window(slides, &place)) {
        const int64_t left = pixel_of(&across, place.at[2], 0);
        const Range taps = inside(left, across.dilation, across.taps, across.length);
        uint8_t *to = rows + r * layer->pitch;
        for (int64_t deep = 0; deep < slides[0].taps; deep++)
            for (int64_t down = 0; down < slides[1].taps; down++, to += run) {
                const int64_t line = line_of(slides, &place, deep, down), count = line < 0 ? 0 : taps.end - taps.first;
                if (count < across.taps) memset(to, job->padding, (size_t)run);
                if (!count) continue;
                const uint8_t *from = image + (line * across.length + left + taps.first * across.dilation) * pitch;
                if (are_neighbours) copy_run_of_bytes(to + taps.first * channels, from, count * channels);
                for (int64_t tap = 0; tap < count && !are_neighbours; tap++)
                    copy_run_of_bytes(to + (taps.first + tap) * channels, from + tap * across.dilation * pitch, channels);
            }
    }
}

// Up to 64 channels, whose filters follow as floats, [tap][channel], less their zero points.
static void open_channels_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerConvolution *job = context;
    const IntegerLayer *layer = &job->layer;
    const uint8_t flip = layer->weight.dtype == U8 ? 0x80 : 0;
    for (int64_t index = begin; index < end; index++) {
        OutputStrip *strip = (OutputStrip *)(layer->strips_room + index * layer->strip_bytes);
        const int64_t first = index * WIDEST_STRIP, columns = min(WIDEST_STRIP, layer->outputs - first);
        float *filters = memset(strip + 1, 0, (size_t)layer->depth * WIDEST_STRIP * sizeof *filters);
        read_parameters(layer, first, columns, strip);
        strip->weights.columns = columns;
        for (int64_t n = 0; n < columns; n++)
            for (int64_t tap = 0; tap < layer->depth; tap++) {
                const int32_t w = (int8_t)(layer->weight.data[(first + n) * layer->depth + tap] ^ flip) - strip->zeros[n];
                filters[tap * WIDEST_STRIP + n] = (float)w;
                strip->starts[n] = (int32_t)((uint32_t)strip->starts[n] - (uint32_t)(job->padding * w));
            }
    }
}

enum { CHANNELWISE_PIXELS = 4 };

// The sums of `windows` neighbours for `panels` vectors of channels from `at` on. `taps` has where each tap's
// pixel is for the first window, and the next is `step` further on, unless it is `padding`.
INLINE void sum_channels(const IntegerLayer *layer, const OutputStrip *strip, const uint8_t *const *taps,
                         const uint8_t *padding, int64_t step, int64_t at, float *to, const int windows, const int panels) {
    const float *filters = (const float *)(strip + 1) + at;
    vf sum[CHANNELWISE_PIXELS][STREAMS];
    UNROLL for (int r = 0; r < windows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);
    for (int64_t tap = 0; tap < layer->depth; tap++, filters += WIDEST_STRIP) {
        const uint8_t *x = taps[tap] + at;
        const int64_t apart = taps[tap] == padding ? 0 : step;
        UNROLL for (int r = 0; r < windows; r++)
            UNROLL for (int n = 0; n < panels; n++)
                sum[r][n] = vf_fma(vf_load_bytes(x + r * apart + n * LANES), vf_load(filters + n * LANES), sum[r][n]);
    }
    const bool are_final = layer->out_dtype == I32;
    UNROLL for (int r = 0; r < windows; r++)
        UNROLL for (int n = 0; n < panels; n++)
            scale_sums(strip, are_final, vf_to_integers(sum[r][n]), strip->starts, at + n * LANES, to + r * WIDEST_STRIP);
}

INLINE void sum_windows(const IntegerLayer *layer, const OutputStrip *strip, const uint8_t *const *taps,
                        const uint8_t *padding, int64_t step, float *to, const int windows) {
    const int panels = windows == 1 ? 2 * PANELS_AT_ONCE : PANELS_AT_ONCE;
    int64_t at = 0;
    for (; at + (panels - 1) * LANES < strip->weights.columns; at += panels * LANES)
        sum_channels(layer, strip, taps, padding, step, at, to, windows, panels);
    for (; at < strip->weights.columns; at += LANES) sum_channels(layer, strip, taps, padding, step, at, to, windows, 1);
}

static void find_taps(const IntegerConvolution *job, const uint8_t *image, const WindowPlace *place,
                      const uint8_t *padding, const uint8_t **taps) {
    const Slide *slides = job->slides, *across = &slides[2];
    for (int64_t deep = 0; deep < slides[0].taps; deep++)
        for (int64_t down = 0; down < slides[1].taps; down++)
            for (int64_t tap = 0, line = line_of(slides, place, deep, down); tap < across->taps; tap++) {
                const int64_t x = pixel_of(across, place->at[2], tap);
                *taps++ = line < 0 || x < 0 || x >= across->length ? padding : image + (line * across->length + x) * job->x_pitch;
            }
}

static void channelwise_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerConvolution *job = context;
    const IntegerLayer *layer = &job->layer;
    const Slide *across = &job->slides[2];
    const int64_t reach = (across->taps - 1) * across->dilation, step = across->stride * job->x_pitch;
    const Range inner = inside(-across->before, across->stride, across->windows, across->length - reach);
    const uint8_t *taps[MOST_CHANNELWISE_TAPS];
    uint8_t padding[WIDEST_STRIP];
    memset(padding, job->padding, sizeof padding);
    for (int64_t item = begin; item < end; item++) {
        const ByteBand band = byte_band(layer, item / layer->strips);
        const int64_t index = item % layer->strips, first = index * WIDEST_STRIP;
        const OutputStrip *strip = (const OutputStrip *)(layer->strips_room + index * layer->strip_bytes);
        const uint8_t *image = layer->x + band.image * job->pixels * job->x_pitch + first;
        WindowPlace place = window_place(job->slides, band.first);
        ScaledSums sums;
        for (int64_t r = 0; r < band.rows;) {
            // The windows that lie within a row of pixels are alike. Each of the others is taken alone.
            const bool is_inner = place.at[2] >= inner.first && place.at[2] < inner.end;
            int64_t left = is_inner ? min(inner.end - place.at[2], band.rows - r) : 1;
            find_taps(job, image, &place, padding, taps);
            place.at[2] += left - 1, next_window(job->slides, &place);
            while (left) {
                const int windows = left >= CHANNELWISE_PIXELS ? CHANNELWISE_PIXELS : 1;
                if (windows > 1)
                    sum_windows(layer, strip, taps, padding, step, sums.values[r], CHANNELWISE_PIXELS);
                else
                    sum_windows(layer, strip, taps, padding, step, sums.values[r], 1);
                r += windows, left -= windows;
                for (int64_t tap = 0; left && tap < layer->depth; tap++) taps[tap] += taps[tap] == padding ? 0 : windows * step;
            }
        }
        store_sums(layer, *sums.values, WIDEST_STRIP, band.rows, strip->weights.columns, output_at(layer, &band, 0, first));
    }
}

static void convolve_channelwise(Context *context, IntegerConvolution *job) {
    IntegerLayer *layer = &job->layer;
    layer->outputs = layer->groups, layer->groups = 1;
    layer->band = FINISHED_ROWS, layer->bands = ceil_div(layer->rows, FINISHED_ROWS);
    layer->strips = ceil_div(layer->outputs, WIDEST_STRIP);
    layer->strip_bytes = (int64_t)sizeof(OutputStrip) + bytes_of(F32, layer->depth * WIDEST_STRIP);
    layer->strips_room = temporary(context, layer->strips * layer->strip_bytes);
    if (context->fault.kind) return;
    parallel_for(context->pool, layer->strips, grain_for(layer->depth * WIDEST_STRIP), open_channels_task, job);
    parallel_for(context->pool, layer->images * layer->bands * layer->strips, 2, channelwise_task, job);
}

// Its integers are the activation, the groups, whether the input's and the output's channels are last, and
// then five for each axis, as `slides.h` has them.
static void quantized_convolution(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[X_OPERAND], *weight = &operands[WEIGHT_OPERAND], *out = &operands[options->inputs];
    const int64_t *integers = options->integers, groups = integers[1], outputs = weight->shape[0];
    const bool is_x_turned = integers[2], is_out_turned = integers[3];
    if (!out->size) return;
    IntegerConvolution job = {integer_layer(context, operands, options, integers[0]), .channels = last_axis(weight), .pixels = 1};
    IntegerLayer *layer = &job.layer;
    layer->images = x->shape[0], layer->groups = groups, layer->rows = out->size / layer->images / outputs;
    layer->group_channels = layer->outputs = outputs / groups, layer->depth = extent(weight, 1, weight->rank);
    layer->out_strides.image = layer->rows * outputs;
    layer->out_strides.row = is_out_turned ? outputs : 1, layer->out_strides.column = is_out_turned ? 1 : layer->rows;
    if (layer->rows == 1) layer->out_strides.row = outputs;
    layer->out_strides.group = layer->outputs * layer->out_strides.column;
    bool is_pointwise = groups == 1;
    for (int slot = 0; slot < WINDOW_AXES; slot++) {
        const int axis = slot - (WINDOW_AXES - (x->rank - 2));
        Slide *slide = &job.slides[slot];
        *slide = (Slide){1, 1, 1, 1, 1, 0, 0};
        if (axis < 0) continue;
        const int64_t *own = integers + 4 + axis * SLIDE_INTEGERS;
        *slide = (Slide){x->shape[axis + 2 - is_x_turned], out->shape[axis + 2 - is_out_turned], own[0], own[1], own[2], own[3], own[4]};
        job.pixels *= slide->length;
        is_pointwise &= slide->taps == 1 && slide->stride == 1 && !slide->before && !slide->after;
    }
    if (groups > 1 && job.channels == 1 && outputs == groups && layer->depth <= MOST_CHANNELWISE_TAPS) {
        take_weight(context, layer, false);
        take_pixels(context, &job, is_x_turned, x->dtype == I8 || groups % LANES, x->dtype == I8 ? 0x80 : 0);
        convolve_channelwise(context, &job);
        return;
    }
    take_weight(context, layer, groups == 1 || layer->outputs % LANES == 0);
    take_pixels(context, &job, is_x_turned, false, 0);
    layer->gather = is_pointwise && job.x_pitch == job.channels ? NULL : gather_windows;
    run_integer_layer(context, layer);
}
