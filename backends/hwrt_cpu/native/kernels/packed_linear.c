// PackedLinear. In a panel, each lane's quad of bytes holds that row's next 4, 8 or 16 weights.
//
// Without rounding, the weights become floats a chunk at a time, and meet the rows as any floats do.
// With it, each group of 16 or 32 activations is rounded to int8, and the products are of integers.
#include "byte_product.h"
#include "epilogue.h"

enum { UNPACKED_DEPTH = 128, DIRECT_ROWS = 2, ROUNDED_TILE_ROWS = 4 };

// Rounded activations, in the order in which the fields of the weights' bytes come apart.
typedef struct {
    int8_t values[BLOCK];
    float scale, total;  // the second is the sum of the values, scaled
} RoundedGroup;

typedef struct {
    const Tensor *weight, *scales, *zeros;
    const float *x;
    int bits;
    int64_t rows, depth, block, blocks, band, strips;
    float zero;             // the only one, if `zeros` has one value
    RoundedGroup *rounded;  // NULL without rounding
    int64_t group, groups;  // the size of one, and their count in a row
    Epilogue epilogue;
    char *spare;
    int64_t spare_bytes, table_bytes;
} PackedLayer;

// Always four panels: a strip with fewer repeats its first.
typedef struct {
    const char *panels[STREAMS];
    const char *scales[STREAMS], *zeros[STREAMS];
} PackedStrip;

INLINE vf block_scales(const PackedLayer *job, const PackedStrip *strip, int panel, int64_t block) {
    const DType dtype = job->scales->dtype;
    return vf_load_as(dtype, strip->scales[panel] + block * LANES * (dtype == F32 ? 4 : 2));
}

INLINE vf block_zeros(const PackedLayer *job, const PackedStrip *strip, int panel, int64_t block) {
    const DType dtype = job->zeros->dtype;
    if (!strip->zeros[0]) return vf_splat(job->zero);
    return vf_load_as(dtype, strip->zeros[panel] + block * LANES * (dtype == F32 ? 4 : 2));
}

// A panel holds bytes as int8. This gives them as uint8, which adds 128 to weights that were signed.
INLINE vi unsigned_quads(const char *at) { return vi_xor(vi_load(at), vi_splat((int32_t)0x80808080)); }
INLINE vf signed_offset(const PackedLayer *job) { return vf_splat(job->weight->dtype == I8 ? 128 : 0); }

INLINE vi field_of(vi quads, int shift, int32_t mask) {
    return vi_and(vi_shift_right(quads, shift), vi_splat(mask));
}

// The weights [first, end) of a panel or two. They are stored as floats if `rows` is 0, and else they meet
// that many rows at once. Both ways, an output is the same chain of multiply-adds.
INLINE void unpack_chunk(const PackedLayer *job, const PackedStrip *strip, int panel, int64_t first,
                         int64_t end, const float *x, float *to, const int bits, const int rows,
                         const int panels) {
    const int fields = 32 / bits;
    vf sum[DIRECT_ROWS][STREAMS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vf_splat(0);
    for (int64_t k = first, block = first / job->block; k < end; block++) {
        vf scales[STREAMS], zeros[STREAMS];
        UNROLL for (int n = 0; n < panels; n++) {
            scales[n] = block_scales(job, strip, panel + n, block);
            zeros[n] = vf_add(block_zeros(job, strip, panel + n, block), signed_offset(job));
        }
        for (const int64_t stop = min(end, (block + 1) * job->block); k < stop; k += fields) {
            vi quads[STREAMS];
            UNROLL for (int n = 0; n < panels; n++) {
                const char *at = strip->panels[panel + n] + k / fields * QUAD_BYTES;
                prefetch(at, 2 * PREFETCH_BYTES);
                quads[n] = unsigned_quads(at);
            }
            UNROLL for (int field = 0; field < fields; field++)
                UNROLL for (int n = 0; n < panels; n++) {
                    const vf steps = vi_to_floats(field_of(quads[n], field * bits, (1 << bits) - 1));
                    const vf w = vf_mul(vf_sub(steps, zeros[n]), scales[n]);
                    if (!rows) vf_store(to + ((panel + n) * UNPACKED_DEPTH + k - first + field) * LANES, w);
                    UNROLL for (int r = 0; r < rows; r++)
                        sum[r][n] = vf_settled(vf_fma(vf_splat(x[r * job->depth + k + field]), w, sum[r][n]));
                }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) {
            float *c = to + r * WIDEST_STRIP + (panel + n) * LANES;
            vf_store(c, first ? vf_add(vf_load(c), sum[r][n]) : sum[r][n]);
        }
}

INLINE void multiply_unpacked(const PackedLayer *job, const PackedStrip *strip, int panels, int64_t row, int64_t rows,
                              Products *to, const int bits) {
    enum { AT_ONCE = PANELS_AT_ONCE > 1 ? STREAMS : 1 };
    const float *x = job->x + row * job->depth;
    _Alignas(ALIGNMENT) float floats[STREAMS * UNPACKED_DEPTH * LANES];
    for (int64_t k = 0; k < job->depth || k == 0; k += UNPACKED_DEPTH) {
        const int64_t end = min(job->depth, k + UNPACKED_DEPTH);
        if (rows <= DIRECT_ROWS && end % (32 / bits) == 0) {
            for (int panel = 0; panel < panels; panel += AT_ONCE)
                UNROLL for (int few = 1; few <= DIRECT_ROWS; few++)
                    if (rows == few) unpack_chunk(job, strip, panel, k, end, x, *to->values, bits, few, AT_ONCE);
            continue;
        }
        for (int panel = 0; panel < panels; panel++) unpack_chunk(job, strip, panel, k, end, x, floats, bits, 0, 1);
        const FloatProduct product = {.a = x + k, .a_stride = job->depth, .b = (const char *)floats, .dtype = F32,
                                      .b_step = bytes_of(F32, LANES), .b_panel = bytes_of(F32, UNPACKED_DEPTH * LANES),
                                      .depth = end - k, .c = *to->values, .c_stride = WIDEST_STRIP, .accumulate = k > 0};
        float_product(&product, rows, panels);
    }
}

// An item is a row.
static void round_groups_task(void *context, int64_t begin, int64_t end, int thread) {
    const PackedLayer *job = context;
    const int per_byte = 8 / job->bits, per_quad = QUAD * per_byte;
    uint8_t sources[BLOCK];
    for (int i = 0; i < BLOCK; i++) sources[i] = (uint8_t)(i / per_quad * per_quad + i % QUAD * per_byte + i % per_quad / QUAD);
    for (int64_t row = begin; row < end; row++)
        for (int64_t group = 0; group < job->groups; group++) {
            const int64_t first = group * job->group, count = min(job->group, job->depth - first);
            const float *x = job->x + row * job->depth + first;
            const vf rounder = vf_splat(ROUNDER);
            vf halves[2] = {vf_load_part(x, count, 0), count > LANES ? vf_load_part(x + LANES, count - LANES, 0) : vf_splat(0)};
            const float largest = vf_largest(vf_max(magnitudes(halves[0]), magnitudes(halves[1])));
            const vf inverse = vf_splat(largest > 1e-36f ? 127 / largest : 0);
            UNROLL for (int half = 0; half < 2; half++) halves[half] = vf_sub(vf_add(vf_mul(halves[half], inverse), rounder), rounder);
            const float sum = vf_sum(vf_add(halves[0], halves[1]));
            RoundedGroup *to = &job->rounded[row * job->groups + group];
            if (!(fabsf(sum) <= 127 * BLOCK) || isnan(largest)) {
                *to = (RoundedGroup){.scale = NAN};  // A NaN or an infinity must show in the output.
                continue;
            }
            int8_t ordered[BLOCK];
            UNROLL for (int half = 0; half < 2; half++) vf_store_bytes(ordered + half * LANES, halves[half]);
            for (int i = 0; i < BLOCK; i++) to->values[i] = ordered[sources[i]];
            to->scale = largest / 127, to->total = sum * to->scale;
        }
}

// Adds the products of `count` quads of bytes to narrow sums. Weights of 8 bits meet the rows as two halves.
INLINE void dot_fields(const char *const *panels_at, int64_t at, const RoundedGroup *x, int64_t groups, int count,
                       int half, vi sum[ROUNDED_TILE_ROWS][STREAMS], const int bits, const int rows, const int panels) {
    const int per_byte = 8 / bits;
    const int32_t mask = bits == 2 ? 0x03030303 : 0x0F0F0F0F;
    for (int quad = 0; quad < count; quad++)
        UNROLL for (int n = 0; n < panels; n++) {
            prefetch(panels_at[n] + at + quad * QUAD_BYTES, 2 * PREFETCH_BYTES);
            const vi quads = unsigned_quads(panels_at[n] + at + quad * QUAD_BYTES);
            UNROLL for (int field = 0; field < per_byte; field++) {
                const vi w = field_of(quads, field * bits + 4 * half, mask);
                UNROLL for (int r = 0; r < rows; r++)
                    sum[r][n] = vi_dot_small(sum[r][n], w, x[r * groups].values + (quad * per_byte + field) * QUAD);
            }
        }
}

INLINE void rounded_tile(const PackedLayer *job, const PackedStrip *strip, int panel, int64_t row, float *to,
                         const int bits, const int rows, const int panels) {
    const int64_t groups = job->groups, group_quads = job->group * bits / 32, quads = ceil_div(job->depth * bits, 32);
    const RoundedGroup *x = job->rounded + row * groups;
    const int halves = bits == 8 ? 2 : 1;
    vf total[ROUNDED_TILE_ROWS][STREAMS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) total[r][n] = vf_splat(0);
    for (int64_t quad = 0, block = 0, left = job->block; quad < quads; quad += group_quads, x++) {
        const int count = (int)min(group_quads, quads - quad);
        UNROLL for (int half = 0; half < halves; half++) {
            vi sum[ROUNDED_TILE_ROWS][STREAMS];
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int n = 0; n < panels; n++) sum[r][n] = vi_splat(0);
            dot_fields(strip->panels + panel, quad * QUAD_BYTES, x, groups, count, half, sum, bits, rows, panels);
            UNROLL for (int n = 0; n < panels; n++) {
                const vf scales = block_scales(job, strip, panel + n, block);
                const vf shifts = vf_sub(vf_sub(vf_splat(0), signed_offset(job)), block_zeros(job, strip, panel + n, block));
                UNROLL for (int r = 0; r < rows; r++) {
                    const vf dots = vi_to_floats(vi_widen(sum[r][n])), scale = vf_splat(x[r * groups].scale * (half ? 16 : 1));
                    const vf steps = half ? vf_mul(dots, scale) : vf_fma(dots, scale, vf_mul(shifts, vf_splat(x[r * groups].total)));
                    total[r][n] = vf_fma(steps, scales, total[r][n]);
                }
            }
        }
        if ((left -= job->group) <= 0) block++, left = job->block;
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int n = 0; n < panels; n++) vf_store(to + r * WIDEST_STRIP + (panel + n) * LANES, total[r][n]);
}

INLINE void multiply_rounded(const PackedLayer *job, const PackedStrip *strip, int panels, int64_t first, int64_t rows,
                             Products *to, const int bits) {
    int64_t row = 0;
    for (; row + ROUNDED_TILE_ROWS <= rows; row += ROUNDED_TILE_ROWS)
        for (int panel = 0; panel < panels; panel += PANELS_AT_ONCE)
            rounded_tile(job, strip, panel, first + row, to->values[row], bits, ROUNDED_TILE_ROWS, PANELS_AT_ONCE);
    for (; row < rows; row++)
        for (int panel = 0; panel < panels; panel += 2 * PANELS_AT_ONCE)
            rounded_tile(job, strip, panel, first + row, to->values[row], bits, 1, 2 * PANELS_AT_ONCE);
}

static PackedStrip packed_strip(const PackedLayer *job, int64_t first, int64_t columns, char *spare) {
    const int64_t bytes = last_axis(job->weight);
    const char *scales = strip_of(job->scales, first, columns, spare);
    const char *zeros = job->zeros->size == 1 ? NULL : strip_of(job->zeros, first, columns, spare + job->table_bytes);
    PackedStrip strip;
    spare += 2 * job->table_bytes;
    for (int panel = 0; panel < STREAMS; panel++) {
        const int64_t row = panel * LANES < columns ? panel * LANES : 0;
        strip.panels[panel] = panel && !row ? strip.panels[0] : byte_panel(job->weight, bytes, first + row, columns - row, spare + panel * panel_room(bytes));
        strip.scales[panel] = scales + bytes_of(job->scales->dtype, row * job->blocks);
        strip.zeros[panel] = zeros ? zeros + bytes_of(job->zeros->dtype, row * job->blocks) : NULL;
    }
    return strip;
}

static void packed_linear_task(void *context, int64_t begin, int64_t end, int thread) {
    const PackedLayer *job = context;
    const int64_t width = job->weight->shape[0];
    Products products;
    for (int64_t item = begin; item < end; item++) {
        const int64_t row = item / job->strips * job->band, rows = min(job->band, job->rows - row);
        const int64_t first = item % job->strips * WIDEST_STRIP, columns = min(WIDEST_STRIP, width - first);
        const PackedStrip strip = packed_strip(job, first, columns, job->spare + thread * job->spare_bytes);
        const int panels = (int)ceil_div(columns, LANES);
        UNROLL for (int bits = 2; bits <= 8; bits *= 2) {
            if (job->bits == bits && job->rounded) multiply_rounded(job, &strip, panels, row, rows, &products, bits);
            if (job->bits == bits && !job->rounded) multiply_unpacked(job, &strip, panels, row, rows, &products, bits);
        }
        finish_sums(&job->epilogue, (Sums){*products.values, WIDEST_STRIP, rows, columns, row * width + first, width, first, BY_COLUMN});
    }
}

// Its integers are the activation, the bits, the block, and whether it rounds. The block is a multiple of 16.
static void packed_linear(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *weight = &operands[1], *out = &operands[options->inputs];
    const int64_t *integers = options->integers;
    if (!out->size) return;
    PackedLayer job = {weight, &operands[2], &operands[3], as_floats(context, x), (int)integers[1],
                       .rows = extent(x, 0, x->rank - 1), .depth = last_axis(x), .block = integers[2]};
    job.epilogue = (Epilogue){as_floats(context, &operands[4]), optional_floats(context, operands, options, 5), (float *)out->data,
                              (ActivationKind)integers[0], (float)options->reals[0], (float)options->reals[1]};
    if (job.zeros->size == 1) read_floats(job.zeros, 0, 1, &job.zero);
    job.blocks = last_axis(job.scales), job.strips = ceil_div(weight->shape[0], WIDEST_STRIP);
    job.band = min(BAND, round_up(ceil_div(job.rows, ceil_div(job.rows, BAND)), integers[3] ? ROUNDED_TILE_ROWS : FLOAT_TILE_ROWS));
    job.table_bytes = bytes_of(F32, WIDEST_STRIP * job.blocks);
    job.spare_bytes = 2 * job.table_bytes + STREAMS * panel_room(last_axis(weight));
    job.spare = temporary(context, pool_threads(context->pool) * job.spare_bytes);
    job.group = job.block % BLOCK ? LANES : BLOCK, job.groups = ceil_div(job.depth, job.group);
    if (integers[3]) job.rounded = temporary(context, job.rows * job.groups * (int64_t)sizeof *job.rounded);
    if (context->fault.kind) return;
    if (job.rounded) parallel_for(context->pool, job.rows, grain_for(job.depth), round_groups_task, &job);
    parallel_for(context->pool, ceil_div(job.rows, job.band) * job.strips,
                 ceil_div(TASK_PRODUCTS, max(1, min(job.rows, BAND) * WIDEST_STRIP * job.depth)), packed_linear_task, &job);
}
