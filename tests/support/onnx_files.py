"""Small ONNX files, written in ONNX's own text format."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse(graph, opset=18, imports="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def one_node(kind, inputs, constants=(), opset=19, outputs=None, version=1, **attributes):
    """A model of one node. `inputs` are fed, and `constants` follow them. `outputs` lists dtypes.

    `version` is the opset of the node's domain, if that is not the standard one.
    """
    results = {"y" * at: np.dtype(dtype) for at, dtype in enumerate(outputs or [inputs[0].dtype], 1)}
    names = [f"x{at}" if x is not None else "" for at, x in enumerate((*inputs, *constants))]
    domain, _, name = kind.rpartition(".")
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, version)] * bool(domain)]
    graph = helper.make_graph(
        [helper.make_node(name, names, list(results), domain=domain, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in zip(names, inputs, strict=False)
        ],
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in results.items()
        ],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names[len(inputs) :], constants, strict=True)
            if name
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def save(folder, model, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


TABLE, WEIGHT = normal(100, 64), normal(64, 80)
ENCODER = """
encoder (int64[batch, tokens] ids, float[batch, tokens] mask) => (float[batch, 80] pooled, int64 length) {
    rows = Gather(table, ids)
    turned = Transpose(weight)
    back = Transpose(turned)
    hidden = MatMul(rows, back)
    one = Constant<value_ints = [1]>()
    weights = Unsqueeze(mask, one)
    sums = MatMul(weights, hidden)
    shape = Shape(ids)
    last = Constant<value_int = -1>()
    length = Gather(shape, last)
    count = Cast<to = 1>(length)
    means = Div(sums, count)
    pooled = Squeeze(means, one)
}"""


def encoder():
    return parse(ENCODER, table=TABLE, weight=WEIGHT)


def encoded(ids, mask):
    return (TABLE[ids] @ WEIGHT * mask[..., None]).mean(1)
