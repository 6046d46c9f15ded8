"""Matrix products."""

from hwrt import bricks
from hwrt.onnx.exporter.builder import Builder, OnnxValue
from hwrt.onnx.exporter.translations import Translation, arithmetic_for, translates


@translates(bricks.MatMul)
def _matmul(b: Builder, t: Translation, *operands: OnnxValue) -> OnnxValue:
    if operands[0].dims[-1] == 0:
        return b.full(t.dims, 0, t.dtype)
    return b.op("MatMul", *(x.cast(arithmetic_for(t.dtype)) for x in operands))


@translates(bricks.Linear)
def _linear(b: Builder, t: Translation, x: OnnxValue, weight: OnnxValue, *bias: OnnxValue) -> OnnxValue:
    return sum(bias, _matmul(b, t, x, weight.transpose(1, 0)))


@translates(bricks.GroupedLinear)
def _grouped_linear(b: Builder, t: Translation, x: OnnxValue, weight: OnnxValue) -> OnnxValue:
    by_group = x.reshape(x.dims[0], weight.dims[0], weight.dims[2]).transpose(1, 0, 2)
    return (by_group @ weight.transpose(0, 2, 1)).transpose(1, 0, 2).reshape(*t.dims)
