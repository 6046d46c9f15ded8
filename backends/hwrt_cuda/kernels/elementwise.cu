// Add, Multiply and Silu. A thread takes four neighbours at a time, in one load where the layout allows.
#include "broadcast.cuh"

template <class T>
DEVICE T combine(bool is_product, T a, T b) {
    return is_product ? a * b : a + b;
}

// Integers wrap around, as NumPy's do.
DEVICE void store_integer(const Tensor &t, i64 i, u64 value) {
    if (t.dtype == I64)
        ((u64 *)t.data)[i] = value;
    else if (t.dtype == I32 || t.dtype == U32)
        ((u32 *)t.data)[i] = (u32)value;
    else
        t.data[i] = t.dtype == BOOL ? value != 0 : (char)value;
}

DEVICE void arithmetic(const Step &step, bool is_product) {
    const Tensor a = operand(step, 0), b = operand(step, 1), out = operand(step, 2);
    const bool alike = a.size == out.size && b.size == out.size;
    const i64 quads = alike && a.dtype == F32 && b.dtype == F32 ? out.size / 4 : 0;
    for (i64 i = thread_index(); i < quads; i += thread_count()) {
        const float4 x = ((const float4 *)a.data)[i], y = ((const float4 *)b.data)[i];
        ((float4 *)out.data)[i] = {combine(is_product, x.x, y.x), combine(is_product, x.y, y.y),
                                   combine(is_product, x.z, y.z), combine(is_product, x.w, y.w)};
    }
    for (i64 i = 4 * quads + thread_index(); i < out.size; i += thread_count()) {
        i64 in_a = i, in_b = i;
        if (!alike) broadcast(a, b, 0, i, in_a, in_b);
        if (out.dtype == F32)
            out.floats()[i] = combine(is_product, load(a, in_a), load(b, in_b));
        else
            store_integer(out, i, combine<u64>(is_product, load_integer(a, in_a), load_integer(b, in_b)));
    }
}

KERNEL(add, 256) { arithmetic(step, false); }
KERNEL(multiply, 256) { arithmetic(step, true); }

KERNEL(silu, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    const i64 quads = x.dtype == F32 ? x.size / 4 : 0;
    for (i64 i = thread_index(); i < quads; i += thread_count()) {
        const float4 v = ((const float4 *)x.data)[i];
        ((float4 *)out.data)[i] = {sigmoid_weighted(v.x), sigmoid_weighted(v.y), sigmoid_weighted(v.z),
                                   sigmoid_weighted(v.w)};
    }
    for (i64 i = 4 * quads + thread_index(); i < x.size; i += thread_count())
        out.floats()[i] = sigmoid_weighted(load(x, i));
}
