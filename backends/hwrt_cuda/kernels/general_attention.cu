// PagedAttention with a window, a soft cap, sinks, or values of another length than keys. It is a family of
// its own, so that it is compiled only for a model that has one of those.
#include "warp_attention.cuh"

KERNEL(general_attention_float32, WARPS *WARP) { attend<F32, false>(step); }
KERNEL(general_attention_float16, WARPS *WARP) { attend<F16, false>(step); }
KERNEL(general_attention_bfloat16, WARPS *WARP) { attend<BF16, false>(step); }
