// What QuantizedLinear and QuantizedConv share: zero points, the split of the work, and what is made of the
// sums.
//
//   Σ (x - x_zero)(w - w_zero) = Σ x w - x_zero Σ w - w_zero Σ (x - x_zero)
//
// The last two terms and an integer bias are what a sum starts from. All of it wraps around in 32 bits.
// An item of work is a band of rows by a strip of outputs, in one group of one image.
#pragma once

#include "byte_product.h"
#include "byte_rounding.h"
#include "epilogue.h"

enum { BYTE_BAND = 96, FINISHED_ROWS = 48, TASK_BYTE_PRODUCTS = 1 << 17 };
enum {
    X_OPERAND,
    WEIGHT_OPERAND,
    X_ZERO_OPERAND,
    WEIGHT_ZERO_OPERAND,
    SCALE_OPERAND,
    BIAS_OPERAND,
    LAST_OPERAND
};

typedef struct {
    int64_t image, group, first, rows;
} ByteBand;

// A strip of weights, with the parameters of its outputs.
typedef struct {
    _Alignas(ALIGNMENT) int32_t starts[WIDEST_STRIP];
    int32_t zeros[WIDEST_STRIP];  // as int8 weights have them
    float scales[WIDEST_STRIP], biases[WIDEST_STRIP];
    bool has_zeros;
    bool lacks_sums;  // if so, the starts have yet to lose x_zero Σ w
    ByteStrip weights;
} OutputStrip;

typedef struct IntegerLayer IntegerLayer;

// Copies a band's activations into rows that are `job->pitch` apart.
typedef void Gather(const IntegerLayer *job, const ByteBand *band, uint8_t *to);

struct IntegerLayer {
    const Tensor *operands;
    int64_t inputs;
    Tensor weight;
    const uint8_t *x;
    Gather *gather;                         // NULL if x is (images, groups, rows, depth)
    int64_t images, groups, rows, outputs;  // rows in an image, and outputs in a group
    int64_t depth;
    int64_t group_channels;  // from one group's parameters to the next one's
    struct {
        int64_t image, group, row, column;
    } out_strides;

    Epilogue epilogue;
    DType out_dtype;
    ByteRange range;
    int32_t x_zero;  // as BYTE_DTYPE has it
    int64_t pitch, band, bands, strips;
    char *bands_room, *strips_room;  // for each thread, or with `is_shared` for each strip
    int64_t band_bytes, strip_bytes;
    bool is_shared;
};

// Reads the operands that say what becomes of the sums.
static IntegerLayer integer_layer(Context *context, const Tensor *operands, const Options *options,
                                  int64_t activation) {
    const Tensor *out = &operands[options->inputs];
    IntegerLayer job = {operands, options->inputs, operands[WEIGHT_OPERAND], .out_dtype = out->dtype};
    job.epilogue = (Epilogue){.out = (float *)out->data,
                              .activation = (ActivationKind)activation,
                              .first = (float)options->reals[0],
                              .second = (float)options->reals[1]};
    job.x_zero = (int32_t)first_float(&operands[X_ZERO_OPERAND]) - lowest_byte(operands->dtype) +
                 lowest_byte((DType)BYTE_DTYPE);
    if (out->dtype == F32) job.epilogue.residual = optional_floats(context, operands, options, LAST_OPERAND);
    if (out->dtype == F32 || out->dtype == I32) return job;
    job.range = range_of(out->dtype, (int32_t)first_float(&operands[LAST_OPERAND]));
    if (activation == CLAMP) {  // Rounding keeps the order, so it may come before the clamp.
        const float low = job.range.low, high = job.range.high;
        job.range.low = clamp(rintf(job.epilogue.first), low, high);
        job.range.high = clamp(rintf(job.epilogue.second), low, high);
    }
    return job;
}

// One float or int32 for each of a strip's outputs, from a parameter that may have one for all.
static void read_channels(DType dtype, const Tensor *parameter, int64_t first, int64_t columns, void *to) {
    uint32_t *values = memset(to, 0, WIDEST_STRIP * sizeof *values);
    read_as(dtype, parameter, parameter->size == 1 ? 0 : first, parameter->size == 1 ? 1 : columns, to);
    for (int64_t n = 1; parameter->size == 1 && n < WIDEST_STRIP; n++) values[n] = values[0];
}

// All of a strip but its weights. Its starts are the integer bias.
static void read_parameters(const IntegerLayer *job, int64_t channel, int64_t columns, OutputStrip *strip) {
    const Tensor *operands = job->operands, *bias = &operands[BIAS_OPERAND];
    const int32_t middle = lowest_byte(job->weight.dtype) - INT8_MIN;
    float zeros[WIDEST_STRIP];
    int32_t any = 0;
    read_channels(F32, &operands[WEIGHT_ZERO_OPERAND], channel, columns, zeros);
    for (int n = 0; n < WIDEST_STRIP; n++) {
        any |= strip->zeros[n] = n < columns ? (int32_t)zeros[n] - middle : 0;
        strip->starts[n] = 0, strip->biases[n] = -0.0f;  // Adding -0 changes no bit.
    }
    strip->has_zeros = any;
    if (job->inputs <= SCALE_OPERAND) return;
    read_channels(F32, &operands[SCALE_OPERAND], channel, columns, strip->scales);
    if (bias->dtype == I32)
        read_channels(I32, bias, channel, columns, strip->starts);
    else
        read_channels(F32, bias, channel, columns, strip->biases);
}

// `index` counts the strips of all groups. The weights that it has to copy go after the strip.
static void open_strip(const IntegerLayer *job, int64_t index, OutputStrip *strip) {
    const int64_t group = index / job->strips, first = index % job->strips * WIDEST_STRIP;
    const int64_t columns = min(WIDEST_STRIP, job->outputs - first);
    read_parameters(job, group * job->group_channels + first, columns, strip);
    strip->weights =
        byte_strip(&job->weight, job->depth, group * job->outputs + first, columns, (char *)(strip + 1));
    strip->lacks_sums = job->x_zero;
}

static void take_sums(const IntegerLayer *job, const int32_t *sums, OutputStrip *strip) {
    for (int64_t n = 0; n < round_up(strip->weights.columns, LANES); n++)
        strip->starts[n] = (int32_t)((uint32_t)strip->starts[n] - (uint32_t)job->x_zero * (uint32_t)sums[n]);
    strip->lacks_sums = false;
}

static void open_strips_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerLayer *job = context;
    for (int64_t index = begin; index < end; index++) {
        OutputStrip *strip = (OutputStrip *)(job->strips_room + index * job->strip_bytes);
        int32_t sums[WIDEST_STRIP];
        open_strip(job, index, strip);
        if (strip->lacks_sums) sum_weights(&strip->weights, sums), take_sums(job, sums, strip);
    }
}

// Stores int32 sums plus their starts, as the product would have.
INLINE void scale_sums(const OutputStrip *strip, bool are_final, vi sums, const int32_t *starts, int64_t at,
                       float *to) {
    sums = vi_add(sums, vi_load(starts + at));
    if (are_final)
        vi_store(to + at, sums);
    else
        vf_store(to + at, vf_add(vf_mul(vi_to_floats(sums), vf_load(strip->scales + at)),
                                 vf_load(strip->biases + at)));
}

typedef struct {
    _Alignas(ALIGNMENT) float values[FINISHED_ROWS][WIDEST_STRIP];
} ScaledSums;

// Writes scaled sums, or int32 sums, to the output from element `at` on. They may lie there already.
static void store_sums(const IntegerLayer *job, const float *values, int64_t pitch, int64_t rows,
                       int64_t columns, int64_t at) {
    ScaledSums turned;
    int64_t out_pitch = job->out_strides.row;
    const bool is_bare = !job->epilogue.residual && job->epilogue.activation != CLAMP;
    float *const out = job->epilogue.out;
    if (job->out_strides.column > 1) {
        const int64_t pixels = rows;
        const bool is_final = job->out_dtype == I32 || (job->out_dtype == F32 && is_bare);
        out_pitch = job->out_strides.column;
        float *to = is_final ? out + at : *turned.values;
        transpose(values, pitch, to, is_final ? out_pitch : FINISHED_ROWS, pixels, columns);
        values = to, pitch = is_final ? out_pitch : FINISHED_ROWS, rows = columns, columns = pixels;
    }
    if (job->out_dtype != F32 && job->out_dtype != I32) {
        const ByteRange range = job->range;
        for (int64_t r = 0; r < rows; r++)
            round_to_bytes(values + r * pitch, columns, range, (uint8_t *)out + at + r * out_pitch);
    } else if (!is_bare) {
        finish_sums(&job->epilogue, (Sums){values, pitch, rows, columns, at, out_pitch, .bias = BIASED});
    } else {
        for (int64_t r = 0; r < rows && values != out + at; r++)
            store_products(out + at + r * out_pitch, values + r * pitch, columns);
        activate(&job->epilogue, out + at, out_pitch, rows, columns);
    }
}

static inline int64_t output_at(const IntegerLayer *job, const ByteBand *band, int64_t row, int64_t column) {
    return band->image * job->out_strides.image + band->group * job->out_strides.group +
           (band->first + row) * job->out_strides.row + column * job->out_strides.column;
}

// A band's rows as BYTE_DTYPE, `job->pitch` apart: in place, or else in `room`.
static const uint8_t *band_rows(const IntegerLayer *job, const ByteBand *band, uint8_t *room) {
    const bool flips = job->operands->dtype != (DType)BYTE_DTYPE;
    if (job->gather) {
        job->gather(job, band, room);
    } else {
        const uint8_t *x =
            job->x + ((band->image * job->groups + band->group) * job->rows + band->first) * job->depth;
        if (!flips && job->pitch == job->depth) return x;
        for (int64_t r = 0; r < band->rows; r++)
            memcpy(room + r * job->pitch, x + r * job->depth, (size_t)job->depth);
    }
    for (int64_t r = 0; job->pitch > job->depth && r < band->rows; r++)
        memset(room + r * job->pitch + job->depth, 0, (size_t)(job->pitch - job->depth));
    for (int64_t i = 0, count = flips ? band->rows * job->pitch : 0; i < count; i++) room[i] ^= 0x80;
    return room;
}

// Σ (x - x_zero) of each row.
static void sum_rows(const IntegerLayer *job, const uint8_t *x, int64_t rows, uint32_t *sums) {
    const uint8_t flip = (DType)BYTE_DTYPE == I8 ? 0x80 : 0;
    for (int64_t r = 0, depth = job->depth; r < rows; r++, x += job->pitch) {
        uint32_t sum = 0;
        for (int64_t k = 0; k < depth; k++) sum += (uint8_t)(x[k] ^ flip);
        sums[r] = sum - (uint32_t)depth * (uint32_t)(job->x_zero + flip);
    }
}

// What a thread has made of the band that it worked on last. The band's rows follow, and then its first tile.
typedef struct {
    _Alignas(ALIGNMENT) uint32_t sums[BYTE_BAND];
    int64_t index;
    const uint8_t *x;
    uint8_t *first_tile;  // a row of ones, and the band's first rows
    bool has_sums;
} HeldBand;

enum { LEADING_ROWS = BYTE_TILE_ROWS - 1 };

static void hold_band(const IntegerLayer *job, const ByteBand *band, int64_t index, HeldBand *held) {
    held->index = index, held->has_sums = false, held->x = band_rows(job, band, (uint8_t *)(held + 1));
    if (job->is_shared || !job->x_zero) return;
    held->first_tile = memset((uint8_t *)(held + 1) + job->band * job->pitch, 1, (size_t)job->pitch);
    memcpy(held->first_tile + job->pitch, held->x, (size_t)(min(LEADING_ROWS, band->rows) * job->pitch));
}

// A strip that lacks its sums gets them from a row of ones in the first tile. A pass of their own would do
// nothing while it waits for the weights.
static void multiply_band(const IntegerLayer *job, const ByteBand *band, const HeldBand *held,
                          OutputStrip *strip, int64_t first) {
    static const int32_t no_starts[WIDEST_STRIP];
    const int64_t columns = strip->weights.columns;
    const bool are_final = job->out_dtype == I32;
    const bool is_in_place =
        columns % LANES == 0 && job->out_strides.column == 1 && (job->out_dtype == F32 || are_final);
    const int64_t next = band->group * job->outputs + (first + columns < job->outputs ? first + columns : 0);
    ScaledSums buffer;
    _Alignas(ALIGNMENT) int32_t starts[FINISHED_ROWS][WIDEST_STRIP], leading[BYTE_TILE_ROWS][WIDEST_STRIP];
    ByteProduct product = {held->first_tile,      job->pitch,
                           &strip->weights,       no_starts,
                           .c = (float *)leading, .c_stride = WIDEST_STRIP};
    int64_t done = strip->lacks_sums ? min(LEADING_ROWS, band->rows) : 0;
    spread_prefetch(&product, band->rows, job->weight.data + next * job->depth, WIDEST_STRIP * job->depth);
    if (done) byte_product(&product, 1 + done), take_sums(job, *leading, strip);

    product.starts_stride = strip->has_zeros ? WIDEST_STRIP : 0;
    product.scales = are_final ? NULL : strip->scales, product.biases = strip->biases;
    product.c_stride = is_in_place ? job->out_strides.row : WIDEST_STRIP;
    for (int64_t row = 0, rows; row < band->rows; row += rows, done = 0) {
        rows = min(FINISHED_ROWS - (done > 0), band->rows - row);
        const int64_t at = output_at(job, band, row, first);
        const int32_t *own = strip->has_zeros ? *starts : strip->starts;
        float *to = is_in_place ? job->epilogue.out + at : *buffer.values;
        for (int64_t r = 0; strip->has_zeros && r < rows; r++)
            for (int n = 0; n < WIDEST_STRIP; n++)
                starts[r][n] =
                    (int32_t)((uint32_t)strip->starts[n] - (uint32_t)strip->zeros[n] * held->sums[row + r]);
        for (int64_t r = 0; r < done; r++)
            for (int64_t n = 0; n < columns; n += LANES)
                scale_sums(strip, are_final, vi_load(leading[1 + r] + n), own + r * product.starts_stride, n,
                           to + r * product.c_stride);
        product.a = held->x + (row + done) * job->pitch, product.starts = own + done * product.starts_stride;
        product.c = to + done * product.c_stride;
        byte_product(&product, rows - done);
        store_sums(job, to, product.c_stride, rows, columns, at);
    }
}

// `index` counts the bands of all groups and images.
static inline ByteBand byte_band(const IntegerLayer *job, int64_t index) {
    const int64_t first = index % job->bands * job->band, plane = index / job->bands;
    return (ByteBand){plane / job->groups, plane % job->groups, first, min(job->band, job->rows - first)};
}

static void integer_layer_task(void *context, int64_t begin, int64_t end, int thread) {
    const IntegerLayer *job = context;
    HeldBand *held = (HeldBand *)(job->bands_room + thread * job->band_bytes);
    for (int64_t item = begin; item < end; item++) {
        const ByteBand band = byte_band(job, item / job->strips);
        if (held->index != item / job->strips) hold_band(job, &band, item / job->strips, held);
        const int64_t index = band.group * job->strips + item % job->strips;
        OutputStrip *strip =
            (OutputStrip *)(job->strips_room + (job->is_shared ? index : thread) * job->strip_bytes);
        if (!job->is_shared) open_strip(job, index, strip);
        if (strip->has_zeros && !held->has_sums)
            sum_rows(job, held->x, band.rows, held->sums), held->has_sums = true;
        multiply_band(job, &band, held, strip, item % job->strips * WIDEST_STRIP);
    }
}

// Runs a layer whose shapes, strides and activations have been set.
static void run_integer_layer(Context *context, IntegerLayer *job) {
    const int64_t threads = pool_threads(context->pool), planes = job->images * job->groups;
    if (context->fault.kind || !planes || !job->rows || !job->outputs) return;
    job->pitch = round_up(job->depth, QUAD), job->strips = ceil_div(job->outputs, WIDEST_STRIP);
    // More bands where few would leave threads idle, or with unequal shares.
    job->bands = ceil_div(job->rows, BYTE_BAND);
    while (threads > 1 && job->rows / (job->bands + 1) >= 2 * BYTE_TILE_ROWS &&
           planes * job->bands * job->strips < 4 * threads && planes * job->bands * job->strips % threads)
        job->bands++;
    job->band = round_up(ceil_div(job->rows, job->bands), BYTE_TILE_ROWS),
    job->bands = ceil_div(job->rows, job->band);
    // A strip is opened for each band where that is cheap beside the product: if it is read in place, and is
    // long.
    const bool is_cheap = !MAY_SATURATE && job->weight.packed && job->depth % QUAD == 0 &&
                          job->outputs % LANES == 0 && job->depth >= 256 && job->images * job->bands <= 4;
    job->is_shared = job->images * job->bands > 1 && !is_cheap;
    const int64_t panels = min(STREAMS, ceil_div(job->outputs, LANES)), strips = job->groups * job->strips;
    job->band_bytes =
        (int64_t)sizeof(HeldBand) + round_up((job->band + BYTE_TILE_ROWS) * job->pitch, ALIGNMENT);
    job->strip_bytes =
        (int64_t)sizeof(OutputStrip) + panels * (panel_room(job->depth) + split_room(job->depth));
    job->bands_room = temporary(context, threads * job->band_bytes);
    job->strips_room = temporary(context, (job->is_shared ? strips : threads) * job->strip_bytes);
    if (context->fault.kind) return;
    for (int64_t thread = 0; thread < threads; thread++)
        ((HeldBand *)(job->bands_room + thread * job->band_bytes))->index = -1;
    const int64_t strip_work = max(job->depth, LANES) * panels * LANES;
    if (job->is_shared)
        parallel_for(context->pool, strips, ceil_div(TASK_BYTE_PRODUCTS / 4, strip_work), open_strips_task,
                     job);
    parallel_for(context->pool, planes * job->bands * job->strips,
                 ceil_div(TASK_BYTE_PRODUCTS, (job->band + 4) * strip_work), integer_layer_task, job);
}

// Makes the layer's weight plain, unless it `may_be_packed`.
static void take_weight(Context *context, IntegerLayer *job, bool may_be_packed) {
    if (job->weight.packed && !may_be_packed)
        job->weight.data = (char *)as_plain(context, &job->weight, job->weight.dtype),
        job->weight.packed = false;
}
