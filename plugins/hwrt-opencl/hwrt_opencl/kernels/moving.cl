// Kernels that pick values, pack them, or put them in the KV cache.

// x is (outer, size, inner), and the output (outer, picks, inner). Indices from `least` on are allowed.
KERNEL take(long count, long picks, long size, long inner, long least, Bytes x, int x_dtype,
            global const long *indices, global uchar *out, int out_dtype, global Fault *fault, int node) {
    long i = get_global_id(0);
    if (i >= count) return;
    long line = i / inner, index = indices[line % picks];
    index += index < 0 && index >= least ? size : 0;
    if (!in_range(index, size, fault, node)) return;
    long at = (line / picks * size + index) * inner + i % inner;
    if (is_float(x_dtype))
        store_float(out, out_dtype, i, load_float(x, x_dtype, at));
    else
        store_integer(out, out_dtype, i, load_integer(x, x_dtype, at));
}

// One work-item for each block of Q8_0: a half, then 32 signed bytes.
KERNEL quantize(long blocks, global const float *x, global uchar *out) {
    long block = get_global_id(0);
    if (block >= blocks) return;
    x += 32 * block;
    out += 34 * block;
    float peak = 0;
    for (int i = 0; i < 32; i++) peak = fabs(x[i]) <= 127 * 65504.0f ? fmax(peak, fabs(x[i])) : INFINITY;
    float scale = isinf(peak) ? NAN : peak / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    vstore_half_rte(scale, 0, (global half *)out);
    for (int i = 0; i < 32; i++) out[2 + i] = inverse != 0 ? as_uchar((char)round(x[i] * inverse)) : 0;
}

// One work-item for each value of k. Keys are (pages, heads, dim, slots), and values (pages, heads, slots,
// dim).
KERNEL store_kv(long count, long pages, long heads, long dim, long slots, long lines, long entries,
                global const float *k, global const float *v, global uchar *keys, global uchar *values,
                int dtype, global const long *positions, global const long *sequences,
                global const long *table, global Fault *fault, int node) {
    long i = get_global_id(0);
    if (i >= count) return;
    long row = i / (heads * dim), position = positions[row], sequence = sequences[row];
    if (!in_range(sequence, lines, fault, node) || !in_range(position, entries * slots, fault, node)) return;
    long page = table[sequence * entries + position / slots], slot = position % slots;
    if (!in_range(page, pages, fault, node)) return;
    long head = (page * heads + i / dim % heads) * dim * slots;
    store_float(keys, dtype, head + i % dim * slots + slot, k[i]);
    store_float(values, dtype, head + slot * dim + i % dim, v[i]);
}
