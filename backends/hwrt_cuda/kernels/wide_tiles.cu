// Tiles of 128 rows of weights a block, which reuse the most of what they load.
#include "tiles.cuh"

KERNEL(wide_tiles_float16, THREADS) { project<HalfTile, false, 4>(step); }
KERNEL(wide_tiles_q8_0, THREADS) { project<ByteTile, true, 4>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(wide_tiles_bfloat16, THREADS) { project<BfloatTile, false, 4>(step); }
#endif
