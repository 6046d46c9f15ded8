// Tiles of 128 rows of weights a block, which reuse the most of what they load.
#include "tiles.cuh"

KERNEL(wide_tiles_float16, THREADS) { project<HalfTile, F16, 4>(step); }
KERNEL(wide_tiles_q8_0, THREADS) { project<ByteTile, Q8_0, 4>(step); }
KERNEL(wide_tiles_q4_0, THREADS) { project<ByteTile, Q4_0, 4>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(wide_tiles_bfloat16, THREADS) { project<BfloatTile, BF16, 4>(step); }
#endif
