// Tiles of 128 rows of weights a block, which reuse the most of what they load.
#include "tiles.cuh"

enum { HALF_BLOCKS = ARCH >= 800 ? 4 : 1 };  // Left alone, the compiler takes the registers of the fourth.

KERNEL(wide_tiles_float16, THREADS, HALF_BLOCKS) { project<HalfTile, F16, 4>(step); }
KERNEL(wide_tiles_q8_0, THREADS) { project<ByteTile, Q8_0, 4>(step); }
KERNEL(wide_tiles_q4_0, THREADS) { project<ByteTile, Q4_0, 4>(step); }
#if ARCH != 750  // Its tensor cores lack bfloat16.
KERNEL(wide_tiles_bfloat16, THREADS, HALF_BLOCKS) { project<BfloatTile, BF16, 4>(step); }
#endif
