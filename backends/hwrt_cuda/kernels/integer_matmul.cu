// MatMul of integers and bools. Sums wrap around, so 32 bits are enough for any output but int64.
#include "matmul.cuh"

KERNEL(integer_matmul_dots, 256) { multiply_dots<u64>(step); }
KERNEL(integer_matmul_squares, SQUARE_THREADS) { multiply_squares<u32>(step); }
KERNEL(integer_matmul_long_squares, SQUARE_THREADS) { multiply_squares<u64>(step); }
