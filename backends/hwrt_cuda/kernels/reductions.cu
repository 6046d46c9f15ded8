// Sum, Mean, Max, Min, Argmax and Argmin, over any axes.
//
// The walk has the kept axes and then the reduced ones. LANES threads of a block share an output, SPACING
// threads apart: 1 if the last axis is reduced, and otherwise so far that neighbours take neighbouring
// outputs. Either way a warp's loads are neighbours. SPLITS blocks share those outputs too, and leave
// partials, which a second launch of the same kernel merges. The order is fixed, so a run repeats its bits.
#include "walks.cuh"

enum { THREADS = 256, AT_ONCE = 4 };
enum { X, OUT, PARTIALS };                                 // operands
enum { KIND, KEPT_AXES, LANES, SPACING, SPLITS, MERGES };  // options; MERGES counts an output's partials
enum Kind { SUM, MEAN, MAX, MIN, ARGMAX, ARGMIN };         // in the order of `reductions.py`

DEVICE float plus(float a, float b) { return a + b; }
DEVICE i64 plus(i64 a, i64 b) { return (u64)a + b; }

template <class T>
struct Total {
    T value;

    __device__ static Total none() { return {0}; }
    __device__ static Total of(int, T value, i64) { return {value}; }
    __device__ void take(const Total &other) { value = plus(value, other.value); }
    __device__ void store(int kind, const Tensor &out, i64 at, i64 length) const {
        ((T *)out.data)[at] = kind == MEAN ? (T)((float)value / length) : value;
    }
};

// These reverse the order, so that the smallest value is found as the largest.
DEVICE float mirrored(float x) { return -x; }
DEVICE i64 mirrored(i64 x) { return ~x; }

DEVICE void set_lowest(float &x) { x = -infinity(); }
DEVICE void set_lowest(i64 &x) { x = lowest(I64); }

// The extreme of no integers is the far end of their own dtype.
DEVICE void store_extreme(const Tensor &out, i64 at, float x) { out.floats()[at] = x; }
DEVICE void store_extreme(const Tensor &out, i64 at, i64 x) {
    store_bits(out, at, smaller(larger(x, lowest(out.dtype)), highest(out.dtype)));
}

// The first of the largest values, where a NaN is larger than any number.
template <class T>
struct Peak {
    T value;
    i64 index;

    __device__ static Peak none() {
        Peak peak = {0, highest(I64)};
        return set_lowest(peak.value), peak;
    }
    __device__ static Peak of(int kind, T value, i64 index) {
        return {kind == MIN || kind == ARGMIN ? mirrored(value) : value, index};
    }
    __device__ static bool beats(T a, T b) { return a > b || (a != a && b == b); }
    __device__ void take(const Peak &other) {
        if (beats(other.value, value) || (other.index < index && !beats(value, other.value))) *this = other;
    }
    __device__ void store(int kind, const Tensor &out, i64 at, i64 length) const {
        if (kind >= ARGMAX)
            ((i64 *)out.data)[at] = length ? index : 0;
        else
            store_extreme(out, at, kind == MIN ? mirrored(value) : value);
    }
};

// One thread's share of an output's values, with several loads in flight.
template <class State>
DEVICE State fold(const Step &step, const Tensor &x, i64 output, i64 first, i64 stride, i64 length) {
    typedef decltype(State::value) T;
    const int kept = (int)step.options[KEPT_AXES];
    const i64 start = offset_of(step.walk, output, 0, kept);
    State state = State::none();
    for (i64 i = first; i < length; i += AT_ONCE * stride) {
        T values[AT_ONCE];
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++)
            if (i + n * stride < length)
                values[n] = load_as<T>(x, start + offset_of(step.walk, i + n * stride, kept, step.walk.rank));
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++)
            if (i + n * stride < length)
                state.take(State::of((int)step.options[KIND], values[n], i + n * stride));
    }
    return state;
}

template <class State>
DEVICE void reduce(const Step &step) {
    __shared__ State states[THREADS];
    const Tensor x = operand(step, X), out = operand(step, OUT);
    State *partials = (State *)operand(step, PARTIALS).data;
    if (!out.size) return;
    const int lanes = (int)step.options[LANES], spacing = (int)step.options[SPACING],
              together = THREADS / lanes;
    const int lane = threadIdx.x / spacing % lanes,
              own = spacing == 1 ? threadIdx.x / lanes : threadIdx.x % spacing;
    const i64 length = x.size / out.size, splits = step.options[SPLITS], merges = step.options[MERGES];

    for (i64 item = blockIdx.x; item < ceil_div(out.size, together) * splits; item += gridDim.x) {
        const i64 output = item / splits * together + own, split = item % splits;
        State state = State::none();
        if (output < out.size && !merges)
            state = fold<State>(step, x, output, split * lanes + lane, splits * lanes, length);
        for (i64 i = lane; output < out.size && i < merges; i += lanes)
            state.take(partials[output * merges + i]);

        // In each round the upper half of the lanes hands over, so no slot is written twice.
        for (int half = lanes / 2; half; half /= 2) {
            if (lane >= half && lane < 2 * half) states[threadIdx.x] = state;
            __syncthreads();
            if (lane < half) state.take(states[threadIdx.x + half * spacing]);
        }
        if (lanes > 1) __syncthreads();  // The next item writes the slots again.
        if (lane || output >= out.size) continue;
        if (splits > 1)
            partials[output * splits + split] = state;
        else
            state.store((int)step.options[KIND], out, output, length);
    }
}

KERNEL(total_floats, THREADS) { reduce<Total<float>>(step); }
KERNEL(total_integers, THREADS) { reduce<Total<i64>>(step); }
KERNEL(peak_floats, THREADS) { reduce<Peak<float>>(step); }
KERNEL(peak_integers, THREADS) { reduce<Peak<i64>>(step); }
