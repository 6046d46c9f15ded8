// Wide and narrow tiles for Q5_0 and the K formats. They are a family of their own, so that they are
// compiled only for a model that has such weights.
#include "tiles.cuh"

KERNEL(wide_tiles_q5_0, THREADS) { project<ByteTile, Q5_0, 4>(step); }
KERNEL(wide_tiles_q4_k, THREADS) { project<ByteTile, Q4_K, 4>(step); }
KERNEL(wide_tiles_q5_k, THREADS) { project<ByteTile, Q5_K, 4>(step); }
KERNEL(wide_tiles_q6_k, THREADS) { project<ByteTile, Q6_K, 4>(step); }
KERNEL(narrow_tiles_q5_0, THREADS) { project<ByteTile, Q5_0, 2>(step); }
KERNEL(narrow_tiles_q4_k, THREADS) { project<ByteTile, Q4_K, 2>(step); }
KERNEL(narrow_tiles_q5_k, THREADS, ARCH >= 800 ? 4 : 1) { project<ByteTile, Q5_K, 2>(step); }
KERNEL(narrow_tiles_q6_k, THREADS) { project<ByteTile, Q6_K, 2>(step); }
