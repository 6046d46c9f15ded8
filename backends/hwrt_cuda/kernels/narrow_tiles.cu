// Tiles of 64 rows of weights a block, for products whose wide tiles would leave multiprocessors idle.
#include "tiles.cuh"

KERNEL(narrow_tiles_float16, THREADS) { project<HalfTile, F16, 2>(step); }
KERNEL(narrow_tiles_q8_0, THREADS) { project<ByteTile, Q8_0, 2>(step); }
KERNEL(narrow_tiles_q4_0, THREADS) { project<ByteTile, Q4_0, 2>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(narrow_tiles_bfloat16, THREADS) { project<BfloatTile, BF16, 2>(step); }
#endif
