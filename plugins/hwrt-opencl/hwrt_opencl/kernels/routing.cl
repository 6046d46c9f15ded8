// One work-item for each row. Each pass finds the best expert that ranks after the last one found.
KERNEL route(long rows, long count, long k, long normalizes, global const float *logits, global int *experts,
             global float *gates) {
    long row = get_global_id(0);
    if (row >= rows) return;
    logits += row * count;
    experts += row * k;
    gates += row * k;
    bool is_void = false;
    for (int e = 0; e < count; e++) is_void |= isnan(logits[e]);
    for (int slot = 0, last = -1; slot < k; slot++) {
        int best = -1;
        for (int e = 0; e < count && !is_void; e++) {
            bool is_left = last < 0 || logits[e] < logits[last] || (logits[e] == logits[last] && e > last);
            if (is_left && (best < 0 || logits[e] > logits[best])) best = e;
        }
        experts[slot] = last = best;
    }
    float largest = is_void ? NAN : logits[experts[0]], total = 0;
    for (int i = 0; i < (normalizes ? k : count) && !is_void; i++)
        total += exp(logits[normalizes ? experts[i] : i] - largest);
    for (int slot = 0; slot < k; slot++)
        gates[slot] = is_void ? NAN : exp(logits[experts[slot]] - largest) / total;
}

// The words of a route record: its header, and the extras that follow its bitmap.
enum { OVERFLOW = 3, POISON, COUNT, BITMAP };
enum { COUNTING, CAPACITY, TRACE_AT, ROWS, COUNTS = 5 };

// One group marks a run's routes in the record that begins at word `offset`.
KERNEL mark(long rows, long count, long k, global const int *experts, global const uint *gates,
            global uint *record, long offset) {
    local uint marked[LANES];
    record += offset;
    global uint *extras = record + BITMAP + (count + 31) / 32;
    long first = extras[ROWS];
    uint valid = 0;
    for (long route = get_local_id(0); route < rows * k; route += LANES) {
        int expert = experts[route];
        if (expert < 0) {
            atomic_or(record + POISON, 1);
        } else {
            valid++;
            atomic_or(record + BITMAP + expert / 32, 1u << expert % 32);
            if (extras[COUNTING]) atomic_inc(extras + COUNTS + expert);
        }
        if (first + route / k < extras[CAPACITY]) {
            global uint *entry = record + extras[TRACE_AT] + (first + route / k) * 2 * k + route % k;
            entry[0] = expert;
            entry[k] = gates[route];
        }
    }
    marked[get_local_id(0)] = valid;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        long total = record[COUNT];
        for (int lane = 0; lane < LANES; lane++) total += marked[lane];
        record[OVERFLOW] |= total > UINT_MAX;
        record[COUNT] = min(total, (long)UINT_MAX);
        extras[ROWS] = min(first + rows, (long)UINT_MAX);
    }
}
