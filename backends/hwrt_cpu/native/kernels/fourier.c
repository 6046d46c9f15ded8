// Fft, by Stockham's method for lengths of small prime factors, and through Bluestein's for the others.
//
// Real and imaginary parts lie in arrays of their own. A few signals go at once, with the same sample of each
// side by side, so that every inner loop runs over neighbours. A signal's arithmetic is the same whatever is
// beside it.
#include "convert.h"

enum { LARGEST_RADIX = 31, SAMPLES_AT_ONCE = 1 << 14 };

typedef struct {
    float *re, *im;
} Complexes;

// Fills `roots` with e^(-2πi k / count). Each is a product of two in doubles, which spares most sines.
static void fill_roots(Complexes roots, int64_t count) {
    enum { FINE = 64 };
    const double angle = -6.283185307179586477 / (double)count;
    double re[FINE], im[FINE];
    for (int k = 0; k < min(FINE, count); k++) re[k] = cos(angle * k), im[k] = sin(angle * k);
    for (int64_t first = 0; first < count; first += FINE) {
        const double c = cos(angle * (double)first), s = sin(angle * (double)first);
        for (int64_t k = 0; k < min(FINE, count - first); k++) {
            roots.re[first + k] = (float)(c * re[k] - s * im[k]);
            roots.im[first + k] = (float)(c * im[k] + s * re[k]);
        }
    }
    if (count % 2 == 0) roots.im[count / 2] = 0;
    if (count % 4 == 0) roots.re[count / 4] = roots.re[count / 4 * 3] = 0;
}

// The radix of the next pass, or 0 if every factor is too large.
static int radix_of(int64_t length) {
    if (length % 4 == 0) return 4;
    for (int radix = 2; radix <= LARGEST_RADIX; radix++)
        if (length % radix == 0) return radix;
    return 0;
}

// One pass splits each transform that is left into `radix` of `rest` samples. A sample is `run` neighbours.
typedef struct {
    Complexes from, to, roots;
    int64_t size, rest, run;
} FourierPass;

FUNCTION void butterflies(FourierPass pass, const int radix) {
    const int64_t run = pass.run, rest = pass.rest, turn = pass.size / radix / rest;
    float own_re[LARGEST_RADIX], own_im[LARGEST_RADIX], twist_re[LARGEST_RADIX], twist_im[LARGEST_RADIX];
    for (int k = 0; k < radix; k++)
        own_re[k] = pass.roots.re[k * rest * turn], own_im[k] = pass.roots.im[k * rest * turn];
    for (int64_t p = 0; p < rest; p++) {
        for (int k = 0; k < radix; k++)
            twist_re[k] = pass.roots.re[k * p * turn], twist_im[k] = pass.roots.im[k * p * turn];
        const float *from_re = pass.from.re + p * run, *from_im = pass.from.im + p * run;
        float *to_re = pass.to.re + p * radix * run, *to_im = pass.to.im + p * radix * run;
        for (int64_t q = 0; q < run; q += LANES) {
            const int64_t left = run - q;
            vf re[LARGEST_RADIX], im[LARGEST_RADIX], out_re[LARGEST_RADIX], out_im[LARGEST_RADIX];
            for (int k = 0; k < radix; k++) {
                re[k] = vf_load_part(from_re + k * rest * run + q, left, 0);
                im[k] = vf_load_part(from_im + k * rest * run + q, left, 0);
            }
            if (radix == 2) {
                out_re[0] = vf_add(re[0], re[1]), out_im[0] = vf_add(im[0], im[1]);
                out_re[1] = vf_sub(re[0], re[1]), out_im[1] = vf_sub(im[0], im[1]);
            } else if (radix == 4) {
                const vf a_re = vf_add(re[0], re[2]), a_im = vf_add(im[0], im[2]);
                const vf b_re = vf_sub(re[0], re[2]), b_im = vf_sub(im[0], im[2]);
                const vf c_re = vf_add(re[1], re[3]), c_im = vf_add(im[1], im[3]);
                const vf d_re = vf_sub(re[1], re[3]), d_im = vf_sub(im[1], im[3]);
                out_re[0] = vf_add(a_re, c_re), out_im[0] = vf_add(a_im, c_im);
                out_re[1] = vf_add(b_re, d_im), out_im[1] = vf_sub(b_im, d_re);
                out_re[2] = vf_sub(a_re, c_re), out_im[2] = vf_sub(a_im, c_im);
                out_re[3] = vf_sub(b_re, d_im), out_im[3] = vf_add(b_im, d_re);
            } else {  // Outputs j and radix - j share the sums and differences of inputs k and radix - k.
                for (int j = 0; 2 * j < radix; j++) {
                    vf even_re = re[0], even_im = im[0], odd_re = vf_splat(0), odd_im = vf_splat(0);
                    for (int k = 1, power = j; 2 * k < radix;
                         k++, power += j - (power + j >= radix) * radix) {
                        const vf c = vf_splat(own_re[power]), s = vf_splat(own_im[power]);
                        even_re = vf_fma(c, vf_add(re[k], re[radix - k]), even_re);
                        even_im = vf_fma(c, vf_add(im[k], im[radix - k]), even_im);
                        odd_re = vf_fma(s, vf_sub(im[radix - k], im[k]), odd_re);
                        odd_im = vf_fma(s, vf_sub(re[k], re[radix - k]), odd_im);
                    }
                    out_re[j] = vf_add(even_re, odd_re), out_im[j] = vf_add(even_im, odd_im);
                    if (j)
                        out_re[radix - j] = vf_sub(even_re, odd_re),
                                       out_im[radix - j] = vf_sub(even_im, odd_im);
                }
            }
            for (int k = 0; k < radix; k++) {
                const vf c = vf_splat(twist_re[k]), s = vf_splat(twist_im[k]), a = out_re[k], b = out_im[k];
                vf_store_part(to_re + k * run + q, left, k ? vf_sub(vf_mul(a, c), vf_mul(b, s)) : a);
                vf_store_part(to_im + k * run + q, left, k ? vf_add(vf_mul(a, s), vf_mul(b, c)) : b);
            }
        }
    }
}

// Transforms `width` signals of `size` samples in `x`. The two arrays may change places.
static void stockham(Complexes *x, Complexes *spare, Complexes roots, int64_t size, int64_t width) {
    for (int64_t rest = size, run = width; rest > 1;) {
        const int radix = radix_of(rest);
        const FourierPass pass = {*x, *spare, roots, size, rest /= radix, run};
        if (radix == 4)
            butterflies(pass, 4);
        else if (radix == 2)
            butterflies(pass, 2);
        else
            butterflies(pass, radix);
        *x = pass.to, *spare = pass.from, run *= radix;
    }
}

static void multiply_samples(Complexes x, Complexes factors, int64_t count, int64_t width) {
    for (int64_t k = 0; k < count; k++) {
        const float c = factors.re[k], s = factors.im[k];
        for (int64_t i = k * width; i < (k + 1) * width; i++) {
            const float re = x.re[i], im = x.im[i];
            x.re[i] = re * c - im * s, x.im[i] = re * s + im * c;
        }
    }
}

// The inverse transform is the forward one, with the two parts exchanged before and after.
static Complexes exchanged(Complexes x) { return (Complexes){x.im, x.re}; }

typedef struct {
    const float *x;
    float *out;
    int64_t signals, samples, parts, bins, out_parts;
    int64_t length, size;  // of the transform, and of the one that computes it
    int64_t width;         // signals at once
    bool inverse, onesided;
    Complexes roots, chirp, taps;  // The last two are Bluestein's: e^(-πi k² / length), and a spectrum.
    float *room;
} Fourier;

static Complexes complexes_at(float *room, int64_t count, int64_t which) {
    return (Complexes){room + 2 * which * count, room + (2 * which + 1) * count};
}

static void load_signals(const Fourier *job, int64_t first, int64_t width, Complexes to) {
    const bool is_half = job->inverse && job->onesided;
    const int64_t used = min(job->samples, is_half ? job->length / 2 + 1 : job->length);
    memset(to.re, 0, 4 * (size_t)(job->size * width)), memset(to.im, 0, 4 * (size_t)(job->size * width));
    for (int64_t lane = 0; lane < width; lane++) {
        const float *x = job->x + (first + lane) * job->samples * job->parts;
        for (int64_t k = 0; k < used; k++) to.re[k * width + lane] = x[k * job->parts];
        for (int64_t k = 0; job->parts == 2 && k < used; k++) to.im[k * width + lane] = x[2 * k + 1];
    }
    // A bin that stands for its mirror image too counts twice in the real part. The others are real.
    for (int64_t k = 0; is_half && k < used; k++)
        for (int64_t i = k * width; i < (k + 1) * width; i++) {
            const bool is_paired = k > 0 && 2 * k < job->length;
            to.re[i] *= 1 + is_paired, to.im[i] = is_paired ? 2 * to.im[i] : 0;
        }
}

static void fourier_task(void *context, int64_t begin, int64_t end, int thread) {
    const Fourier *job = context;
    const int64_t size = job->size, length = job->length, room = size * job->width + LANES;
    for (int64_t first = begin * job->width; first < min(end * job->width, job->signals);
         first += job->width) {
        const int64_t width = min(job->width, job->signals - first);
        Complexes x = complexes_at(job->room, room, 2 * thread),
                  spare = complexes_at(job->room, room, 2 * thread + 1);
        load_signals(job, first, width, job->inverse ? exchanged(x) : x);
        if (size != length) multiply_samples(x, job->chirp, length, width);
        stockham(&x, &spare, job->roots, size, width);
        if (size != length) {
            multiply_samples(x, job->taps, size, width);
            x = exchanged(x);
            stockham(&x, &spare, job->roots, size, width);
            x = exchanged(x);
            multiply_samples(x, job->chirp, length, width);
        }
        if (job->inverse) x = exchanged(x);
        if (job->parts ==
            1) {  // Of a real signal the first and the middle bin are real, with no rounding error.
            memset(x.im, 0, 4 * (size_t)width);
            if (length % 2 == 0) memset(x.im + length / 2 * width, 0, 4 * (size_t)width);
        }
        const float scale = job->inverse ? 1 / (float)length : 1;
        for (int64_t lane = 0; lane < width; lane++) {
            float *out = job->out + (first + lane) * job->bins * job->out_parts;
            for (int64_t k = 0; k < job->bins; k++) {
                out[k * job->out_parts] = x.re[k * width + lane] * scale;
                if (job->out_parts == 2) out[2 * k + 1] = x.im[k * width + lane] * scale;
            }
        }
    }
}

// Bluestein's method makes the transform a convolution with a chirp, which two transforms of `size` compute.
static void prepare_chirp(Fourier *job) {
    const int64_t length = job->length, size = job->size;
    Complexes taps = complexes_at(job->room, size, 0), spare = complexes_at(job->room, size, 1);
    fill_roots(spare, 2 * length);
    memset(taps.re, 0, 8 * (size_t)size);
    for (int64_t k = 0, square = 0; k < length; square = (square + 2 * k++ + 1) % (2 * length)) {
        job->chirp.re[k] = spare.re[square], job->chirp.im[k] = spare.im[square];
        taps.re[k] = taps.re[k ? size - k : 0] = spare.re[square] / (float)size;
        taps.im[k] = taps.im[k ? size - k : 0] = -spare.im[square] / (float)size;
    }
    stockham(&taps, &spare, job->roots, size, 1);
    memcpy(job->taps.re, taps.re, 8 * (size_t)size);
}

// Its integers are `inverse`, `onesided`, and the length or 0.
static void fourier(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *out = &operands[1];
    if (!out->size) return;
    Fourier job = {as_floats(context, x),
                   (float *)out->data,
                   extent(x, 0, x->rank - 2),
                   x->shape[x->rank - 2],
                   last_axis(x),
                   out->shape[out->rank - 2],
                   last_axis(out),
                   .inverse = options->integers[0],
                   .onesided = options->integers[1]};
    const int64_t given = options->integers[2];
    job.length = job.size = job.onesided && !job.inverse ? (given ? given : job.samples) : job.bins;
    int64_t rest = job.length;
    for (int radix; rest > 1 && (radix = radix_of(rest));) rest /= radix;
    if (rest > 1)
        for (job.size = 1; job.size < 2 * job.length;) job.size *= 2;
    job.width = min(job.signals, job.size <= SAMPLES_AT_ONCE ? LANES : 1);
    const int64_t groups = ceil_div(job.signals, job.width),
                  threads = groups > 1 ? pool_threads(context->pool) : 1;
    float *tables = temporary(context, (rest > 1 ? 24 : 8) * job.size);
    job.room = temporary(context, 16 * threads * (job.size * job.width + LANES));
    if (context->fault.kind) return;
    fill_roots(job.roots = complexes_at(tables, job.size, 0), job.size);
    if (rest > 1) {
        job.chirp = complexes_at(tables, job.size, 1), job.taps = complexes_at(tables, job.size, 2);
        prepare_chirp(&job);
    }
    parallel_for(context->pool, groups, grain_for(job.size * job.width), fourier_task, &job);
}
