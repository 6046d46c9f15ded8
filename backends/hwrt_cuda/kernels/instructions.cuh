// All the inline assembly. Each instruction also has a plain C++ form, which says what it means.
#pragma once

#ifdef __CUDA_ARCH__
#define ARCH __CUDA_ARCH__
#else
#define ARCH 0
#endif

DEVICE float half_to_float(u16 bits) {
#if ARCH
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    const u32 rest = (u32)(bits & 0x7FFF) << 13;
    const float size =
        rest >= 0x0F800000 ? __uint_as_float(rest | 0x7F800000) : __uint_as_float(rest) * 0x1p112f;
    return bits >> 15 ? -size : size;
#endif
}

DEVICE u16 float_to_half(float x) {
#if ARCH
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    const u32 sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(fabsf(x));
    if (bits >= 0x47800000) return sign | (x != x ? 0x7E00 : 0x7C00);
    if (bits < 0x38800000) return sign | (u32)__float2int_rn(fabsf(x) * 0x1p24f);
    return sign | (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13;
#endif
}

// A clock that all multiprocessors share. It ticks every 32 ns on Hopper, and about every µs before that.
DEVICE u64 nanoseconds() {
#if ARCH
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
#endif
}

// Starts copying 16 bytes to shared memory, or writing zeros there unless `wanted`. `from` is always valid.
DEVICE void start_copy(uint4 *to, const uint4 *from, bool wanted) {
#if ARCH >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((u32)__cvta_generic_to_shared(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                 : "memory");
#else
    *to = wanted ? *from : uint4{0, 0, 0, 0};
#endif
}

// Closes a group of copies.
DEVICE void commit_copies() {
#if ARCH >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's groups, except the newest `pending`.
template <int pending>
DEVICE void await_copies() {
#if ARCH >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
#endif
}

// The tile primitive, through which all use of tensor cores goes. A warp adds A × Bᵀ to C, where A is
// 16 rows and B is 8 rows, each of 32 bytes: 16 halves or 32 int8 values. With g = lane / 4 and t = lane % 4,
//
//   a[0], a[2]   are words t and t + 4 of A's row g, and a[1], a[3] the same of row g + 8;
//   b[0], b[1]   are words t and t + 4 of B's row g;
//   c[0], c[1]   are columns 2t and 2t + 1 of C's row g, and c[2], c[3] the same of row g + 8.
//
// A format says how two words multiply, and which instruction does the whole tile.
template <class Format>
DEVICE void plain_tile(typename Format::Sum (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int word = 0; word < 8; word++) {
        u32 rows[2], columns[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = __shfl_sync(0xFFFFFFFF, a[word / 4 * 2 + i], 4 * g + word % 4);
            columns[i] = __shfl_sync(0xFFFFFFFF, b[word / 4], 4 * (2 * t + i) + word % 4);
        }
        for (int i = 0; i < 4; i++) c[i] += Format::dot(rows[i / 2], columns[i % 2]);
    }
}

#define MMA(shape_and_types, kind)                                        \
    asm volatile("mma.sync.aligned." shape_and_types                      \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

struct HalfTile {
    typedef float Sum;
    __device__ static float dot(u32 a, u32 b) {
        return half_to_float((u16)a) * half_to_float((u16)b) +
               half_to_float(a >> 16) * half_to_float(b >> 16);
    }
    __device__ static void multiply(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if ARCH >= 800
        MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#elif ARCH >= 750
#pragma unroll
        for (int k = 0; k < 2; k++)
            asm volatile(
                "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
                "{%0,%1,%2,%3};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#else
        plain_tile<HalfTile>(c, a, b);
#endif
    }
};

struct BfloatTile {
    typedef float Sum;
    __device__ static float dot(u32 a, u32 b) {
        return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
               __uint_as_float(a & 0xFFFF0000) * __uint_as_float(b & 0xFFFF0000);
    }
    __device__ static void multiply(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if ARCH >= 800
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
#else
        plain_tile<BfloatTile>(c, a, b);
#endif
    }
};

struct ByteTile {
    typedef int Sum;
    __device__ static int dot(u32 a, u32 b) { return __dp4a((int)a, (int)b, 0); }
    __device__ static void multiply(int (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if ARCH >= 800
        MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#elif ARCH >= 750
#pragma unroll
        for (int i = 0; i < 4; i++)
            asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                         : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                         : "r"(a[i]), "r"(b[i / 2]));
#else
        plain_tile<ByteTile>(c, a, b);
#endif
    }
};
