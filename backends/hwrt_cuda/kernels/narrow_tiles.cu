// Tiles of 64 rows of weights a block, for products whose wide tiles would leave multiprocessors idle.
#include "tiles.cuh"

KERNEL(narrow_tiles_float16, THREADS) { project<HalfTile, false, 2>(step); }
KERNEL(narrow_tiles_q8_0, THREADS) { project<ByteTile, true, 2>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(narrow_tiles_bfloat16, THREADS) { project<BfloatTile, false, 2>(step); }
#endif
