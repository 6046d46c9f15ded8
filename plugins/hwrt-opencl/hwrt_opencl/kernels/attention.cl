// One group for each query of each head. It takes LANES keys at a time, with an online softmax: each
// work-item scores one key, and then adds to its own columns of the output. No score goes to memory.

enum { SAFE_SOFTMAX, PLAIN_SOFTMAX, NAN_TO_ZERO };  // as in `hwrt/bricks/attention.py`

// A NaN among the weights is kept in their total alone.
typedef struct {
    float largest, total;
} Running;

// Take in the next `count` keys. A work-item brings its key's score, and where that key's values begin.
// It is inlined, so that a constant `dtype` leaves no branch in the loop. Zero times a NaN is NaN, so with
// `skips_hidden` a key whose score is -inf is left out. Its weight is marked by its sign.
__attribute__((always_inline)) void absorb(Running *running, float score, long place, int count, Bytes values,
                                           int dtype, long width, global float *out, local float *shared,
                                           local float *weights, local long *places, bool skips_hidden) {
    float largest = fmax(running->largest, group_max(score, shared));
    float shift = largest == -INFINITY ? 0 : largest;
    float fading = running->largest == largest ? 1 : exp(running->largest - largest);
    float weight = exp(score - shift);
    weights[get_local_id(0)] = score == -INFINITY ? -0.0f : fmax(weight, 0);
    places[get_local_id(0)] = place;
    running->total = running->total * fading + group_sum(weight, shared);
    running->largest = largest;
    for (long d = get_local_id(0); d < width; d += LANES) {
        float sum = 0;
        for (int key = 0; key < count; key++)
            sum += skips_hidden && signbit(weights[key])
                       ? 0
                       : weights[key] * load_float(values, dtype, places[key] + d);
        out[d] = out[d] * fading + sum;
    }
}

void clear(global float *out, long width) {
    for (long d = get_local_id(0); d < width; d += LANES) out[d] = 0;
}

// Except with the plain softmax, a query that saw no key keeps its zeros.
void conclude(Running running, long softmax, global float *out, long width) {
    float total = running.total == 0 && softmax != PLAIN_SOFTMAX ? 1 : running.total;
    bool is_zeroed = softmax == NAN_TO_ZERO && isnan(total);
    for (long d = get_local_id(0); d < width; d += LANES) out[d] = is_zeroed ? out[d] * 0 : out[d] / total;
}

// Keys are (pages, heads, dim, slots), and values (pages, heads, slots, dim), in the format CACHE.
// `sharers` neighbouring heads of q use each of their heads.
KERNEL attend_pages(long sharers, float scale, long pages, long heads, long dim, long slots, long lines,
                    long entries, global const float *q, Bytes keys, Bytes values,
                    global const long *positions, global const long *sequences, global const long *table,
                    global float *out, global Fault *fault, int node) {
    local float shared[LANES], weights[LANES];
    local long places[LANES];
    long query = get_group_id(0), row = query / (heads * sharers), head = query / sharers % heads;
    long sequence = sequences[row], position = positions[row];
    bool is_sound = in_range(sequence, lines, fault, node) &&
                    in_range(position, entries * slots, fault, node) &&
                    in_range(table[sequence * entries], pages, fault, node);
    long length = is_sound ? position + 1 : 0;
    q += query * dim;
    out += query * dim;
    Running running = {-INFINITY, 0};
    clear(out, dim);
    for (long start = 0; start < length; start += LANES) {
        long key = start + get_local_id(0), place = 0;
        long page = key < length ? table[sequence * entries + key / slots] : 0;
        float score = -INFINITY;
        if (key < length && in_range(page, pages, fault, node)) {
            long first = (page * heads + head) * dim * slots, slot = key % slots;
            float sum = 0;
            for (long d = 0; d < dim; d++) sum += q[d] * load_float(keys, CACHE, first + d * slots + slot);
            score = sum * scale, place = first + slot * dim;
        }
        absorb(&running, score, place, min(length - start, (long)LANES), values, CACHE, dim, out, shared,
               weights, places, false);
    }
    conclude(running, SAFE_SOFTMAX, out, dim);
}

// q is (heads, queries, dim), k is (heads / sharers, keys, dim), and v the same with `width` for `dim`.
// `mask` may be null. The walk leads to each query's line of it. An entry up to `fill_limit` replaces its
// score.
KERNEL attend(long sharers, float scale, float fill_limit, long softmax, long is_causal, long queries,
              long keys, long dim, long width, global const float *q, global const float *k, Bytes v,
              Walk lines, long mask_step, Bytes mask, int mask_dtype, global float *out) {
    local float shared[LANES], weights[LANES];
    local long places[LANES];
    long query = get_group_id(0), first = query / queries / sharers * keys, line = locate(&lines, query).s0;
    long length = is_causal ? min(keys, query % queries + 1) : keys;
    q += query * dim;
    out += query * width;
    Running running = {-INFINITY, 0};
    clear(out, width);
    for (long start = 0; start < length; start += LANES) {
        long key = start + get_local_id(0);
        float score = -INFINITY;
        if (key < length) {
            float sum = 0, entry = mask ? load_float(mask, mask_dtype, line + key * mask_step) : 0;
            for (long d = 0; d < dim; d++) sum += q[d] * k[(first + key) * dim + d];
            if (mask_dtype == BOOL)
                score = entry != 0 ? sum * scale : -INFINITY;
            else
                score = mask && entry <= fill_limit ? entry : sum * scale + entry;
        }
        absorb(&running, score, (first + key) * width, min(length - start, (long)LANES), v, FLOAT32, width,
               out, shared, weights, places, softmax == SAFE_SOFTMAX);
    }
    conclude(running, keys ? softmax : SAFE_SOFTMAX, out, width);
}
