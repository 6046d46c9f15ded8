// TopK. Every dtype is compared as integer keys, of which the largest win.
//
// A line's values go into a list of candidates if they beat the k-th best so far. Whenever the list is full
// it is sorted and cut to k, so the time is O(n log k) at worst, and one pass for most lines.
#include "convert.h"
#include "walk.h"

enum { KEYED = 256, SORTED_BY_INSERTION = 8 };

typedef struct {
    int64_t key, index;
} Candidate;

// The input is seen as (outer, length, inner), and has the dtype of the values.
typedef struct {
    const char *x;
    const Tensor *values;
    int64_t *indices;
    int64_t length, inner, k, capacity;
    int64_t flip;     // all ones to find the smallest
    Candidate *room;  // two lists for each thread
} Selection;

// NaN is infinity, and the two zeros are equal. Returns the largest key.
static int64_t read_ranks(const Selection *job, int64_t start, int64_t count, int64_t *restrict keys) {
    const DType dtype = job->values->dtype;
    int64_t gathered[KEYED], best = INT64_MIN;
    Tensor line = {(char *)job->x + bytes_of(dtype, start), dtype};
    if (job->inner > 1) {
        copy_run(bytes_of(dtype, 1), line.data, job->inner, count, (char *)gathered);
        line.data = (char *)gathered;
    }
    if (!is_float(dtype)) {
        read_integers(&line, 0, count, keys);
        for (int64_t i = 0; i < count; i++) best = max(best, keys[i] ^= job->flip);
        return best;
    }
    float buffer[KEYED];
    const float *x = values_at(F32, &line, 0, count, buffer);
    int32_t most = INT32_MIN;
    const int32_t flip = (int32_t)job->flip;
    for (int64_t i = 0; i < count; i++) {
        const float value = choose(isnan(x[i]), INFINITY, x[i]);
        const int32_t size = (int32_t)bits_of(fabsf(value)), sign = (int32_t)bits_of(value) >> 31 ^ flip;
        const int32_t key = (size ^ sign) - sign;
        keys[i] = key, most = key > most ? key : most;
    }
    return most;
}

// Sorts the best `k` of a list to its front, with equal keys in their order. `spare` is as long as the list.
static void sort_best(Candidate *list, Candidate *spare, int64_t count, int64_t k) {
    if (count <= SORTED_BY_INSERTION) {
        for (int64_t i = 1; i < count; i++) {
            const Candidate next = list[i];
            int64_t at = i;
            for (; at > 0 && list[at - 1].key < next.key; at--) list[at] = list[at - 1];
            list[at] = next;
        }
        return;
    }
    const int64_t half = count / 2, wanted = min(k, count);
    sort_best(list, spare, half, k), sort_best(list + half, spare, count - half, k);
    const Candidate *a = list, *a_end = a + min(k, half), *b = list + half, *b_end = b + min(k, count - half);
    int64_t done = 0;
    for (; done < wanted && a < a_end && b < b_end; done++) {
        const bool takes_b = b->key > a->key;
        spare[done] = *(takes_b ? b : a);
        a += !takes_b, b += takes_b;
    }
    memcpy(spare + done, a < a_end ? a : b, (size_t)(wanted - done) * sizeof *list);
    memcpy(list, spare, (size_t)wanted * sizeof *list);
}

static void top_k_task(void *context, int64_t begin, int64_t end, int thread) {
    const Selection *job = context;
    const int64_t k = job->k, inner = job->inner, width = bytes_of(job->values->dtype, 1);
    Candidate *list = job->room + 2 * thread * job->capacity, *spare = list + job->capacity;
    for (int64_t line = begin; line < end; line++) {
        const int64_t start = line / inner * job->length * inner + line % inner;
        int64_t count = 0, least = 0, keys[KEYED];
        bool has_least = false;
        for (int64_t first = 0; first < job->length; first += KEYED) {
            const int64_t size = min(KEYED, job->length - first);
            if (read_ranks(job, start + first * inner, size, keys) <= least && has_least) continue;
            for (int64_t i = 0; i < size; i++) {
                if (has_least && keys[i] <= least) continue;
                if (count == job->capacity) {
                    sort_best(list, spare, count, k);
                    count = k, least = list[k - 1].key, has_least = true;
                }
                list[count++] = (Candidate){keys[i], first + i};
            }
        }
        sort_best(list, spare, count, k);
        for (int64_t i = 0, to = line / inner * k * inner + line % inner; i < k; i++, to += inner) {
            job->indices[to] = list[i].index;
            copy_run(width, job->x + (start + list[i].index * inner) * width, 0, 1,
                     job->values->data + to * width);
        }
    }
}

// Its integers are the axis and `largest`.
static void top_k(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[0], *values = &operands[1];
    const int axis = (int)options->integers[0];
    if (!values->size) return;
    const int64_t length = x->shape[axis], k = values->shape[axis], lines = x->size / length;
    Selection job = {as_plain(context, x, values->dtype),
                     values,
                     (int64_t *)operands[2].data,
                     length,
                     extent(x, axis + 1, x->rank),
                     k,
                     min(length, 2 * k + 4),
                     options->integers[1] ? 0 : -1};
    const int64_t threads = lines > 1 ? pool_threads(context->pool) : 1;
    job.room = temporary(context, 2 * threads * job.capacity * (int64_t)sizeof(Candidate));
    if (!context->fault.kind)
        parallel_for(context->pool, lines, grain_for(length + 16 * k), top_k_task, &job);
}
