// Loads and stores of up to four neighbours. A run of four starts at a multiple of four, so it is one access.
#pragma once

#include "prelude.cuh"

// `stride` is 1, or 0 for a value that is broadcast. What is past `count` is zero.
template <class T>
DEVICE Four<T> load_each(const Tensor &t, i64 first, i64 stride, int count) {
    Four<T> run = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count) run.at[i] = load_as<T>(t, first + i * stride);
    return run;
}

DEVICE void load_run(const Tensor &t, i64 first, i64 stride, int count, Four<i64> &run) {
    run = load_each<i64>(t, first, stride, count);
}

DEVICE void load_run(const Tensor &t, i64 first, i64 stride, int count, Four<float> &run) {
    const bool whole = count == 4 && stride == 1;
    if (whole && t.dtype == F32) {
        run = *(const Four<float> *)(t.floats() + first);
    } else if (whole && (t.dtype == F16 || t.dtype == BF16)) {
        const Four<u16> bits = *(const Four<u16> *)(t.data + 2 * first);
#pragma unroll
        for (int i = 0; i < 4; i++) run.at[i] = widen(t.dtype, bits.at[i]);
    } else {
        run = load_each<float>(t, first, stride, count);
    }
}

template <class Stored, class T, class Convert>
DEVICE void store_converted(const Tensor &t, i64 first, int count, const Four<T> &run, Convert convert) {
    const Four<Stored> stored = {{(Stored)convert(run.at[0]), (Stored)convert(run.at[1]),
                                  (Stored)convert(run.at[2]), (Stored)convert(run.at[3])}};
    Stored *to = (Stored *)t.data + first;
    if (count == 4) {
        *(Four<Stored> *)to = stored;
        return;
    }
#pragma unroll
    for (int i = 0; i < 3; i++)
        if (i < count) to[i] = stored.at[i];
}

// To floats or to bools.
DEVICE void store_run(const Tensor &t, i64 first, int count, const Four<float> &run) {
    if (t.dtype == F32)
        store_converted<float>(t, first, count, run, [](float x) { return x; });
    else if (t.dtype == BOOL)
        store_converted<char>(t, first, count, run, [](float x) { return x != 0; });
    else
        store_converted<u16>(t, first, count, run, [&](float x) { return narrow(t.dtype, x); });
}

// To integers, which wrap around, or to bools.
DEVICE void store_run(const Tensor &t, i64 first, int count, const Four<i64> &run) {
    const auto bits = [&](i64 x) { return t.dtype == BOOL ? (i64)(x != 0) : x; };
    switch (element_bytes(t.dtype)) {
    case 8: store_converted<i64>(t, first, count, run, bits); break;
    case 4: store_converted<u32>(t, first, count, run, bits); break;
    default: store_converted<char>(t, first, count, run, bits);
    }
}
