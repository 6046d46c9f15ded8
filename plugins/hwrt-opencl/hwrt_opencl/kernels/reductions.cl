// `lanes` neighbouring work-items share each output, and the first of them joins their results.
// The walk `kept` leads to where an output's values begin, and `reduced` from there to each of them.

#define RUN 256

// It sums in runs, since one long chain of floats would stall.
KERNEL sum(long lanes, Walk kept, Walk reduced, Bytes x, int x_dtype, global uchar *out, int out_dtype,
           long is_mean) {
    local Number totals[LANES];
    long output = get_global_id(0) / lanes, lane = get_global_id(0) % lanes;
    long count = output < kept.count ? reduced.count : 0, first = count ? locate(&kept, output).s0 : 0;
    Number total = 0;
    for (long start = lane; start < count; start += RUN * lanes) {
        Number part = 0;
        for (long i = start; i < min(count, start + RUN * lanes); i += lanes)
            part += load_number(x, x_dtype, first + locate(&reduced, i).s0);
        total += part;
    }
    totals[get_local_id(0)] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane == 0 && output < kept.count) {
        for (int other = 1; other < lanes; other++) total += totals[get_local_id(0) + other];
        store_number(out, out_dtype, output, is_mean ? total / count : total);
    }
}

// A NaN beats every number.
bool beats(Number a, Number b, bool wants_least) {
    return b == b && (a != a || (wants_least ? a < b : a > b));
}

// `best` comes in as the far end of the dtype's range.
KERNEL extreme(long lanes, Walk kept, Walk reduced, Bytes x, int x_dtype, global uchar *out, int out_dtype,
               long wants_least, long wants_index, Number best) {
    local Number values[LANES];
    local long indices[LANES];
    long output = get_global_id(0) / lanes, lane = get_global_id(0) % lanes, index = 0;
    long count = output < kept.count ? reduced.count : 0, first = count ? locate(&kept, output).s0 : 0;
    for (long i = lane; i < count; i += lanes) {
        Number value = load_number(x, x_dtype, first + locate(&reduced, i).s0);
        if (beats(value, best, wants_least)) best = value, index = i;
    }
    int own = get_local_id(0);
    values[own] = best;
    indices[own] = index;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane == 0 && output < kept.count) {
        for (int other = own + 1; other < own + lanes; other++)
            if (indices[other] < index ? !beats(best, values[other], wants_least)
                                       : beats(values[other], best, wants_least))
                best = values[other], index = indices[other];
        if (wants_index)
            store_integer(out, out_dtype, output, index);
        else
            store_number(out, out_dtype, output, best);
    }
}
