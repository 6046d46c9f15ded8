// Every kernel, as one translation unit that is compiled once for each instruction set.
// The build names the table, as in -DTABLE=kernels_avx2.
#include "attention.c"
#include "elementwise.c"
#include "indexing.c"
#include "linear.c"
#include "matmul.c"
#include "normalization.c"
#include "rotary.c"

const NamedKernel TABLE[] = {
    {"Add", add},
    {"Embedding", embedding},
    {"GatedLinear", gated_linear},
    {"Linear", linear},
    {"LogSoftmax", log_softmax},
    {"MatMul", matmul},
    {"Multiply", multiply},
    {"PagedAttention", paged_attention},
    {"QkvProjection", qkv_projection},
    {"RmsNorm", rms_norm},
    {"Rope", rope},
    {"RopeAngles", rope_angles},
    {"Silu", silu},
    {"Softmax", softmax},
    {"StoreKv", store_kv},
    {NULL, NULL},
};
