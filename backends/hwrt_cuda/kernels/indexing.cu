// Take and Embedding, and the copy that makes another library's strided tensor contiguous.
#include "moving.cuh"

enum { FIRST_AXIS, END_AXIS, COUNTS_BACK };  // options

// The axes of x from FIRST_AXIS up to END_AXIS are indexed as one. A thread takes one value of the output,
// so neighbours read neighbours wherever an index picks a whole row.
KERNEL(take, 256) {
    const Tensor x = operand(step, 0), indices = operand(step, 1), out = operand(step, 2);
    const int end = (int)step.options[END_AXIS];
    const i64 length = x.span((int)step.options[FIRST_AXIS], end), inner = x.span(end, x.rank);
    const i64 items = out.size ? out.size : indices.size;  // Indices that pick nothing are still checked.
    for (i64 i = thread_index(); i < items; i += thread_count()) {
        const i64 pick = out.size ? i / inner : i, outer = pick / indices.size;
        i64 index = load_integer(indices, pick - outer * indices.size);
        if (step.options[COUNTS_BACK] && index < 0 && index >= -length) index += length;
        if (in_range(step, index, length) && out.size)
            store_bits(out, i, bits_as(out.dtype, x, (outer * length + index - pick) * inner + i));
    }
}

// The walk's strides are in bytes, and the source is aligned to its elements only.
KERNEL(gather, 256) {
    const Tensor from = operand(step, 0), out = operand(step, 1);
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        Tensor element = from;
        element.data += offset_of(step.walk, i);
        store_bits(out, i, load_bits(element, 0));
    }
}
