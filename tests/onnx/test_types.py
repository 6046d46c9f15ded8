"""Operators in each element type, on values that a narrower type would change, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import hwrt
from support.onnx_files import one_node, save

FLOATS, INTEGERS = ["float64", "float32", "float16"], ["int64", "int32", "uint64", "uint32", "int8", "uint8"]

UNARY = """
    Abs Acos Asin Atan BitwiseNot Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Log LogSoftmax LpNormalization Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin
    Softmax Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Trilu
"""
BINARY = """
    Add BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul
    PRelu Sub Sum
"""
GIVE_BOOLS = {"IsInf", "IsNaN", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def edges(dtype):
    """A matrix of values that need all of the type's digits or all of its range."""
    if np.dtype(dtype).kind == "f":
        held = np.finfo(dtype)
        values = [
            0.1,
            -1 / 3,
            1 + held.eps,
            1,
            -2.5,
            7.3,
            0,
            1000.1,
            held.tiny * 1e3,
            np.inf,
            -np.inf,
            np.nan,
        ]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [
            high,
            high - 1,
            high // 2 + 2,
            high // 2 + 1,
            low + 1,
            low // 3 + 5,
            1,
            2,
            3,
            7,
            100,
            low or 9,
        ]
    return np.array(values, dtype).reshape(3, 4)


def digits(dtype, *shape):
    """Values of which a few can be summed, with as many digits as that leaves."""
    draw = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        return draw.standard_normal(shape).astype(dtype)
    return draw.integers(np.iinfo(dtype).min // 16, np.iinfo(dtype).max // 16, shape, dtype)


def nodes_in(dtype):
    """Each node's kind, inputs, constants and attributes."""
    x, image, one = edges(dtype), digits(dtype, 1, 2, 5, 6), np.ones((), dtype)
    rows, is_float = digits(dtype, 3, 4), x.dtype.kind == "f"
    for kind in (*UNARY.split(), *BINARY.split()):
        inputs = [x] if kind in UNARY.split() else [x.reshape(-1, 1) + np.zeros(12, dtype), x.ravel()]
        inputs = [rows] if kind in ("Softmax", "LogSoftmax", "LpNormalization") else inputs
        yield kind, inputs, [], {"outputs": ["bool"]} if kind in GIVE_BOOLS else {}
    for to in (*FLOATS, *INTEGERS, "bool"):
        given = np.abs(rows) * 30 if is_float and to in INTEGERS else x
        yield "Cast", [given], [], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(to)), "outputs": [to]}
    for fmod in (1,) if is_float else (0, 1):
        yield (
            "Mod",
            [x if dtype[-2:] != "64" or is_float or not fmod else x >> 12, x[::-1]],
            [],
            {"fmod": fmod},
        )
    for exponent in ("int64", "int32", "float32", "float64"):
        powers = np.array([2, 3, -1, 0], exponent)
        yield "Pow", [np.array([[101], [1], [3]]).astype(dtype) * one, powers], [], {}
    for kind in ("Max", "Min"):
        yield f"Reduce{kind}", [x[:2]], [[1]], {}
        yield f"Arg{kind}", [x[:2]], [], {"axis": 1, "outputs": ["int64"]}
    for kind in ("Sum", "Mean", "L1", "L2", "LogSum", "LogSumExp", "Prod", "SumSquare"):
        yield f"Reduce{kind}", [np.abs(rows) if is_float else np.abs(rows) % 101 + 1], [[1]], {}
    for largest in (0, 1):
        yield "TopK", [x[:2]], [[3]], {"largest": largest, "outputs": [dtype, "int64"]}
    yield "CumSum", [rows], [1], {}
    yield "Clip", [x], [x[0, 1], x[0, 0]], {}
    yield "Range", [], [x[0, 0] - 9 * one, x[0, 0], 2 * one], {"outputs": [dtype]}
    if not is_float:
        yield "Range", [], [one, x[0, 0], x[0, 2]], {"outputs": [dtype]}
    yield "Pad", [x], [[1, 0, 0, 1], x[0, 0]], {}
    yield "Where", [rows > 0, x, x[::-1]], [], {"outputs": [dtype]}
    yield "Concat", [x, x], [], {"axis": 0}
    yield "OneHot", [np.array([0, -1])], [3, x[0, :2]], {"outputs": [dtype]}
    yield "ScatterND", [rows], [[[1], [1]], rows[:2]], {"reduction": "add"}
    yield "MatMul", [rows, (np.arange(8).reshape(4, 2) % 3).astype(dtype)], [], {}
    yield "Einsum", [rows, np.ones(4, dtype)], [], {"equation": "ij,j->i"}
    yield "Gemm", [rows, rows], [rows[0, :3]], {"transB": 1, "alpha": 0.3}
    yield "LayerNormalization", [rows], [rows[0], rows[1]], {"outputs": [dtype, "float32", "float32"]}
    yield "RMSNormalization", [rows], [rows[0]], {"opset": 23}
    yield "BatchNormalization", [rows], [*rows, np.abs(rows[0])], {}
    yield "InstanceNormalization", [image], [rows[0, :2], rows[1, :2]], {}
    yield "Conv", [image], [digits(dtype, 3, 2, 3, 3)], {}
    yield "MaxPool", [image], [], {"kernel_shape": [2, 2]}
    yield "AveragePool", [image], [], {"kernel_shape": [3, 3], "pads": [1, 0, 0, 2]}
    yield "GridSample", [image, digits(dtype, 1, 3, 3, 2)], [], {}


def as_constants(model, inputs):
    folded = type(model)()
    folded.CopyFrom(model)
    folded.graph.initializer.extend(numpy_helper.from_array(x, f"x{at}") for at, x in enumerate(inputs))
    return folded


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=pytest.mark.slow if dtype.endswith("64") else pytest.mark.exhaustive)
        for dtype in (*FLOATS, *INTEGERS)
    ],
)
async def test_each_operator_gives_what_onnx_runtime_gives_in_each_type(rt, tmp_path, dtype):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime: run `make oracles`")
    errors, options = onnxruntime.capi.onnxruntime_pybind11_state, onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    compared, wrong = 0, []
    for kind, inputs, constants, attributes in nodes_in(dtype):
        model = one_node(kind, inputs, constants, **{"opset": 21} | attributes)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            outputs = session.run(None, {f"x{at}": x for at, x in enumerate(inputs)})
        except (errors.InvalidGraph, errors.NotImplemented, errors.Fail, errors.RuntimeException):
            continue  # It has no kernel for this type.
        if (kind, dtype) == ("Sign", "float16"):  # Only in this type does it give 0 for NaN, unlike ONNX.
            outputs = ReferenceEvaluator(model).run(None, {"x0": inputs[0]})
        compared += 1
        for way, given in ((model, inputs), (as_constants(model, inputs), [])):
            try:
                program = await hwrt.onnx.load(rt, save(tmp_path, way), device="cpu")
                results = (await rt.run(program, *given)).output.values()
                for found, expected in zip(results, outputs, strict=True):
                    if expected.dtype.kind == "f":
                        eps = np.finfo(expected.dtype).eps * (4 if expected.dtype == np.float16 else 32)
                        np.testing.assert_allclose(found, expected, eps, eps, strict=True)
                    else:
                        np.testing.assert_array_equal(found, expected, strict=True)
            except (AssertionError, hwrt.HwrtError) as error:
                wrong.append(f"{kind} {attributes}, with {len(given)} inputs: {error}")
    assert not wrong, "\n".join(wrong)
    assert compared >= 20
