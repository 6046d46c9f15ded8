// What a kernel gets, and what it may ask for.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "pool.h"
#include "program.h"

// An operand as it is in this run: at its address, with only its live rows.
typedef struct {
    char *data;
    DType dtype;
    bool packed;
    int rank;
    int64_t size, shape[MAX_RANK];
} Tensor;

enum { MAX_TEMPORARIES = 16, ALIGNMENT = 64 };

typedef struct Context {
    Pool *pool;
    Fault fault;
    int temporaries_used;
    struct {
        void *data;
        size_t size;
    } temporaries[MAX_TEMPORARIES];
} Context;

// A kernel that finds a fault records it in the context and returns.
typedef void Kernel(Context *context, const Tensor *operands, const Options *options);

typedef struct NamedKernel {
    const char *brick;
    Kernel *run;
} NamedKernel;

// Aligned memory that lasts until the kernel returns, or NULL with a fault. For the calling thread only.
void *temporary(Context *context, int64_t bytes);

// Whether 0 <= index < limit. If not, it records a fault.
bool in_range(Context *context, int64_t index, int64_t limit);

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t last_axis(const Tensor *tensor) { return tensor->shape[tensor->rank - 1]; }

// The product of the sizes of axes [first, end).
static inline int64_t extent(const Tensor *tensor, int first, int end) {
    int64_t size = 1;
    for (int axis = first; axis < end; axis++) size *= tensor->shape[axis];
    return size;
}

// How many items of `values` values each make a task that is worth handing to another thread.
static inline int64_t grain_for(int64_t values) { return max(1, 8192 / max(values, 1)); }
