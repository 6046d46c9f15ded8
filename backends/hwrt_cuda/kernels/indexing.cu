// Embedding, and the copy that makes another library's strided tensor contiguous.
#include "prelude.cuh"

// A row of no values still has its index checked, so it counts as one item.
KERNEL(embedding, 256) {
    const Tensor indices = operand(step, 0), table = operand(step, 1), out = operand(step, 2);
    const i64 width = table.shape[1], items = width ? width : 1;
    for (i64 i = thread_index(); i < indices.size * items; i += thread_count()) {
        const i64 row = load_integer(indices, i / items);
        if (in_range(step, row, table.rows) && width) out.floats()[i] = load(table, row * width + i % width);
    }
}

// The options are the source's strides in bytes, and the parameter is the size of its elements. The
// source is aligned to those only.
KERNEL(gather, 256) {
    const Tensor from = operand(step, 0), out = operand(step, 1);
    const int bytes = (int)step.parameter;
    for (i64 i = thread_index(); i < out.size; i += thread_count()) {
        const char *at = from.data;
        i64 rest = i;
        for (int axis = out.rank - 1; axis >= 0; rest /= out.shape[axis--])
            at += rest % out.shape[axis] * step.options[axis];
        if (from.dtype == F64)
            out.floats()[i] = (float)*(const double *)at;
        else if (bytes == 8)
            ((u64 *)out.data)[i] = *(const u64 *)at;
        else if (bytes == 4)
            ((u32 *)out.data)[i] = *(const u32 *)at;
        else if (bytes == 2)
            ((u16 *)out.data)[i] = *(const u16 *)at;
        else
            out.data[i] = *at;
    }
}
