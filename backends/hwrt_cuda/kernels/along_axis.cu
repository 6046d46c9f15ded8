// TakeAlongAxis, Scatter, CumSum, CumProd and TopK. The first option of each is the axis.
#include "moving.cuh"

enum { AXIS };

// Where element `i` of `part` lies in `whole`, with nothing counted for `axis`, or for an axis of size 1.
DEVICE i64 offset_in(const Tensor &whole, const Tensor &part, i64 i, int axis) {
    i64 offset = 0, stride = 1;
    for (int at = part.rank - 1; at >= 0; i /= part.dim(at), stride *= whole.dim(at--))
        if (at != axis && whole.dim(at) > 1) offset += i % part.dim(at) * stride;
    return offset;
}

// Makes a negative index count from the start. False after a fault.
DEVICE bool count_back(const Step &step, i64 &index, i64 length) {
    if (index < 0 && index >= -length) index += length;
    return in_range(step, index, length);
}

KERNEL(take_along_axis, 256) {
    const Tensor x = operand(step, 0), indices = operand(step, 1), out = operand(step, 2);
    const int axis = (int)step.options[AXIS];
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        i64 index = load_integer(indices, i);
        if (count_back(step, index, x.dim(axis)))
            store_bits(out, i,
                       bits_as(out.dtype, x, offset_in(x, out, i, axis) + index * x.span(axis + 1, x.rank)));
    }
}

// Scatter takes three launches, and keeps a 64-bit cell for each value. With a reduction the cell holds the
// value so far, and else the number of the last update that came to it, counted from 1.
enum { DATA, INDICES, UPDATES, SCATTERED, CELLS };  // operands
enum { REDUCTION = 1 };
enum Reduction { REPLACE, ADD, MULTIPLY, LARGEST, SMALLEST };

DEVICE u64 cell_of(const Tensor &t, i64 i, bool is_float) {
    return is_float ? __float_as_uint(load(t, i)) : (u64)load_integer(t, i);
}

DEVICE u64 combined(int reduction, bool is_float, u64 a, u64 b) {
    if (reduction == REPLACE) return larger(a, b);
    if (!is_float && reduction >= LARGEST) return (reduction == LARGEST) == ((i64)a > (i64)b) ? a : b;
    if (!is_float) return reduction == ADD ? a + b : a * b;
    const float x = __uint_as_float((u32)a), y = __uint_as_float((u32)b);
    return __float_as_uint(reduction == ADD        ? x + y
                           : reduction == MULTIPLY ? x * y
                           : reduction == LARGEST  ? larger(x, y)
                                                   : smaller(x, y));
}

KERNEL(scatter_start, 256) {
    const Tensor x = operand(step, DATA), indices = operand(step, INDICES);
    const bool is_float = operand(step, SCATTERED).dtype < I64;
    u64 *cells = (u64 *)operand(step, CELLS).data;
    for (i64 i = thread_index(); i < x.size; i += thread_count())
        cells[i] = step.options[REDUCTION] == REPLACE ? 0 : cell_of(x, i, is_float);
    for (i64 i = thread_index(); i < indices.size; i += thread_count()) {
        i64 index = load_integer(indices, i);
        count_back(step, index, x.dim((int)step.options[AXIS]));
    }
}

KERNEL(scatter_updates, 256) {
    const Tensor x = operand(step, DATA), indices = operand(step, INDICES), updates = operand(step, UPDATES);
    const int axis = (int)step.options[AXIS], reduction = (int)step.options[REDUCTION];
    const bool is_float = operand(step, SCATTERED).dtype < I64;
    for (i64 i = thread_index(); i < updates.size; i += thread_count()) {
        i64 index = load_integer(indices, offset_in(indices, updates, i, -1));
        if (!count_back(step, index, x.dim(axis))) continue;
        u64 *cell = (u64 *)operand(step, CELLS).data + offset_in(x, updates, i, axis) +
                    index * x.span(axis + 1, x.rank);
        const u64 own = reduction == REPLACE ? (u64)i + 1 : cell_of(updates, i, is_float);
        for (u64 seen = *cell, expected = ~seen; seen != expected;)
            expected = seen, seen = atomicCAS(cell, expected, combined(reduction, is_float, expected, own));
    }
}

KERNEL(scatter_finish, 256) {
    const Tensor x = operand(step, DATA), updates = operand(step, UPDATES), out = operand(step, SCATTERED);
    const u64 *cells = (const u64 *)operand(step, CELLS).data;
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        const u64 cell = cells[i];
        const bool replaces = step.options[REDUCTION] == REPLACE;
        store_bits(out, i,
                   !replaces ? cell
                   : cell    ? bits_as(out.dtype, updates, cell - 1)
                             : bits_as(out.dtype, x, i));
    }
}

// A team of neighbouring threads takes a line, and each of them a piece of it. A thread first totals its
// piece, and then goes through it again from the total of the pieces before it.
enum { MULTIPLIES = 1, EXCLUSIVE, REVERSE, TEAM };

template <class T>
DEVICE void run_along(const Step &step) {
    __shared__ T totals[256];
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const int axis = (int)step.options[AXIS], team = (int)step.options[TEAM], member = threadIdx.x % team;
    const i64 length = x.dim(axis), inner = x.span(axis + 1, x.rank), lines = x.size ? x.size / length : 0;
    const i64 piece = ceil_div(length, team), first = member * piece;
    const bool multiplies = step.options[MULTIPLIES];
    for (i64 base = (i64)blockIdx.x * blockDim.x; base < lines * team; base += thread_count()) {
        const i64 line = (base + threadIdx.x) / team, end = line < lines ? at_most(first + piece, length) : 0;
        const i64 stride = step.options[REVERSE] ? -inner : inner;
        const i64 start =
            (line / inner * length + (step.options[REVERSE] ? length - 1 : 0)) * inner + line % inner;
        T total = multiplies;
        if (team > 1) {
            for (i64 at = first; at < end; at++) {
                const T value = load_as<T>(x, start + at * stride);
                total = multiplies ? total * value : total + value;
            }
            __syncthreads();  // The line before may still be reading.
            totals[threadIdx.x] = total, total = multiplies;
            __syncthreads();
            for (u32 other = threadIdx.x - member; other < threadIdx.x; other++)
                total = multiplies ? total * totals[other] : total + totals[other];
        }
        for (i64 at = first; at < end; at++) {
            const T value = load_as<T>(x, start + at * stride), before = total;
            total = multiplies ? total * value : total + value;
            ((T *)out.data)[start + at * stride] = step.options[EXCLUSIVE] ? before : total;
        }
    }
}

KERNEL(cumulative_floats, 256) { run_along<float>(step); }
KERNEL(cumulative_integers, 256) { run_along<u64>(step); }

// TopK. A block sorts a line's keys and indices in global memory, by Batcher's bitonic network in the form
// whose pairs all face one way, which sorts any length.
enum { PICKS_LARGEST = 1 };

// NaN is infinity, and the two zeros are equal.
DEVICE i64 rank_of(const Tensor &x, i64 i) {
    if (x.dtype >= I64) return load_integer(x, i);
    const float value = load(x, i);
    const i64 size = __float_as_uint(value != value ? infinity() : fabsf(value));
    return value < 0 ? -size : size;
}

KERNEL(top_k, 1024) {
    const Tensor x = operand(step, 0), values = operand(step, 1), indices = operand(step, 2);
    const int axis = (int)step.options[AXIS];
    const i64 length = x.dim(axis), k = values.dim(axis), inner = x.span(axis + 1, x.rank);
    for (i64 line = blockIdx.x; line * k < values.size; line += gridDim.x) {
        i64 *keys = (i64 *)operand(step, 3).data + 2 * blockIdx.x * length, *places = keys + length;
        const i64 start = line / inner * length * inner + line % inner;
        __syncthreads();  // The line before may still be read.
        for (i64 at = threadIdx.x; at < length; at += blockDim.x)
            keys[at] = rank_of(x, start + at * inner) ^ (step.options[PICKS_LARGEST] - 1), places[at] = at;
        for (i64 span = 2; span / 2 < length; span *= 2)
            for (i64 apart = span / 2; apart; apart /= 2) {
                __syncthreads();
                for (i64 at = threadIdx.x; at < length; at += blockDim.x) {
                    const i64 other = at ^ (2 * apart == span ? span - 1 : apart);
                    if (other < at || other >= length) continue;
                    const i64 key = keys[at], place = places[at];
                    if (keys[other] == key ? places[other] < place : keys[other] > key)
                        keys[at] = keys[other], places[at] = places[other], keys[other] = key,
                        places[other] = place;
                }
            }
        __syncthreads();
        for (i64 at = threadIdx.x; at < k; at += blockDim.x) {
            const i64 to = (line / inner * k + at) * inner + line % inner;
            ((i64 *)indices.data)[to] = places[at];
            store_bits(values, to, bits_as(values.dtype, x, start + places[at] * inner));
        }
    }
}
