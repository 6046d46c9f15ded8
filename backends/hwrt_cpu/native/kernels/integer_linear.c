// QuantizedLinear. Each matrix of a stack of weights is a group.
#include "integer_layer.h"

// Its integer is the activation.
static void quantized_linear(Context *context, const Tensor *operands, const Options *options) {
    const Tensor *x = &operands[X_OPERAND], *weight = &operands[WEIGHT_OPERAND];
    IntegerLayer job = integer_layer(context, operands, options, options->integers[0]);
    take_weight(context, &job, weight->rank == 2);
    job.x = as_plain(context, x, x->dtype);
    job.images = 1, job.groups = extent(weight, 0, weight->rank - 2);
    job.rows = extent(x, weight->rank - 2, x->rank - 1), job.outputs = outputs_of(weight),
    job.depth = last_axis(x);
    job.out_strides.group = job.rows * job.outputs, job.out_strides.row = job.outputs,
    job.out_strides.column = 1;
    run_integer_layer(context, &job);
}
