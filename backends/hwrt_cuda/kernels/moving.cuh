// Values that move as bits, whatever their dtype.
#pragma once

#include "walks.cuh"

DEVICE u64 load_bits(const Tensor &t, i64 i) {
    switch (element_bytes(t.dtype)) {
    case 8: return ((const u64 *)t.data)[i];
    case 4: return ((const u32 *)t.data)[i];
    case 2: return ((const u16 *)t.data)[i];
    default: return ((const unsigned char *)t.data)[i];
    }
}

// The bits that a value has in `dtype`, which is the tensor's own, float32, or a wider integer.
DEVICE u64 bits_as(int dtype, const Tensor &t, i64 i) {
    return t.dtype == dtype ? load_bits(t, i)
           : dtype == F32   ? __float_as_uint(load(t, i))
                            : load_integer(t, i);
}
