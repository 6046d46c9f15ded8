// Functions of one element, and Cast. A thread takes four neighbours at a time.
//
// Memory bounds all of these, and every thread takes the same branch. So one kernel with a switch is as
// fast as a kernel for each function, and far quicker to compile.
#include "functions.cuh"
#include "runs.cuh"

enum { FUNCTION, LOW, HIGH };  // options; the limits are those of an integer Clip

DEVICE i64 of_integer(const Step &step, i64 x) {
    switch (step.options[FUNCTION]) {
    case NEGATIVE: return 0 - (u64)x;
    case ABS: return x < 0 ? 0 - (u64)x : x;
    case SIGN: return (x > 0) - (x < 0);
    case SQUARE: return (u64)x * x;
    case RELU: return larger(x, 0ll);
    case CLIP: return smaller(larger(x, step.options[LOW]), step.options[HIGH]);
    case INVERT: return step.operands[0].dtype == BOOL ? !x : ~x;
    case LOGICAL_NOT: return !x;
    default: return x;
    }
}

template <class From, class Apply>
DEVICE void map(const Step &step, Apply apply) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    for (i64 i = 4 * thread_index(); i < x.size; i += 4 * thread_count()) {
        const int count = (int)at_most(4, x.size - i);
        Four<From> run;
        load_run(x, i, 1, count, run);
        store_run(out, i, count,
                  Four<decltype(apply(From()))>{
                      {apply(run.at[0]), apply(run.at[1]), apply(run.at[2]), apply(run.at[3])}});
    }
}

KERNEL(unary_floats, 256) {
    const float first = (float)step.parameters[0], second = (float)step.parameters[1];
    map<float>(step, [&](float x) { return of_float((int)step.options[FUNCTION], x, first, second); });
}

KERNEL(unary_integers, 256) {
    map<i64>(step, [&](i64 x) { return of_integer(step, x); });
}

KERNEL(floats_to_integers, 256) {
    const i64 low = lowest(step.operands[1].dtype), high = highest(step.operands[1].dtype);
    const float least = (float)step.parameters[0], beyond = (float)step.parameters[1];
    map<float>(step, [&](float x) {
        if (!(x - least > -1 && x < beyond)) report_undefined(step);
        return x != x ? 0 : x >= (float)high ? high : x <= (float)low ? low : (i64)x;
    });
}

// The only kernel that reads float64, for a tensor that another library shares.
KERNEL(round_doubles, 256) {
    const Tensor x = operand(step, 0), out = operand(step, 1);
    for (i64 i = thread_index(); i < x.size; i += thread_count())
        out.floats()[i] = (float)((const double *)x.data)[i];
}
