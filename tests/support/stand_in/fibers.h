#pragma once

extern const unsigned long ARGUMENT_BYTES;

// What kernels read as the time, in nanoseconds. The driver sets it before each launch.
extern unsigned long long gpu_clock;

// Runs a kernel over a grid, with `argument` as its one parameter. Returns 0, or the driver's error code.
// With `backwards`, the last block, warp and lane go first.
int run_grid(void *kernel, const void *argument, unsigned blocks, unsigned threads, bool backwards);
