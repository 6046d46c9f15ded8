// What every kernel takes, and the loads and reductions that they share. `steps.py` mirrors the structs.
#pragma once

// NVRTC has no standard headers.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;

#define DEVICE static __device__ __forceinline__

// Every kernel begins by noting the time, if its step asks for that. After its name come its launch bounds:
// the most threads in a block, and optionally how many blocks must fit on a multiprocessor.
#define KERNEL(name, ...)                                                                               \
    DEVICE void name##_body(const Step &step);                                                          \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Step step) { \
        if (step.stamp && blockIdx.x == 0 && threadIdx.x == 0) *step.stamp = nanoseconds();             \
        name##_body(step);                                                                              \
    }                                                                                                   \
    DEVICE void name##_body(const Step &step)

#include "instructions.cuh"

enum { WARP = 32, MAX_RANK = 8, MAX_OPERANDS = 16, MAX_OPTIONS = 26, MAX_WALKED = 7 };
enum { NO_EXPERT = -1 };

enum DType {
    ABSENT = -1,
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_K,
    Q5_K,
    Q6_K,
    I64,
    I32,
    U32,
    I8,
    U8,
    BOOL,
    F64
};

// What changes between replays of a graph. It is copied in before each, and `fault` is copied out after.
struct Mailbox {
    struct {
        u64 node;  // counted from 1, and 0 while all is well
        i64 index, limit, unused;
    } fault;
    i64 words[1];  // addresses and row counts, as many as the program needs
};

struct Operand {
    u64 address;
    int slot;  // the word that replaces the address, or -1
    int axis;  // the word that replaces shape[0], or -1
    int dtype, rank;
    i64 row_size;  // the product of all axes but the first
    i64 shape[MAX_RANK];
};

// Axes, and the steps that a few operands take along each, in elements. `walks.cuh` follows it.
struct Walk {
    int rank;
    int run;  // how many neighbours along the last axis a thread may take at once
    i64 sizes[MAX_RANK];
    i64 strides[MAX_WALKED][MAX_RANK];
};

// The one argument of every kernel. Grids are sized for the most rows, and idle threads leave at once.
struct Step {
    Mailbox *mailbox;
    u64 node;
    u64 *stamp;  // where to note when the kernel starts, or null
    double parameters[2];
    i64 options[MAX_OPTIONS];
    Operand operands[MAX_OPERANDS];
    Walk walk;
};

// An operand as it is in this replay. Its address is a multiple of 16.
struct Tensor {
    char *data;
    int dtype, rank;
    i64 rows, size;
    const i64 *shape;

    __device__ i64 dim(int axis) const { return axis ? shape[axis] : rows; }
    __device__ i64 last() const { return dim(rank - 1); }
    __device__ i64 span(int first, int end) const {  // the product of these axes
        i64 product = 1;
        for (int axis = first; axis < end; axis++) product *= dim(axis);
        return product;
    }
    __device__ float *floats() const { return (float *)data; }
};

DEVICE Tensor operand(const Step &step, int position) {
    const Operand &o = step.operands[position];
    const i64 *words = step.mailbox->words;
    const i64 rows = o.axis < 0 ? o.shape[0] : words[o.axis];
    return {(char *)(o.slot < 0 ? o.address : (u64)words[o.slot]),
            o.dtype,
            o.rank,
            rows,
            rows * o.row_size,
            o.shape};
}

DEVICE float infinity() { return __uint_as_float(0x7F800000); }
DEVICE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
DEVICE i64 at_most(i64 a, i64 b) { return a < b ? a : b; }
DEVICE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE i64 thread_count() { return (i64)gridDim.x * blockDim.x; }
DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE float sigmoid_weighted(float x) { return x / (1 + expf(-x)); }

// Unlike fmaxf and fminf, these give NaN if either is.
template <class T>
DEVICE T larger(T a, T b) {
    return a > b || a != a ? a : b;
}
template <class T>
DEVICE T smaller(T a, T b) {
    return a < b || a != a ? a : b;
}

// Whether 0 <= index < limit. The first index that is not becomes the program's fault.
DEVICE bool in_range(const Step &step, i64 index, i64 limit) {
    if (index >= 0 && index < limit) return true;
    if (!atomicCAS(&step.mailbox->fault.node, 0ull, step.node))
        step.mailbox->fault.index = index, step.mailbox->fault.limit = limit;
    return false;
}

// Reports input values that have no integer result. The host knows from the node's brick what they are.
DEVICE void report_undefined(const Step &step) { atomicCAS(&step.mailbox->fault.node, 0ull, step.node); }

DEVICE float bfloat_to_float(u32 bits) { return __uint_as_float(bits << 16); }

DEVICE u16 float_to_bfloat(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (u16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

DEVICE float widen(int dtype, u32 bits) {
    return dtype == F16 ? half_to_float((u16)bits) : bfloat_to_float(bits);
}
DEVICE u16 narrow(int dtype, float x) { return dtype == F16 ? float_to_half(x) : float_to_bfloat(x); }

#include "blocks.cuh"

DEVICE int element_bytes(int dtype) {
    return dtype == I64                                   ? 8
           : dtype == F32 || dtype == I32 || dtype == U32 ? 4
           : dtype == F16 || dtype == BF16                ? 2
                                                          : 1;
}

// The range of an integer dtype.
DEVICE i64 highest(int dtype) {
    return dtype == BOOL ? 1
                         : (i64)(~0ull >> (64 - 8 * element_bytes(dtype) + (dtype != U32 && dtype != U8)));
}
DEVICE i64 lowest(int dtype) { return dtype == BOOL || dtype == U32 || dtype == U8 ? 0 : ~highest(dtype); }

DEVICE i64 load_integer(const Tensor &t, i64 i) {
    switch (t.dtype) {
    case I64: return ((const i64 *)t.data)[i];
    case I32: return ((const int *)t.data)[i];
    case U32: return ((const u32 *)t.data)[i];
    case I8: return ((const signed char *)t.data)[i];
    case BOOL: return t.data[i] != 0;
    default: return ((const unsigned char *)t.data)[i];
    }
}

DEVICE float load(const Tensor &t, i64 i) {
    if (t.dtype == F32) return t.floats()[i];
    if (t.dtype == F16 || t.dtype == BF16) return widen(t.dtype, ((const u16 *)t.data)[i]);
    return in_blocks(t.dtype) ? load_from_blocks(t.data, t.size, t.dtype, i) : (float)load_integer(t, i);
}

// For code that is written once for floats and for integers.
template <class T>
DEVICE T load_as(const Tensor &t, i64 i) {
    return (T)load_integer(t, i);
}
template <>
__device__ __forceinline__ float load_as<float>(const Tensor &t, i64 i) {
    return load(t, i);
}

// Stores as many of the low bits as an element has, so an integer wraps around.
DEVICE void store_bits(const Tensor &t, i64 i, u64 bits) {
    switch (element_bytes(t.dtype)) {
    case 8: ((u64 *)t.data)[i] = bits; break;
    case 4: ((u32 *)t.data)[i] = (u32)bits; break;
    case 2: ((u16 *)t.data)[i] = (u16)bits; break;
    default: t.data[i] = t.dtype == BOOL ? bits != 0 : (char)bits;
    }
}

// Four neighbours, aligned so that they move in as few accesses as can be.
template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Four {
    T at[4];
};

// Eight neighbours from a multiple of 8 on, in 16-byte loads.
template <int dtype>
DEVICE void load_eight(const char *data, i64 first, float (&to)[8]) {
    if (dtype == F32) {
        const float4 a = ((const float4 *)data)[first / 4], b = ((const float4 *)data)[first / 4 + 1];
        to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w, to[4] = b.x, to[5] = b.y, to[6] = b.z,
        to[7] = b.w;
    } else {
        const uint4 bits = ((const uint4 *)data)[first / 8];
        const u32 pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[2 * i] = widen(dtype, pairs[i] & 0xFFFF), to[2 * i + 1] = widen(dtype, pairs[i] >> 16);
    }
}

DEVICE float exchange(float x, int lanes) { return __shfl_xor_sync(0xFFFFFFFF, x, lanes); }
DEVICE u64 exchange(u64 x, int lanes) { return __shfl_xor_sync(0xFFFFFFFF, x, lanes); }

struct Sum {
    template <class T>
    __device__ static T of(T a, T b) {
        return a + b;
    }
};
struct MaxOrNan {
    __device__ static float of(float a, float b) { return larger(a, b); }
};
struct Max {
    __device__ static float of(float a, float b) { return fmaxf(a, b); }
};

// Over each group of `lanes` neighbours. The whole warp must call it, and every lane gets its result.
template <class Operation, class T>
DEVICE T warp_reduce(T x, int lanes = WARP) {
#pragma unroll
    for (int apart = lanes / 2; apart; apart /= 2) x = Operation::of(x, exchange(x, apart));
    return x;
}

template <class Operation>
DEVICE float block_reduce(float x) {
    __shared__ float of_warp[WARP];
    x = warp_reduce<Operation>(x);
    __syncthreads();  // An earlier call may still be reading.
    if (lane_index() == 0) of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    x = of_warp[0];
    for (u32 warp = 1; warp < blockDim.x / WARP; warp++) x = Operation::of(x, of_warp[warp]);
    return x;
}
