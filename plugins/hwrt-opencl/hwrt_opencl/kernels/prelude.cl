// What every kernel shares: reading and writing each dtype, walks over axes, and sums over a group.
//
// All of it is OpenCL C 1.2 with no extension, so there is no double, and half is only a format in memory.
// A dtype is mostly an argument. All work-items take the same branch on it, and one binary serves every
// dtype. LANES, MAX_AXES and the names of dtypes and operations are defined by compiler.py.

#define KERNEL kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void

typedef global const uchar *Bytes;

float half_at(Bytes p) { return vload_half(0, (global const half *)p); }

float8 centred(uchar8 integers, float middle) { return convert_float8(integers) - middle; }

// `width` bits of each of eight bytes, from bit `shift` up.
uchar8 bits(Bytes p, int shift, int width) {
    return (vload8(0, p) >> (uchar8)(shift)) & (uchar8)((1 << width) - 1);
}

// Q4_K and Q5_K: the integers of group g, scaled by its 6-bit step and lowered by its 6-bit minimum.
float8 ranged(Bytes block, int g, uchar8 integers) {
    Bytes packed = block + 4;
    int step = g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | packed[g - 4] >> 6 << 4;
    int minimum = g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | packed[g] >> 6 << 4;
    return convert_float8(integers) * (half_at(block) * step) - half_at(block + 2) * minimum;
}

// Eight floats from value i on. In a block format, i is a multiple of eight.
float8 load8(Bytes p, int dtype, ulong i) {
    int j = i % 32, g = i % 256 / 32;
    switch (dtype) {
    case FLOAT32: return vload8(0, (global const float *)p + i);
    case FLOAT16: return vload_half8(0, (global const half *)p + i);
    case BFLOAT16: return as_float8(convert_uint8(vload8(0, (global const ushort *)p + i)) << 16);
    case Q8_0: p += i / 32 * 34; return convert_float8(as_char8(vload8(0, p + 2 + j))) * half_at(p);
    case Q4_0: p += i / 32 * 18; return centred(bits(p + 2 + j % 16, j / 16 * 4, 4), 8) * half_at(p);
    case Q5_0: {
        p += i / 32 * 22;
        uchar8 high = ((uchar8)(p[2 + j / 8]) >> (uchar8)(0, 1, 2, 3, 4, 5, 6, 7)) & (uchar8)(1);
        return centred(bits(p + 6 + j % 16, j / 16 * 4, 4) | high << (uchar8)(4), 16) * half_at(p);
    }
    case Q4_K: p += i / 256 * 144; return ranged(p, g, bits(p + 16 + g / 2 * 32 + j, g % 2 * 4, 4));
    case Q5_K:
        p += i / 256 * 176;
        return ranged(p, g,
                      bits(p + 48 + g / 2 * 32 + j, g % 2 * 4, 4) | bits(p + 16 + j, g, 1) << (uchar8)(4));
    default: {  // Q6_K
        p += i / 256 * 210;
        uchar8 low = bits(p + g / 4 * 64 + g % 2 * 32 + j, g % 4 / 2 * 4, 4);
        uchar8 high = bits(p + 128 + g / 4 * 32 + j, g % 4 * 2, 2);
        return centred(low | high << (uchar8)(4), 32) * (half_at(p + 208) * as_char(p[192 + 2 * g + j / 16]));
    }
    }
}

long load_integer(Bytes p, int dtype, long i) {
    switch (dtype) {
    case INT64: return ((global const long *)p)[i];
    case INT32: return ((global const int *)p)[i];
    case UINT32: return ((global const uint *)p)[i];
    case INT8: return as_char(p[i]);
    case UINT8: return p[i];
    default:  // BOOL
        return p[i] != 0;
    }
}

bool is_float(int dtype) { return dtype < INT64; }

__attribute__((noinline)) float load_from_block(Bytes p, int dtype, long i) {
    float eight[8];
    vstore8(load8(p, dtype, i & ~7L), 0, eight);
    return eight[i & 7];
}

float load_float(Bytes p, int dtype, long i) {
    switch (dtype) {
    case FLOAT32: return ((global const float *)p)[i];
    case FLOAT16: return vload_half(i, (global const half *)p);
    case BFLOAT16: return as_float((uint)((global const ushort *)p)[i] << 16);
    default: return is_float(dtype) ? load_from_block(p, dtype, i) : (float)load_integer(p, dtype, i);
    }
}

// It wraps around.
void store_integer(global uchar *p, int dtype, long i, long x) {
    if (dtype == INT64)
        ((global long *)p)[i] = x;
    else if (dtype == INT32 || dtype == UINT32)
        ((global uint *)p)[i] = (uint)x;
    else
        p[i] = dtype == BOOL ? x != 0 : (uchar)x;
}

// It rounds to the nearest even float, and cuts to the nearest integer in range.
void store_float(global uchar *p, int dtype, long i, float x) {
    if (dtype == FLOAT32) {
        ((global float *)p)[i] = x;
    } else if (dtype == FLOAT16) {
        vstore_half_rte(x, i, (global half *)p);
    } else if (dtype == BFLOAT16) {
        uint word = as_uint(x);
        ((global ushort *)p)[i] = isnan(x) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
    } else if (dtype == BOOL) {
        p[i] = x != 0;
    } else {
        long whole = isnan(x) ? 0 : x >= 0x1p63f ? LONG_MAX : x <= -0x1p63f ? LONG_MIN : (long)x;
        long high = dtype == INT64    ? LONG_MAX
                    : dtype == INT32  ? INT_MAX
                    : dtype == UINT32 ? UINT_MAX
                    : dtype == INT8   ? CHAR_MAX
                                      : UCHAR_MAX;
        store_integer(p, dtype, i, clamp(whole, dtype == UINT32 || dtype == UINT8 ? 0 : -high - 1, high));
    }
}

// Kernels that take either kind of number are compiled twice.
#ifdef INTEGERS
typedef long Number;
#define load_number load_integer
#define store_number store_integer
#else
typedef float Number;
#define load_number load_float
#define store_number store_float
#endif

// A count in C order over some axes, and where that leads in up to four arrays. The fastest axis is first.
typedef struct {
    long count, axes, start[4], sizes[MAX_AXES], steps[MAX_AXES][4];
} Walk;

long4 locate(const Walk *walk, long i) {
    long4 at = vload4(0, walk->start);
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; axis++) {
        if (axis < walk->axes) {
            long rest = axis + 1 < walk->axes ? i / walk->sizes[axis] : 0;
            at += (i - rest * walk->sizes[axis]) * vload4(0, walk->steps[axis]);
            i = rest;
        }
    }
    return at;
}

float sum8(float8 x) {
    float4 four = x.lo + x.hi;
    return (four.x + four.z) + (four.y + four.w);
}

// Every work-item of a group calls these, and gets the result. `shared` has LANES floats.
float group_sum(float x, local float *shared) {
    shared[get_local_id(0)] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    float8 sums = 0;
    for (int part = 0; part < LANES / 8; part++) sums += vload8(part, shared);
    barrier(CLK_LOCAL_MEM_FENCE);
    return sum8(sums);
}

float group_max(float x, local float *shared) {
    shared[get_local_id(0)] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    float8 most = -INFINITY;
    for (int part = 0; part < LANES / 8; part++) most = fmax(most, vload8(part, shared));
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 four = fmax(most.lo, most.hi);
    return fmax(fmax(four.x, four.y), fmax(four.z, four.w));
}

// The first index of a run that was out of range. The host reads it afterwards, and raises.
typedef struct {
    int is_set, node;
    long index, size;
} Fault;

// Whether this is the run's first fault, which is the one that the host reads.
bool report(global Fault *fault, int node) {
    if (atomic_cmpxchg(&fault->is_set, 0, 1)) return false;
    fault->node = node;
    return true;
}

bool in_range(long index, long size, global Fault *fault, int node) {
    if (index >= 0 && index < size) return true;
    if (report(fault, node)) {
        fault->index = index;
        fault->size = size;
    }
    return false;
}
