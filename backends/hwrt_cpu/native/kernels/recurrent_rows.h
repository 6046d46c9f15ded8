// The rows of a brick in `hwrt.bricks.recurrent`, as runs that go through one slot of the state.
#pragma once

#include "convert.h"

typedef struct {
    int64_t rows;
    const int64_t *positions, *slots;
} RecurrentRows;

// Reads the operands (state, positions, slots), and checks every slot. False after a fault.
static bool open_recurrent_rows(Context *context, const Tensor *operands, RecurrentRows *to) {
    *to = (RecurrentRows){operands[1].size, as_integers(context, &operands[1]),
                          as_integers(context, &operands[2])};
    if (context->fault.kind) return false;
    for (int64_t row = 0; row < to->rows; row++)
        if (!in_range(context, to->slots[row], operands[0].shape[0])) return false;
    return true;
}

// How many rows from `first` on, up to `most`, each continue from the state that the one before left.
static int64_t run_length(const RecurrentRows *of, int64_t first, int64_t most) {
    int64_t end = first + 1;
    while (end < min(of->rows, first + most) && of->slots[end] == of->slots[first] && of->positions[end])
        end++;
    return end - first;
}
