// A float cannot hold a late position's angle closely enough, so the angle is the sum of two.
KERNEL rope_angles(long count, long width, global const long *positions, global const float *frequencies,
                   global float *cosines, global float *sines) {
#pragma OPENCL FP_CONTRACT OFF
    long i = get_global_id(0);
    if (i >= count) return;
    long position = positions[i / width];
    float rounded = position, frequency = frequencies[i % width], large = rounded * frequency;
    float small = fma(rounded, frequency, -large) + (position - (long)rounded) * frequency;
    cosines[i] = cos(large) * cos(small) - sin(large) * sin(small);
    sines[i] = sin(large) * cos(small) + cos(large) * sin(small);
}

// One work-item for each pair. A head has `turns` pairs, and a row `pairs`.
KERNEL rope(long count, long pairs, long turns, long in_halves, global const float *x,
            global const float *cosines, global const float *sines, global float *out) {
    long i = get_global_id(0);
    if (i >= count) return;
    long turn = i % turns, angle = i / pairs * turns + turn;
    long first = in_halves ? 2 * i - turn : 2 * i, second = first + (in_halves ? turns : 1);
    out[first] = x[first] * cosines[angle] - x[second] * sines[angle];
    out[second] = x[second] * cosines[angle] + x[first] * sines[angle];
}
