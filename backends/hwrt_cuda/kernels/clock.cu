// The last launch of a timed replay. Its start is the end of the launch before it.
#include "prelude.cuh"

KERNEL(stop_clock, WARP) {}
