// MatMul in float32, and each Linear that the faster kernels cannot take.
#include "matmul.cuh"

KERNEL(matmul_dots, 256) { multiply_dots<float>(step); }
KERNEL(matmul_squares, SQUARE_THREADS) { multiply_squares<float>(step); }
