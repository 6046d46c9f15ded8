// What Python hands to the library. `library.py` mirrors these types field by field.
#pragma once

#include <stdint.h>

enum { MAX_RANK = 8, MAX_OPERANDS = 11, MAX_INTEGERS = 24, MAX_REALS = 2 };

typedef enum { F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, I64, I32, U32, I8, U8, BOOL } DType;

// A block of memory. Slots are filled in for each run, so a program holds no address of its own.
typedef struct {
    const char *array;  // a NumPy array object
    int64_t packed;     // whether the whole panels of its matrices are transposed; see panels.h
} Slot;

typedef struct {
    int32_t slot, dtype, rank;
    int32_t axis;  // which of the run's row counts replaces shape[0], or -1
    int64_t offset;
    int64_t shape[MAX_RANK];
} Operand;

// A brick's parameters. Each kernel says what it finds here, and `lowering.py` puts it there.
typedef struct {
    int64_t inputs;  // how many of the operands are inputs
    int64_t integers[MAX_INTEGERS];
    double reals[MAX_REALS];
} Options;

// One node: its inputs, then its outputs. Python has checked that their shapes fit the kernel.
typedef struct {
    int32_t kernel, count;
    Options options;
    Operand operands[MAX_OPERANDS];
} Step;

typedef enum { NO_FAULT, INDEX_OUT_OF_RANGE, OUT_OF_MEMORY, UNDEFINED_RESULT, MISSING_EXPERT } FaultKind;

typedef struct {
    int64_t kind, step;
    int64_t value, limit;  // the index and its bound, or the bytes asked for
} Fault;

// All that one run takes and gives. A call from Python costs more with each argument.
typedef struct {
    struct Context *context;
    const struct NamedKernel *kernels;
    const Step *steps;
    int64_t count;
    int64_t next;  // the step to start at; afterwards the step to resume at, which is `count` at the end
    const int *interrupt;  // NULL, or a flag that another thread sets to pause the run after a step
    const Slot *slots;
    int64_t address_field;  // where in an array object the address of its memory is
    const int64_t *rows;
    int64_t *ends;  // NULL, or room for the nanosecond at which the run starts, then at which each step ends
    Fault fault;
} Run;
